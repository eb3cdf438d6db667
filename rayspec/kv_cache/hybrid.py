"""Full attention beside layers whose state does not grow with a request's length."""

import numpy as np

from rayspec.kv_cache.block_pool import BlockPool
from rayspec.kv_cache.full_attention import FullAttentionCache
from rayspec.protocol import BLOCK_SIZE, Array, blocks_for


class HybridCache(FullAttentionCache):
    """The base of the caches that have a pool of pages beside their blocks.

    A row is promised a page for each of its blocks, up to a quota, so that it can take one whenever it needs to.
    Pages that rows do not hold can stay in the prefix cache, promised or not. No row can be forked or rolled back
    beyond its draft, so only the scheduler uses it.
    """

    def __init__(self, size: int, num_rows: int, hybrid_blocks: int, quota: int, spare: int = 0) -> None:
        """`spare` pages are promised to no row."""
        super().__init__(size, num_rows)
        self._pages, self._quota, self._promisable = BlockPool(hybrid_blocks), quota, hybrid_blocks - spare

    @property
    def usage(self) -> float:
        return max(super().usage, 1 - self._unpromised() / self._promisable)

    def fits(self, rows: Array, lengths: Array) -> bool:
        return super().fits(rows, lengths) and self._pages_needed(rows, lengths).sum() <= self._unpromised()

    def shortage(self, hashes: list[bytes], length: int) -> Array:
        hybrid_blocks = min(blocks_for(length), self._quota) - self._unpromised()
        return np.array([super().shortage(hashes, length)[0], hybrid_blocks])

    def freed_by(self, row: int, length: int) -> Array:
        return np.array([super().freed_by(row, length)[0], min(self.num_blocks[row], self._quota)])

    def allocate(self, rows: Array, lengths: Array) -> None:
        needed = self._pages_needed(rows, lengths)
        granted = np.diff(np.minimum(needed.cumsum(), self._unpromised()), prepend=0)
        super().allocate(rows, np.where(granted < needed, self.capacity(rows) + granted * BLOCK_SIZE, lengths))

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self._pages.clear_prefix_cache()

    def _pages_needed(self, rows: Array, lengths: Array) -> Array:
        return np.maximum(np.minimum(blocks_for(lengths), self._quota) - self.num_blocks[rows], 0)

    def _unpromised(self) -> int:
        return self._promisable - int(np.minimum(self.num_blocks, self._quota).sum())
