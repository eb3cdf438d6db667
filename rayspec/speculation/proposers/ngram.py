"""Prompt lookup: drafts what followed a request's latest tokens when they occurred earlier in the same request."""

import numpy as np

from rayspec.protocol import Array, Drafts, PersistentBatch, first_true, flat_index
from rayspec.speculation.proposers.arena import Arena
from rayspec.speculation.proposers.ngram_hashing import (
    MAX_NGRAM_SIZE,
    MIN_NGRAM_SIZE,
    match_scores,
    ngram_hashes,
    windows_before,
)
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer

_BUCKETS_PER_TOKEN = 16
_MIN_BUCKETS = 1 << 15
_MAX_INDEXED_PER_STEP = 1 << 15  # A step indexes about this many tokens at most, so long prompts do not hold it up.


class NgramProposer(Proposer):
    """Looks up each request's last tokens among that request's earlier tokens.

    A hash table holds the position at which each n-gram of a request last ended, so a lookup takes the same time at
    any length. What the table gives is compared with the request's tokens, so a collision costs only a draft.

    Each request has a new table of its own. In a shared table, one request's entries would change another request's
    drafts, and so reveal the first request's text.
    """

    def __init__(self, num_slots: int, num_tokens: int) -> None:
        self._tables = Arena(num_slots)
        self._num_indexed = np.zeros(num_slots, np.int64)  # Each slot's table covers this many leading tokens.

    def propose(self, request: DraftRequest) -> Proposal:
        tokens = request.batch.tokens.data
        slots = request.slots
        lengths = request.batch.num_tokens[slots]
        self._grow_tables(slots, lengths)
        self._index_new_tokens(tokens, slots, lengths)
        match_lengths, match_ends = self._longest_matches(tokens, slots, lengths)

        counts = np.where(match_lengths >= MIN_NGRAM_SIZE, request.max_tokens, 0)
        drafts = Drafts.empty(len(slots), counts.max())

        # A draft that reaches the request's end starts again at the match, so a repeating text goes on repeating.
        periods = lengths - match_ends
        positions = match_ends[:, None] + np.arange(drafts.width) % periods[:, None]
        drafts.tokens = tokens[slots[:, None], positions]
        drafts.counts = counts
        drafts.scores = match_scores(match_lengths, drafts.width)
        return Proposal(drafts)

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._num_indexed[slots] = np.minimum(self._num_indexed[slots], lengths)
        self._tables.free(slots[lengths == 0])

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        self._tables.free(slots)

    def _grow_tables(self, slots: Array, lengths: Array) -> None:
        """Give an empty table to each request that has no table or has outgrown its table."""
        num_buckets_needed = _BUCKETS_PER_TOKEN * lengths
        for row in (num_buckets_needed > self._tables.sizes[slots]).nonzero()[0].tolist():
            num_buckets = max(_MIN_BUCKETS, 2 * int(num_buckets_needed[row]))
            self._tables.allocate(slots[row], num_buckets)
            self._num_indexed[slots[row]] = 0

    def _index_new_tokens(self, tokens: Array, slots: Array, lengths: Array) -> None:
        """Enter the n-grams that end just before each token that has not been indexed yet."""
        starts = self._num_indexed[slots]
        num_new = np.maximum(lengths - starts, 0)

        # The first requests use up the step's limit, but every request may index a window's worth of tokens.
        num_new_before = num_new.cumsum() - num_new
        num_allowed = np.maximum(_MAX_INDEXED_PER_STEP - num_new_before, MAX_NGRAM_SIZE)
        num_new = np.minimum(num_new, num_allowed)

        rows, offsets = flat_index(num_new)
        token_slots = slots[rows]
        ends = starts[rows] + offsets
        buckets = self._buckets(token_slots, windows_before(tokens, token_slots, ends))
        self._tables.entries[buckets] = ends[:, None]
        self._num_indexed[slots] += num_new

    def _longest_matches(self, tokens: Array, slots: Array, lengths: Array) -> tuple[Array, Array]:
        """Return the length and the end of the longest earlier match of each request's last tokens."""
        last_windows = windows_before(tokens, slots, lengths)  # [requests, window]
        ends = self._tables.entries[self._buckets(slots, last_windows)]  # [requests, sizes]
        ends[ends >= lengths[:, None]] = 0  # Such an entry is for tokens that have since been taken back.

        differs = windows_before(tokens, slots[:, None], ends) != last_windows[:, None]  # [requests, sizes, window]
        match_lengths = first_true(differs.reshape(-1, MAX_NGRAM_SIZE)).reshape(ends.shape)
        match_lengths = np.minimum(match_lengths, ends)

        # With the length in the high bits, one maximum finds the longest match, and the latest among equals.
        best_keys = ((match_lengths << 32) + ends).max(axis=1)
        return np.divmod(best_keys, 1 << 32)

    def _buckets(self, slots: Array, windows: Array) -> Array:
        """Return [windows, sizes]: where each n-gram's bucket is in the arena."""
        return self._tables.starts[slots, None] + ngram_hashes(windows, self._tables.sizes[slots])
