"""Full attention beside layers whose state does not grow with a request's length."""

import numpy as np

from rayspec.kv_cache.block_pool import BlockPool
from rayspec.kv_cache.full_attention import FullAttentionCache, grant_in_order
from rayspec.kv_cache.group import BlockCounts
from rayspec.protocol import BLOCK_SIZE, Array, blocks_for


class HybridCache(FullAttentionCache):
    """The base of the caches that have a pool of hybrid blocks beside their full-attention blocks.

    Each full-attention block of a row reserves one hybrid block, up to a quota for the row. So a row can allocate a
    hybrid block whenever a step needs one. Until then, a reserved hybrid block can stay in the prefix cache.

    A row cannot be forked, or rolled back beyond its draft. So only the scheduler uses a hybrid cache.
    """

    def __init__(self, size: int, num_rows: int, hybrid_blocks: int, quota: int, num_spare: int = 0) -> None:
        """`num_spare` of the hybrid blocks cannot be reserved by any row."""
        super().__init__(size, num_rows)
        self.hybrid_pool = BlockPool(hybrid_blocks)
        self._quota = quota
        self._num_reservable = hybrid_blocks - num_spare

    @property
    def usage(self) -> float:
        hybrid_usage = 1 - self._num_unreserved() / self._num_reservable
        return max(super().usage, hybrid_usage)

    def fits(self, rows: Array, lengths: Array) -> bool:
        if not super().fits(rows, lengths):
            return False
        return self._reservations_needed(rows, lengths).sum() <= self._num_unreserved()

    def shortage(self, hashes: list[bytes], length: int) -> BlockCounts:
        shortage = super().shortage(hashes, length)
        shortage.hybrid = min(blocks_for(length), self._quota) - self._num_unreserved()
        return shortage

    def freed_by(self, row: int, length: int) -> BlockCounts:
        freed = super().freed_by(row, length)
        freed.hybrid = min(int(self.num_blocks[row]), self._quota)
        return freed

    def allocate(self, rows: Array, lengths: Array) -> None:
        # A row grows only as far as it can reserve hybrid blocks.
        num_needed = self._reservations_needed(rows, lengths)
        num_granted = grant_in_order(num_needed, self._num_unreserved())
        granted_lengths = self.capacity(rows) + num_granted * BLOCK_SIZE
        super().allocate(rows, np.where(num_granted < num_needed, granted_lengths, lengths))

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self.hybrid_pool.clear_prefix_cache()

    def _reservations_needed(self, rows: Array, lengths: Array) -> Array:
        """Count the further hybrid blocks that each row must reserve to grow to its length."""
        num_reserved_after = np.minimum(blocks_for(lengths), self._quota)
        return np.maximum(num_reserved_after - self.num_blocks[rows], 0)

    def _num_unreserved(self) -> int:
        num_reserved = np.minimum(self.num_blocks, self._quota).sum()
        return self._num_reservable - int(num_reserved)
