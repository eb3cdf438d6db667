"""The cache of a model with recurrent layers, whose state for a request is one page."""

import itertools

import numpy as np

from rayspec.kv_cache.hybrid import HybridCache
from rayspec.protocol import BLOCK_SIZE, MAX_UNSETTLED, Array, Snapshots


class RecurrentCache(HybridCache):
    """Gives each row one page for its recurrent state, and keeps snapshots of states in the prefix cache.

    A state cannot be cut back to a shorter prefix, so a request can start only from a snapshot, at the end of a block.
    A prefill saves two at the most. One is at the prompt's last whole block, for the conversation's next turn. The
    other is where the prompt leaves the cached blocks, since that much of it is common to several requests.
    """

    max_lookahead = MAX_UNSETTLED - 1

    def __init__(self, size: int, num_rows: int, hybrid_blocks: int) -> None:
        super().__init__(size, num_rows, hybrid_blocks, quota=1)
        self._starts_from: dict[int, int] = {}  # by row: the snapshot that it holds until it has a page of its own
        self._wanted: dict[int, dict[int, bytes]] = {}  # by row: the hashes of the snapshots to save, by position
        self._restored: list[list[int]] = []

    def share_prefix(self, row: int, hashes: list[bytes]) -> int:
        length, common = super().share_prefix(row, hashes), len(self._pool.find(hashes))
        if length:
            self._pages.hold(found := self._pages.find([hashes[length // BLOCK_SIZE - 1]]))
            self._starts_from[row] = found[0]
        self._wanted[row] = {n * BLOCK_SIZE: hashes[n - 1] for n in (common, len(hashes)) if n * BLOCK_SIZE > length}
        return length

    def chunk_end(self, row: int, start: int, end: int) -> int:
        reached = [each for each in self._wanted.get(row, ()) if each <= end]
        return reached[0] if len(reached) > 1 or (reached and end - reached[0] > MAX_UNSETTLED) else end

    def prepare(self, rows: Array, starts: Array, ends: Array) -> None:
        for row in rows[self.num_hybrid_blocks[rows] == 0].tolist():
            snapshot = self._starts_from.get(row)
            page = self._take_page(row)
            self._restored += [] if snapshot is None else [[snapshot, page]]

    def end_step(self, rows: Array, computed: Array) -> Snapshots | None:
        snapshots, self._restored = Snapshots(self._restored, [], {}), []
        for row, end in zip(rows.tolist(), computed.tolist(), strict=True):
            wanted = self._wanted.get(row, {})
            for position in list(itertools.takewhile(end.__ge__, wanted)):
                if (digest := wanted.pop(position)) not in self._pages and self._pages.num_free:
                    page = self._pages.take(1)
                    self._pages.publish(page.tolist(), [digest])
                    self._pages.release(page)
                    snapshots.saved.append([int(self.hybrid_tables.data[row, 0]), int(page[0])])
                    snapshots.positions[row] = position
        return snapshots if snapshots.restored or snapshots.saved else None

    def hybrid_blocks_to_save(self, row: int, length: int) -> list[int]:
        return self._held(row) if length else []

    def hybrid_blocks_to_load(self, row: int, length: int) -> list[int]:
        self._wanted.pop(row, None)
        return [self._take_page(row)] if length else []

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self._wanted.clear()

    def _prefix(self, hashes: list[bytes]) -> list[int]:
        blocks = super()._prefix(hashes)
        return blocks[: next((n for n in range(len(blocks), 0, -1) if hashes[n - 1] in self._pages), 0)]

    def _keep(self, row: int, blocks: int) -> None:
        super()._keep(row, blocks)
        if not blocks:
            self._release_page(row)
            self._wanted.pop(row, None)

    def _take_page(self, row: int) -> int:
        """Give a row a page of its own.

        That may be its snapshot's page, or one that an earlier row of this step is restored from, as restores are
        carried out in order.
        """
        self._release_page(row)
        self.hybrid_tables.write_row(row, 0, page := self._pages.take(1))
        self.num_hybrid_blocks[row] = 1
        return int(page[0])

    def _release_page(self, row: int) -> None:
        if held := self._held(row):
            self._pages.release(np.array(held))
        self._starts_from.pop(row, None)
        self.num_hybrid_blocks[row] = 0

    def _held(self, row: int) -> list[int]:
        if self.num_hybrid_blocks[row]:
            return [int(self.hybrid_tables.data[row, 0])]
        return [self._starts_from[row]] if row in self._starts_from else []
