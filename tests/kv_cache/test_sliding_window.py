import numpy as np

from rayspec.kv_cache.sliding_window import SlidingWindowCache


def test_a_shared_page_is_freed_once_when_two_rows_leave_it_in_one_step():
    cache = SlidingWindowCache(20, 2, hybrid_blocks=20, window=9, chunk=64)
    rows = np.arange(2)
    hashes = [b"prefix"]
    cache.allocate(rows[:1], np.array([16]))
    cache.prepare(rows[:1], np.array([0]), np.array([16]))
    cache.publish(0, hashes)
    assert cache.share_prefix(1, hashes) == 16
    cache.allocate(rows, ends := np.array([32, 32]))
    cache.prepare(rows, np.array([16, 16]), ends)
    cache.end_step(rows, ends)
    assert cache.hybrid_pool.num_free == 18
    for row in rows:
        cache.free(row)
    assert sorted(cache.hybrid_pool.allocate(20).tolist()) == list(range(20))
