"""Prompt lookup: drafts what followed the request's latest tokens when they occurred in it before."""

import numpy as np

from rayspec.protocol import Array, Drafts, PersistentBatch, first_true, flat_index
from rayspec.speculation.proposers.arena import Arena
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer

SIZES = (2, 3, 4, 6, 9, 16)  # of the n-grams that are indexed
LOOK_BACK = np.arange(1, SIZES[-1] + 1)

# By the length of the match, the chance that its next token is right. They are only priors: see `AcceptanceRates`.
_SCORES = np.array([0, 0.25, 0.35, 0.45, 0.55, 0.75, 0.85], np.float32)[np.searchsorted(SIZES, range(17), "right")]
_MULTIPLIERS = np.random.default_rng(1).integers(0, 2**64, (len(LOOK_BACK), len(SIZES)), np.uint64)
_MULTIPLIERS *= LOOK_BACK[:, None] <= np.array(SIZES)
_BUCKETS_PER_TOKEN = 16
_MIN_BUCKETS = 1 << 15
_MAX_INDEXED = 1 << 15  # tokens in one step, so that long prompts do not hold up other requests


def ngram_hashes(windows: Array, num_buckets: Array) -> Array:
    """[windows, sizes]: the bucket of each window's last tokens. A window holds the latest token first.

    Each window has its own number of buckets. When that number doubles, bucket `b` splits into `2b` and `2b + 1`.
    """
    sums = windows.astype(np.uint64) @ _MULTIPLIERS
    fractions = (sums >> np.uint64(32)).astype(np.int64)
    return (fractions * num_buckets[:, None]) >> 32


def windows_before(tokens: Array, slots: Array, ends: Array) -> Array:
    """The tokens before each end, latest first. A request's first token also stands for those before it."""
    positions = np.maximum(ends[..., None] - LOOK_BACK, 0)
    return tokens.take((slots * tokens.shape[1])[..., None] + positions)


def match_scores(lengths: Array, width: int) -> Array:
    """[matches, width]: the scores of the tokens that continue matches of these lengths."""
    return _SCORES[np.minimum(lengths[:, None] + np.arange(width), SIZES[-1])]


class NgramProposer(Proposer):
    """Looks up each request's last tokens in its own earlier ones.

    A hash table holds where each n-gram of a request last ended, so a lookup's time is the same at any length. What it
    finds is compared with the request's tokens, so collisions cost only drafts. Each request has a new table of its
    own. In a shared table, the entries of one request would change another's drafts, and so reveal its text.
    """

    def __init__(self, num_slots: int, num_tokens: int) -> None:
        self._tables = Arena(num_slots)
        self._num_indexed = np.zeros(num_slots, np.int64)

    def propose(self, request: DraftRequest) -> Proposal:
        tokens, slots = request.batch.tokens.data, request.slots
        lengths = request.batch.num_tokens[slots]
        self._grow_tables(slots, lengths)
        self._index(tokens, slots, lengths)
        latest = windows_before(tokens, slots, lengths)
        ends = self._tables.entries[self._buckets(slots, latest)]  # [requests, sizes]
        ends = ends * (ends < lengths[:, None])
        differs = (windows_before(tokens, slots[:, None], ends) != latest[:, None]).reshape(-1, len(LOOK_BACK))
        matched = np.minimum(first_true(differs).reshape(ends.shape), ends)
        matched, end = np.divmod(((matched << 32) + ends).max(axis=1), 1 << 32)  # the longest, and then the latest

        counts = request.max_tokens * (matched >= SIZES[0])
        drafts = Drafts.empty(len(slots), counts.max())
        following = end[:, None] + np.arange(drafts.width) % (lengths - end)[:, None]  # a repeat goes on repeating
        drafts.tokens, drafts.counts = tokens[slots[:, None], following], counts
        drafts.scores = match_scores(matched, drafts.width)
        return Proposal(drafts)

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._num_indexed[slots] = np.minimum(self._num_indexed[slots], lengths)
        self._tables.free(slots[lengths == 0])

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        self._tables.free(slots)

    def _grow_tables(self, slots: Array, lengths: Array) -> None:
        """Give a new table to each request that has none or has outgrown its own. It is then indexed from its start."""
        needed = _BUCKETS_PER_TOKEN * lengths
        for row in (needed > self._tables.sizes[slots]).nonzero()[0].tolist():
            self._tables.allocate(slots[row], max(_MIN_BUCKETS, 2 * int(needed[row])))
            self._num_indexed[slots[row]] = 0

    def _buckets(self, slots: Array, windows: Array) -> Array:
        return self._tables.starts[slots, None] + ngram_hashes(windows, self._tables.sizes[slots])

    def _index(self, tokens: Array, slots: Array, lengths: Array) -> None:
        """Enter the n-grams that a token follows."""
        starts = self._num_indexed[slots]
        counts = np.maximum(lengths - starts, 0)
        counts = np.minimum(counts, np.maximum(_MAX_INDEXED - (counts.cumsum() - counts), len(LOOK_BACK)))
        rows, offsets = flat_index(counts)
        owners, ends = slots[rows], starts[rows] + offsets
        self._tables.entries[self._buckets(owners, windows_before(tokens, owners, ends))] = ends[:, None]
        self._num_indexed[slots] += counts
