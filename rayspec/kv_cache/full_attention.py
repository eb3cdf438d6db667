"""The KV cache of layers that attend to every earlier token."""

import numpy as np

from rayspec.kv_cache.block_pool import BlockPool
from rayspec.kv_cache.group import BlockCounts, CacheGroup
from rayspec.protocol import BLOCK_SIZE, Array, RowTable, Spans, blocks_for


def grant_in_order(num_wanted: Array, num_available: int) -> Array:
    """Give each row the blocks that it wants, first row first, until the available blocks run out."""
    running_total = np.minimum(num_wanted.cumsum(), num_available)
    return np.diff(running_total, prepend=0)


class FullAttentionCache(CacheGroup):
    """Gives a row one block for every `BLOCK_SIZE` tokens. `CacheGroup` describes the methods."""

    def __init__(self, size: int, num_rows: int) -> None:
        self.size = size
        self.block_tables = RowTable()
        self.num_blocks = np.zeros(num_rows, np.int64)
        self.hybrid_tables = RowTable()
        self.num_hybrid_blocks = np.zeros(num_rows, np.int64)
        self._pool = BlockPool(size)
        self._num_shared_blocks = np.zeros(num_rows, np.int64)  # Other rows may read this many of a row's first blocks.

    @property
    def num_free(self) -> int:
        return self._pool.num_free

    def capacity(self, rows: Array) -> Array:
        return self.num_blocks[rows] * BLOCK_SIZE

    def blocks_needed(self, rows: Array, lengths: Array) -> Array:
        return blocks_for(lengths) - self.num_blocks[rows]

    def fits(self, rows: Array, lengths: Array) -> bool:
        num_new_blocks = np.maximum(self.blocks_needed(rows, lengths), 0)
        return bool(num_new_blocks.sum() <= self.num_free)

    def shortage(self, hashes: list[bytes], length: int) -> BlockCounts:
        # A cached block that no row holds counts as free, so only sharing a block in use saves a free block.
        prefix_blocks = self._find_prefix(hashes)
        num_needed = blocks_for(length) - self._pool.num_in_use(prefix_blocks)
        return BlockCounts(full_attention=num_needed - self.num_free)

    def freed_by(self, row: int, length: int) -> BlockCounts:
        num_blocks = min(self.num_blocks[row], blocks_for(length))
        blocks = self.block_tables.data[row, :num_blocks]
        return BlockCounts(full_attention=self._pool.num_unshared(blocks))

    def allocate(self, rows: Array, lengths: Array) -> None:
        num_new_blocks = np.maximum(self.blocks_needed(rows, lengths), 0)
        total = int(num_new_blocks.sum())
        if total > self.num_free:
            total = self.num_free
            num_new_blocks = grant_in_order(num_new_blocks, total)
        if total == 0:
            return

        new_blocks = self._pool.allocate(total)
        self.block_tables.write(Spans(rows, self.num_blocks[rows], num_new_blocks, new_blocks))
        self.num_blocks[rows] += num_new_blocks

    def share_prefix(self, row: int, hashes: list[bytes]) -> int:
        prefix_blocks = self._find_prefix(hashes)
        self._start_with(row, prefix_blocks)
        return len(prefix_blocks) * BLOCK_SIZE

    def publish(self, row: int, hashes: list[bytes]) -> None:
        start = self._num_shared_blocks[row]
        end = len(hashes)
        if end > start:
            blocks = self.block_tables.data[row, start:end].tolist()
            self._pool.publish(blocks, hashes[start:])
            self._num_shared_blocks[row] = end

    def fork(self, source: int, row: int, shared: int, length: int) -> list[tuple[int, int]] | None:
        source_blocks = self.block_tables.data[source, : blocks_for(length)].tolist()
        num_shared_blocks = shared // BLOCK_SIZE
        num_copies = len(source_blocks) - num_shared_blocks
        if num_copies > self.num_free:
            return None

        self._start_with(row, source_blocks[:num_shared_blocks])
        self._num_shared_blocks[source] = max(self._num_shared_blocks[source], num_shared_blocks)

        copies = self._pool.allocate(num_copies)
        self.block_tables.write_row(row, num_shared_blocks, copies)
        self.num_blocks[row] = len(source_blocks)
        return list(zip(source_blocks[num_shared_blocks:], copies.tolist(), strict=True))

    def swap(self, one: int, other: int) -> None:
        for column in (self.block_tables.data, self.num_blocks, self._num_shared_blocks):
            column[[one, other]] = column[[other, one]]

    def roll_back(self, rows: Array, lengths: Array) -> Array:
        ends_in_shared_block = lengths < self._num_shared_blocks[rows] * BLOCK_SIZE
        if not ends_in_shared_block.any():
            return lengths

        # A shared block must not change. So the row gives that block up, and its tokens are computed again.
        block_starts = lengths - lengths % BLOCK_SIZE
        self.shrink(rows[ends_in_shared_block], block_starts[ends_in_shared_block])
        return np.where(ends_in_shared_block, block_starts, lengths)

    def shrink(self, rows: Array, lengths: Array) -> None:
        has_spare_blocks = self.blocks_needed(rows, lengths) < 0
        num_kept = blocks_for(lengths[has_spare_blocks])
        for row, num_blocks in zip(rows[has_spare_blocks].tolist(), num_kept.tolist(), strict=True):
            self._truncate(row, num_blocks)

    def free(self, row: int) -> None:
        if self.num_blocks[row]:
            self._truncate(row, 0)

    def clear_prefix_cache(self) -> None:
        self._pool.clear_prefix_cache()

    def _find_prefix(self, hashes: list[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix that a row can start with."""
        return self._pool.find_cached_prefix(hashes)

    def _start_with(self, row: int, shared_blocks: list[int]) -> None:
        """Start an empty row with blocks that are cached, or that another row holds."""
        self._pool.incref(shared_blocks)
        self.block_tables.write_row(row, 0, shared_blocks)
        self.num_blocks[row] = len(shared_blocks)
        self._num_shared_blocks[row] = len(shared_blocks)

    def _truncate(self, row: int, num_blocks: int) -> None:
        """Free all but the first `num_blocks` blocks of a row."""
        self._pool.decref(self.block_tables.data[row, num_blocks : self.num_blocks[row]])
        self.num_blocks[row] = num_blocks
        self._num_shared_blocks[row] = min(num_blocks, self._num_shared_blocks[row])
