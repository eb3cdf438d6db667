"""The KV cache of a model with sliding-window layers. Its hybrid blocks are window blocks."""

import numpy as np

from rayspec.kv_cache.hybrid import HybridCache
from rayspec.protocol import MAX_DRAFT_LENGTH, Array, Spans, blocks_for, first_block_in


def window_quota(window: int) -> int:
    """Return the most window blocks that a decoding request holds: for its window, and for two steps in flight."""
    return blocks_for(window + 2 * (MAX_DRAFT_LENGTH + 1)) + 1


class SlidingWindowCache(HybridCache):
    """Frees each window block once the row's window has passed it.

    A row's window block i has the sliding-window layers' KV for the same tokens as its full-attention block i.
    """

    def __init__(self, size: int, num_rows: int, hybrid_blocks: int, window: int, chunk: int) -> None:
        """A step prefills at most `chunk` tokens. The window blocks of those tokens are needed for that step alone."""
        super().__init__(size, num_rows, hybrid_blocks, quota=window_quota(window), num_spare=blocks_for(chunk))
        self._window = window
        # A row holds the entries of its hybrid table from this index up to `num_hybrid_blocks`.
        self._first_held = np.zeros(num_rows, np.int64)

    def share_prefix(self, row: int, hashes: list[bytes]) -> int:
        length = super().share_prefix(row, hashes)
        start = first_block_in(self._window, length)
        end = blocks_for(length)

        window_blocks = self.hybrid_pool.find_cached_prefix(hashes[start:end])
        self.hybrid_pool.incref(window_blocks)
        self.hybrid_tables.write_row(row, start, window_blocks)
        self._first_held[row] = start
        self.num_hybrid_blocks[row] = end
        return length

    def publish(self, row: int, hashes: list[bytes]) -> None:
        start = max(self._first_held[row], self._num_shared_blocks[row])
        window_blocks = self.hybrid_tables.data[row, start : len(hashes)].tolist()
        self.hybrid_pool.publish(window_blocks, hashes[start:])
        super().publish(row, hashes)

    def prepare(self, rows: Array, starts: Array, ends: Array) -> None:
        self._free_behind_window(rows, starts)

        num_new_blocks = np.maximum(blocks_for(ends) - self.num_hybrid_blocks[rows], 0)
        new_blocks = self.hybrid_pool.allocate(int(num_new_blocks.sum()))
        self.hybrid_tables.write(Spans(rows, self.num_hybrid_blocks[rows], num_new_blocks, new_blocks))
        self.num_hybrid_blocks[rows] += num_new_blocks

    def end_step(self, rows: Array, num_computed: Array) -> None:
        self._free_behind_window(rows, num_computed)

    def hybrid_blocks_to_save(self, row: int, length: int) -> list[int]:
        start = first_block_in(self._window, length)
        return self.hybrid_tables.data[row, start : blocks_for(length)].tolist()

    def hybrid_blocks_to_load(self, row: int, length: int) -> list[int]:
        self._truncate_window_blocks(row, 0)

        start = first_block_in(self._window, length)
        self._first_held[row] = start
        self.num_hybrid_blocks[row] = start
        self.prepare(np.array([row]), starts=np.array([length]), ends=np.array([length]))
        return self.hybrid_blocks_to_save(row, length)

    def _find_prefix(self, hashes: list[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix whose last window has all its window blocks cached too."""
        blocks = super()._find_prefix(hashes)
        blocks_in_window = blocks_for(self._window - 1)

        num_usable = 0
        num_consecutive_hits = 0
        for num_blocks, block_hash in enumerate(hashes[: len(blocks)], start=1):
            if self.hybrid_pool.is_cached(block_hash):
                num_consecutive_hits += 1
            else:
                num_consecutive_hits = 0
            if num_consecutive_hits >= min(num_blocks, blocks_in_window):
                num_usable = num_blocks
        return blocks[:num_usable]

    def _truncate(self, row: int, num_blocks: int) -> None:
        super()._truncate(row, num_blocks)
        self._truncate_window_blocks(row, num_blocks)

    def _truncate_window_blocks(self, row: int, num_blocks: int) -> None:
        """Free the row's window blocks from index `num_blocks` on."""
        start = max(num_blocks, self._first_held[row])
        self.hybrid_pool.decref(self.hybrid_tables.data[row, start : self.num_hybrid_blocks[row]])
        self._first_held[row] = min(num_blocks, self._first_held[row])
        self.num_hybrid_blocks[row] = min(num_blocks, self.num_hybrid_blocks[row])

    def _free_behind_window(self, rows: Array, positions: Array) -> None:
        """Free each row's window blocks that no token from this position on attends to."""
        first_needed = first_block_in(self._window, positions)
        num_passed = np.maximum(first_needed - self._first_held[rows], 0)
        if not num_passed.any():
            return

        # The earliest blocks should be evicted first, and `decref` frees the end of its list first.
        passed_blocks = self.hybrid_tables.read(rows, self._first_held[rows], num_passed).values
        self.hybrid_pool.decref(passed_blocks[::-1])
        self._first_held[rows] += num_passed
