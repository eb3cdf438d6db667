"""Suffix decoding (arXiv 2411.04975): drafts what followed a request's latest tokens in earlier answers."""

import numpy as np

from rayspec.protocol import Array, Drafts, PersistentBatch, first_true
from rayspec.speculation.proposers.ngram_hashing import (
    MAX_NGRAM_SIZE,
    NGRAM_SIZES,
    WINDOW_OFFSETS,
    match_scores,
    windows_before,
)
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer
from rayspec.speculation.proposers.suffix_history import (
    END_OF_ANSWER,
    MAX_HISTORY_TOKENS,
    NO_HISTORY,
    NUM_OCCURRENCES,
    Histories,
)

# At most this many tokens of one answer are stored, so that storing an answer does not hold up a step.
_MAX_ANSWER_TOKENS = 1 << 14
# One of several samples of a prompt is stored whenever it has this many new tokens.
_SHARING_INTERVAL = 16

_NGRAM_SIZES = np.array(NGRAM_SIZES)
_PAIRS = np.array(np.triu_indices(NUM_OCCURRENCES, 1))  # [2, pairs]: every pair of two different occurrences.
_PAIR_MEMBERS = (_PAIRS[..., None] == np.arange(NUM_OCCURRENCES)).sum(axis=0)  # [pairs, occurrences]: 1 or 0.


class SuffixProposer(Proposer):
    """Drafts from the earlier answers of the requests that have the same `history_key`.

    A request never drafts from another key's answers, because its speed and acceptance counts would reveal their text.
    What a history's index gives is checked against the history's tokens, so stale entries need not be removed.

    An answer is stored when it ends. One of several samples of a prompt is also stored piece by piece as it grows.
    """

    def __init__(self, num_slots: int, num_tokens: int, history_tokens: int = MAX_HISTORY_TOKENS) -> None:
        self.histories = Histories(history_tokens)
        self._temporary_keys: set[str] = set()  # Each of these histories belongs to a single call.
        self._num_shared = np.zeros(num_slots, np.int64)  # This many tokens of each running answer are stored.

    def propose(self, request: DraftRequest) -> Proposal:
        batch = request.batch
        slots = request.slots
        self._share_with_siblings(batch, slots[batch.has_siblings[slots]])

        history_ids = np.array([self.histories.id_of(batch.rows[slot].history_key) for slot in slots.tolist()])
        rows = np.flatnonzero((history_ids != NO_HISTORY) & (request.max_tokens > 0))
        if len(rows) == 0:
            return Proposal(Drafts.empty(len(slots)))

        match_ends, match_lengths = self._longest_matches(batch, slots[rows], history_ids[rows])
        has_match = match_lengths.any(axis=1)
        if not has_match.any():
            return Proposal(Drafts.empty(len(slots)))
        rows = rows[has_match]
        match_ends = match_ends[has_match]
        match_lengths = match_lengths[has_match]

        max_tokens = request.max_tokens[rows]
        positions = match_ends[:, :, None] + np.arange(max_tokens.max())
        continuations = self.histories.read(history_ids[rows], positions)  # [rows, occurrences, width]
        is_match = match_lengths > 0
        continuation_lengths = np.where(is_match, _count_until(continuations == END_OF_ANSWER), 0)
        winners = (np.arange(len(rows)), _vote(continuations, continuation_lengths, is_match))

        counts = np.minimum(continuation_lengths[winners], max_tokens)
        drafts = Drafts.empty(len(slots), counts.max())
        drafts.tokens[rows] = continuations[winners][:, : drafts.width].clip(0)
        drafts.counts[rows] = counts
        drafts.scores[rows] = match_scores(match_lengths[winners], drafts.width)
        return Proposal(drafts)

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._num_shared[slots[lengths == 0]] = 0

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        """Store each request's answer in its history."""
        self._drop_ended_calls(batch)
        for slot in slots:
            self._store(batch, slot, first_position=batch.prompt_length[slot])

    def _longest_matches(self, batch: PersistentBatch, slots: Array, history_ids: Array) -> tuple[Array, Array]:
        """Find the longest n-gram that ends each request and occurs in the request's history.

        Returns two arrays [requests, occurrences]: where each occurrence ends, and how many tokens it matches. An entry
        that is not a real occurrence matches 0 tokens.
        """
        histories = self.histories
        lengths = batch.num_tokens[slots]
        last_windows = windows_before(batch.tokens.data, slots, lengths)
        ends = histories.occurrences(history_ids, last_windows)  # [requests, sizes, occurrences]

        # Most entries are empty or stale. Comparing only the n-gram's oldest token rules out nearly all such entries.
        oldest_in_history = histories.read(history_ids, ends - _NGRAM_SIZES[:, None])
        oldest_in_request = last_windows[:, _NGRAM_SIZES - 1, None]
        candidates = (oldest_in_history == oldest_in_request).nonzero()
        rows, size_indices, _ = candidates
        candidate_ends = ends[candidates]
        candidate_histories = history_ids[rows]

        candidate_windows = histories.read(candidate_histories, candidate_ends[:, None] - WINDOW_OFFSETS)
        num_equal = first_true(candidate_windows != last_windows[rows])
        num_equal = np.minimum(num_equal, lengths[rows])
        has_continuation = histories.read(candidate_histories, candidate_ends) != END_OF_ANSWER
        is_occurrence = (num_equal >= _NGRAM_SIZES[size_indices]) & has_continuation
        match_lengths = np.zeros(ends.shape, np.int64)
        match_lengths[candidates] = np.where(is_occurrence, num_equal, 0)

        sizes_found = np.where(match_lengths.any(axis=2), _NGRAM_SIZES, 0)
        longest = (np.arange(len(slots)), sizes_found.argmax(axis=1))
        return ends[longest], match_lengths[longest]

    def _share_with_siblings(self, batch: PersistentBatch, slots: Array) -> None:
        """Store these samples' new tokens. Their siblings run at the same time, and cannot wait for whole answers."""
        num_generated = batch.num_tokens[slots] - batch.prompt_length[slots]
        is_due = num_generated >= self._num_shared[slots] + _SHARING_INTERVAL
        due_slots = slots[is_due]
        for slot in due_slots.tolist():
            self._store(batch, slot, first_position=batch.prompt_length[slot] + self._num_shared[slot])
        self._num_shared[due_slots] = num_generated[is_due]

    def _store(self, batch: PersistentBatch, slot: int, first_position: int) -> None:
        """Store a request's tokens from this position on.

        The window before that position is stored too, so that the first of those tokens can also be drafted.
        """
        request_state = batch.rows[slot]
        length = batch.num_tokens[slot]
        if request_state.history_key is None or length <= first_position:
            return
        if request_state.history_is_temporary:
            self._temporary_keys.add(request_state.history_key)

        max_tokens = min(_MAX_ANSWER_TOKENS, self.histories.max_tokens // 2)
        start = max(first_position - MAX_NGRAM_SIZE, 0)
        end = min(length, start + max_tokens)
        tokens = batch.tokens.data[slot, start:end]
        self.histories.append(request_state.history_key, tokens, num_context_tokens=first_position - start)

    def _drop_ended_calls(self, batch: PersistentBatch) -> None:
        """Drop the temporary histories of the calls that have no request left in the batch.

        The requests that are about to leave still count, since a choice of the same call may be taking their place.
        """
        if not self._temporary_keys:
            return

        keys_in_use = {request_state.history_key for request_state in batch.rows.values()}
        for key in self._temporary_keys - keys_in_use:
            self._temporary_keys.remove(key)
            self.histories.drop(key)


def _vote(continuations: Array, continuation_lengths: Array, is_match: Array) -> Array:
    """Return the occurrence, for each request, whose continuation the other occurrences agree with most.

    An occurrence gets one vote for being a match, and one for each leading token that it shares with each other
    occurrence. The latest occurrence wins a tie.
    """
    first, second = _PAIRS
    num_shared = _count_until(continuations[:, first] != continuations[:, second])  # [requests, pairs]
    num_shared = np.minimum(num_shared, continuation_lengths[:, _PAIRS].min(axis=1))
    votes = num_shared @ _PAIR_MEMBERS
    votes[is_match] += 1
    return votes.argmax(axis=1)


def _count_until(mask: Array) -> Array:
    """Return how many values come before the first true value, along the last axis."""
    matrix = mask.reshape(-1, mask.shape[-1])
    return first_true(matrix).reshape(mask.shape[:-1])
