"""The KV cache of layers that attend to every earlier token."""

import numpy as np

from rayspec.kv_cache.block_pool import BlockPool
from rayspec.kv_cache.group import CacheGroup
from rayspec.protocol import BLOCK_SIZE, Array, RowTable, Spans, blocks_for


class FullAttentionCache(CacheGroup):
    def __init__(self, size: int, num_rows: int) -> None:
        self.size = size
        self.block_tables = RowTable()
        self.num_blocks = np.zeros(num_rows, np.int64)
        self.hybrid_tables, self.num_hybrid_blocks = RowTable(), np.zeros(num_rows, np.int64)
        self._pool = BlockPool(size)
        self._num_shared = np.zeros(num_rows, np.int64)  # leading blocks that other rows may read

    @property
    def num_free(self) -> int:
        return self._pool.num_free

    def capacity(self, rows: Array) -> Array:
        return self.num_blocks[rows] * BLOCK_SIZE

    def blocks_needed(self, rows: Array, lengths: Array) -> Array:
        return blocks_for(lengths) - self.num_blocks[rows]

    def fits(self, rows: Array, lengths: Array) -> bool:
        return bool(np.maximum(self.blocks_needed(rows, lengths), 0).sum() <= self.num_free)

    def shortage(self, hashes: list[bytes], length: int) -> Array:
        return np.array([blocks_for(length) - self._pool.num_held(self._prefix(hashes)) - self.num_free, 0])

    def freed_by(self, row: int, length: int) -> Array:
        blocks = self.block_tables.data[row, : min(self.num_blocks[row], blocks_for(length))]
        return np.array([self._pool.num_unshared(blocks), 0])

    def allocate(self, rows: Array, lengths: Array) -> None:
        counts = np.maximum(self.blocks_needed(rows, lengths), 0)
        total = int(counts.sum())
        if total > self.num_free:
            total = self.num_free
            counts = np.diff(np.minimum(counts.cumsum(), total), prepend=0)
        if total:
            self.block_tables.write(Spans(rows, self.num_blocks[rows], counts, self._pool.take(total)))
            self.num_blocks[rows] += counts

    def share_prefix(self, row: int, hashes: list[bytes]) -> int:
        self._share(row, blocks := self._prefix(hashes))
        return len(blocks) * BLOCK_SIZE

    def publish(self, row: int, hashes: list[bytes]) -> None:
        first = self._num_shared[row]
        if len(hashes) > first:
            self._pool.publish(self.block_tables.data[row, first : len(hashes)].tolist(), hashes[first:])
            self._num_shared[row] = len(hashes)

    def fork(self, source: int, row: int, shared: int, length: int) -> list[tuple[int, int]] | None:
        blocks, split = self.block_tables.data[source, : blocks_for(length)].tolist(), shared // BLOCK_SIZE
        if len(blocks) - split > self.num_free:
            return None
        self._share(row, blocks[:split])
        self._num_shared[source] = max(self._num_shared[source], split)
        self.block_tables.write_row(row, split, copies := self._pool.take(len(blocks) - split))
        self.num_blocks[row] = len(blocks)
        return list(zip(blocks[split:], copies.tolist(), strict=True))

    def swap(self, one: int, other: int) -> None:
        for column in self.block_tables.data, self.num_blocks, self._num_shared:
            column[[one, other]] = column[[other, one]]

    def roll_back(self, rows: Array, lengths: Array) -> Array:
        inside_shared = lengths < self._num_shared[rows] * BLOCK_SIZE
        if inside_shared.any():  # a shared block must not change, so it is given up and computed again
            lengths = np.where(inside_shared, lengths - lengths % BLOCK_SIZE, lengths)
            self.shrink(rows[inside_shared], lengths[inside_shared])
        return lengths

    def shrink(self, rows: Array, lengths: Array) -> None:
        spare = self.blocks_needed(rows, lengths) < 0
        for row, kept in zip(rows[spare].tolist(), blocks_for(lengths[spare]).tolist(), strict=True):
            self._keep(row, kept)

    def free(self, row: int) -> None:
        if self.num_blocks[row]:
            self._keep(row, 0)

    def clear_prefix_cache(self) -> None:
        self._pool.clear_prefix_cache()

    def _prefix(self, hashes: list[bytes]) -> list[int]:
        """The blocks of the longest prefix that a row can start with."""
        return self._pool.find(hashes)

    def _share(self, row: int, blocks: list[int]) -> None:
        self._pool.hold(blocks)
        self.block_tables.write_row(row, 0, blocks)
        self.num_blocks[row] = self._num_shared[row] = len(blocks)

    def _keep(self, row: int, blocks: int) -> None:
        self._pool.release(self.block_tables.data[row, blocks : self.num_blocks[row]])
        self.num_blocks[row], self._num_shared[row] = blocks, min(blocks, self._num_shared[row])
