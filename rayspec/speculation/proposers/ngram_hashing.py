"""Hashes n-grams and scores their matches, for the lookups that keep an index of n-grams.

A window is the `MAX_NGRAM_SIZE` tokens before some position, with the latest token first.
"""

import numpy as np

from rayspec.protocol import Array

NGRAM_SIZES = (2, 3, 4, 6, 9, 16)  # The n-grams of these sizes are indexed.
MIN_NGRAM_SIZE = NGRAM_SIZES[0]
MAX_NGRAM_SIZE = NGRAM_SIZES[-1]
WINDOW_OFFSETS = np.arange(1, MAX_NGRAM_SIZE + 1)  # A window's tokens lie this far before its position.

# The token that follows a match is right with these chances: the first for a match shorter than every n-gram, and
# then one for each of `NGRAM_SIZES`. They are only priors, which `AcceptanceRates` calibrates.
_SCORES_BY_SIZE = np.array([0, 0.25, 0.35, 0.45, 0.55, 0.75, 0.85], np.float32)
_SCORES_BY_MATCH_LENGTH = _SCORES_BY_SIZE[np.searchsorted(NGRAM_SIZES, range(MAX_NGRAM_SIZE + 1), side="right")]

# [window, sizes]: each column has random multipliers for the tokens of one n-gram, and zeros for the older tokens.
_MULTIPLIERS = np.random.default_rng(1).integers(0, 2**64, (MAX_NGRAM_SIZE, len(NGRAM_SIZES)), np.uint64)
_MULTIPLIERS[WINDOW_OFFSETS[:, None] > np.array(NGRAM_SIZES)] = 0


def windows_before(tokens: Array, slots: Array, ends: Array) -> Array:
    """Return the window before each end. A request's first token also stands for the positions before its start."""
    positions = np.maximum(ends[..., None] - WINDOW_OFFSETS, 0)
    row_starts = slots * tokens.shape[1]
    return tokens.take(row_starts[..., None] + positions)


def ngram_hashes(windows: Array, num_buckets: Array) -> Array:
    """Return [windows, sizes]: the bucket of each n-gram that ends each window.

    Each window has its own number of buckets. The top 32 bits of a hash are read as a fraction of that number, so when
    the number doubles, bucket `b` splits into `2b` and `2b + 1`.
    """
    hashes = windows.astype(np.uint64) @ _MULTIPLIERS
    fractions = (hashes >> np.uint64(32)).astype(np.int64)
    return (fractions * num_buckets[:, None]) >> 32


def match_scores(match_lengths: Array, width: int) -> Array:
    """Return [matches, width]: the scores of the tokens that continue matches of these lengths.

    Each draft token lengthens the match for the tokens after it.
    """
    lengths = np.minimum(match_lengths[:, None] + np.arange(width), MAX_NGRAM_SIZE)
    return _SCORES_BY_MATCH_LENGTH[lengths]
