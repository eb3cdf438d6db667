"""Suffix decoding (arXiv 2411.04975): drafts what followed the request's latest tokens in earlier answers."""

import numpy as np

from rayspec.protocol import Array, Drafts, PersistentBatch, first_true
from rayspec.speculation.proposers.ngram import LOOK_BACK, SIZES, match_scores, windows_before
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer
from rayspec.speculation.proposers.suffix_history import END, MAX_TOKENS, VOTERS, Histories

_MAX_ANSWER = 1 << 14  # tokens kept of one answer, so that storing it does not hold up a step
_SHARED_STRETCH = 16  # tokens that one of a prompt's samples gathers before it shows them to the others
_SIZES = np.array(SIZES)
_PAIRS = np.array(np.triu_indices(VOTERS, 1))  # [2, pairs] of voters
_IN_PAIR = (_PAIRS[..., None] == np.arange(VOTERS)).sum(axis=0)  # [pairs, voters]


class SuffixProposer(Proposer):
    """Drafts from the earlier answers of the requests that have the same `history_key`.

    Speed and acceptance counts would reveal an answer's text to any other request. What a history's index finds is
    checked against its tokens, so stale entries need no removal.

    An answer is stored when it ends. One of several samples of a prompt is also stored piece by piece as it grows.
    """

    def __init__(self, num_slots: int, num_tokens: int, history_tokens: int = MAX_TOKENS) -> None:
        self.histories = Histories(history_tokens)
        self._temporary: set[str] = set()  # The keys of the histories that belong to a single call.
        self._num_shared = np.zeros(num_slots, np.int64)  # by slot: the tokens of a running answer that are stored

    def propose(self, request: DraftRequest) -> Proposal:
        batch = request.batch
        self._share_with_siblings(batch, request.slots[batch.has_siblings[request.slots]])
        keys = [batch.rows[slot].history_key for slot in request.slots.tolist()]
        numbers = np.array([self.histories.number_of(key) for key in keys])
        rows = np.flatnonzero((numbers >= 0) & (request.max_tokens > 0))
        if not len(rows):
            return Proposal(Drafts.empty(len(request.slots)))
        ends, matched = self._matches(batch, request.slots[rows], numbers[rows])
        found = matched.any(axis=1)
        if not found.any():
            return Proposal(Drafts.empty(len(request.slots)))
        rows = rows[found]
        matched = matched[found]
        positions = ends[found, :, None] + np.arange(request.max_tokens[rows].max())
        following = self.histories.read(numbers[rows], positions)  # [rows, voters, width]
        usable = _run_lengths(following == END) * (matched > 0)

        # Each occurrence gets a vote for every token on which another agrees with it. The latest wins a tie.
        agreed = _run_lengths(following[:, _PAIRS[0]] != following[:, _PAIRS[1]])
        votes = np.minimum(agreed, usable[:, _PAIRS].min(axis=1)) @ _IN_PAIR
        best = np.arange(len(rows)), (votes + (matched > 0)).argmax(axis=1)

        counts = np.minimum(usable[best], request.max_tokens[rows])
        drafts = Drafts.empty(len(request.slots), counts.max())
        drafts.tokens[rows] = following[best][:, : drafts.width].clip(0)
        drafts.counts[rows] = counts
        drafts.scores[rows] = match_scores(matched[best], drafts.width)
        return Proposal(drafts)

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._num_shared[slots[lengths == 0]] = 0

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        """Store each request's answer after the end of its prompt, so that the answer's start can be matched too."""
        self._drop_ended_calls(batch)
        for slot in slots:
            self._store(batch, slot, batch.prompt_length[slot])

    def _drop_ended_calls(self, batch: PersistentBatch) -> None:
        """Drop the temporary histories of the calls that have no request left in the batch.

        The requests that are about to leave still count, since a choice of the same call may be taking their place.
        """
        if self._temporary:
            for key in self._temporary.difference(row.history_key for row in batch.rows.values()):
                self._temporary.remove(key)
                self.histories.drop(key)

    def _share_with_siblings(self, batch: PersistentBatch, slots: Array) -> None:
        """Store these samples' new tokens. Their siblings run at the same time, so cannot wait for them to end."""
        generated = batch.num_tokens[slots] - batch.prompt_length[slots]
        due = slots[generated >= self._num_shared[slots] + _SHARED_STRETCH]
        for slot in due.tolist():
            self._store(batch, slot, batch.prompt_length[slot] + self._num_shared[slot])
        self._num_shared[due] = batch.num_tokens[due] - batch.prompt_length[due]

    def _store(self, batch: PersistentBatch, slot: int, first: int) -> None:
        """Store a request's tokens from `first` on, after the few before them."""
        row = batch.rows[slot]
        length = batch.num_tokens[slot]
        if row.history_key is None or length <= first:
            return
        if row.history_is_temporary:
            self._temporary.add(row.history_key)
        start = max(first - len(LOOK_BACK), 0)
        end = min(length, start + min(_MAX_ANSWER, self.histories.max_tokens // 2))
        self.histories.append(row.history_key, batch.tokens.data[slot, start:end], first - start)

    def _matches(self, batch: PersistentBatch, slots: Array, numbers: Array) -> tuple[Array, Array]:
        """Find the longest n-gram that ends each request and that its history has.

        Returns [requests, voters] twice: where its occurrences end, and how many tokens each matches, or 0.
        """
        read = self.histories.read
        lengths = batch.num_tokens[slots]
        latest = windows_before(batch.tokens.data, slots, lengths)
        ends = self.histories.occurrences(numbers, latest)  # [requests, sizes, voters]
        # Most entries are empty or stale, and one token shows that.
        likely = (read(numbers, ends - _SIZES[:, None]) == latest[:, _SIZES - 1, None]).nonzero()
        rows = likely[0]
        found = ends[likely]
        runs = first_true(read(numbers[rows], found[:, None] - LOOK_BACK) != latest[rows])
        runs = np.minimum(runs, lengths[rows])
        valid = (runs >= _SIZES[likely[1]]) & (read(numbers[rows], found) != END)
        matched = np.zeros(ends.shape, np.int64)
        matched[likely] = runs * valid
        longest = np.arange(len(slots)), (matched.any(axis=2) * _SIZES).argmax(axis=1)
        return ends[longest], matched[longest]


def _run_lengths(stops: Array) -> Array:
    """How many values come before the first true one, along the last axis."""
    return first_true(stops.reshape(-1, stops.shape[-1])).reshape(stops.shape[:-1])
