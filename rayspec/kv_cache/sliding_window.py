"""The KV cache of a model with sliding-window layers, which free the pages behind their window."""

import numpy as np

from rayspec.kv_cache.hybrid import HybridCache
from rayspec.protocol import MAX_DRAFT_LENGTH, Array, Spans, blocks_for, first_block_in


def window_quota(window: int) -> int:
    """The most pages that a decoding request holds: for its window, and for two steps in flight."""
    return blocks_for(window + 2 * (MAX_DRAFT_LENGTH + 1)) + 1


class SlidingWindowCache(HybridCache):
    """Page i of a row has the windowed layers' KV for the tokens of its block i."""

    def __init__(self, size: int, num_rows: int, hybrid_blocks: int, window: int, chunk: int) -> None:
        """A step prefills at most `chunk` tokens, whose pages are needed for that step alone."""
        super().__init__(size, num_rows, hybrid_blocks, window_quota(window), blocks_for(chunk))
        self._window = window
        self._first = np.zeros(num_rows, np.int64)  # a row holds its pages from here to `num_hybrid_blocks`

    def share_prefix(self, row: int, hashes: list[bytes]) -> int:
        length = super().share_prefix(row, hashes)
        first = self._first[row] = first_block_in(self._window, length)
        self._pages.hold(hybrid_blocks := self._pages.find(hashes[first : blocks_for(length)]))
        self.hybrid_tables.write_row(row, first, hybrid_blocks)
        self.num_hybrid_blocks[row] = blocks_for(length)
        return length

    def publish(self, row: int, hashes: list[bytes]) -> None:
        own = slice(max(self._first[row], self._num_shared[row]), len(hashes))
        self._pages.publish(self.hybrid_tables.data[row, own].tolist(), hashes[own])
        super().publish(row, hashes)

    def prepare(self, rows: Array, starts: Array, ends: Array) -> None:
        self._release_behind(rows, starts)
        counts = np.maximum(blocks_for(ends) - self.num_hybrid_blocks[rows], 0)
        self.hybrid_tables.write(Spans(rows, self.num_hybrid_blocks[rows], counts, self._pages.take(int(counts.sum()))))
        self.num_hybrid_blocks[rows] += counts

    def end_step(self, rows: Array, computed: Array) -> None:
        self._release_behind(rows, computed)

    def hybrid_blocks_to_save(self, row: int, length: int) -> list[int]:
        return self.hybrid_tables.data[row, first_block_in(self._window, length) : blocks_for(length)].tolist()

    def hybrid_blocks_to_load(self, row: int, length: int) -> list[int]:
        self._keep_pages(row, 0)
        self._first[row] = self.num_hybrid_blocks[row] = first_block_in(self._window, length)
        self.prepare(np.array([row]), np.array([length]), np.array([length]))
        return self.hybrid_blocks_to_save(row, length)

    def _prefix(self, hashes: list[bytes]) -> list[int]:
        """The blocks of the longest cached prefix whose last window has all its pages cached too."""
        blocks, run, length = super()._prefix(hashes), 0, 0
        for count, digest in enumerate(hashes[: len(blocks)], 1):
            run = run + 1 if digest in self._pages else 0
            length = count if run >= min(count, blocks_for(self._window - 1)) else length
        return blocks[:length]

    def _keep(self, row: int, blocks: int) -> None:
        super()._keep(row, blocks)
        self._keep_pages(row, blocks)

    def _keep_pages(self, row: int, count: int) -> None:
        self._pages.release(self.hybrid_tables.data[row, max(count, self._first[row]) : self.num_hybrid_blocks[row]])
        self._first[row], self.num_hybrid_blocks[row] = (
            min(count, self._first[row]),
            min(count, self.num_hybrid_blocks[row]),
        )

    def _release_behind(self, rows: Array, positions: Array) -> None:
        counts = np.maximum(first_block_in(self._window, positions) - self._first[rows], 0)
        if counts.any():  # the earliest are to be evicted first, and `release` begins at the end
            self._pages.release(self.hybrid_tables.read(rows, self._first[rows], counts).values[::-1])
            self._first[rows] += counts
