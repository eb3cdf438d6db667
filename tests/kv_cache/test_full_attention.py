"""Sharing between rows. The scheduler's property tests cover the rest."""

import numpy as np

from rayspec.kv_cache.block_pool import extend_hashes
from rayspec.kv_cache.full_attention import FullAttentionCache

FIRST = np.array([0])


def test_a_row_rolled_back_into_a_shared_block_gives_that_block_up():
    cache = FullAttentionCache(8, 2)
    hashes = extend_hashes([], "", np.arange(40, dtype=np.int32))
    cache.allocate(FIRST, np.array([40]))
    cache.publish(0, hashes)
    assert cache.share_prefix(1, hashes) == 32
    assert cache.roll_back(FIRST, np.array([35])) == 35
    assert cache.roll_back(FIRST, np.array([20])) == 16
    cache.allocate(FIRST, np.array([40]))
    own, other = cache.block_tables.data[:2, :2].tolist()
    assert own[0] == other[0] and own[1] != other[1]


def test_a_fork_shares_the_blocks_that_cannot_change_and_copies_the_rest():
    cache = FullAttentionCache(4, 3)
    cache.allocate(FIRST, np.array([40]))
    copies = cache.fork(0, 1, shared=35, length=40)
    source, fork = cache.block_tables.data[:2, :3].tolist()
    assert source[:2] == fork[:2] and copies == [(source[2], fork[2])] and source[2] != fork[2]
    assert cache.fork(0, 2, shared=35, length=40) is None
    cache.free(0)
    cache.free(1)
    assert cache.num_free == 4
