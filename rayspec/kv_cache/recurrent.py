"""The cache of a model with recurrent layers. Its hybrid blocks are state slots, and a request needs one."""

import numpy as np

from rayspec.kv_cache.hybrid import HybridCache
from rayspec.protocol import BLOCK_SIZE, MAX_UNSETTLED, Array, Snapshots


class RecurrentCache(HybridCache):
    """Gives each row one state slot for its recurrent state, and keeps snapshots of states in the prefix cache.

    A state cannot be cut back to a shorter prefix, so a request can start only from a snapshot, at the end of a block.
    A prefill saves at most two snapshots. One is at the prompt's last whole block, for the conversation's next turn.
    The other is where the prompt leaves the cached blocks, since that much of the prompt is common to several requests.
    """

    max_lookahead = MAX_UNSETTLED - 1

    def __init__(self, size: int, num_rows: int, hybrid_blocks: int) -> None:
        super().__init__(size, num_rows, hybrid_blocks, quota=1)
        # A row that starts from a snapshot holds that snapshot's state slot, until the row has a state slot of its own.
        self._starting_snapshots: dict[int, int] = {}
        # For each row, the hashes of the snapshots that its prefill is to save, by position and in order.
        self._planned_snapshots: dict[int, dict[int, bytes]] = {}
        # The source and the destination of each snapshot that the next step must restore.
        self._restores: list[list[int]] = []

    def share_prefix(self, row: int, hashes: list[bytes]) -> int:
        length = super().share_prefix(row, hashes)
        if length:
            last_hash = hashes[length // BLOCK_SIZE - 1]
            (snapshot,) = self.hybrid_pool.find_cached_prefix([last_hash])
            self.hybrid_pool.incref([snapshot])
            self._starting_snapshots[row] = snapshot

        num_common_blocks = len(self._pool.find_cached_prefix(hashes))
        planned = {}
        for num_blocks in (num_common_blocks, len(hashes)):
            position = num_blocks * BLOCK_SIZE
            if position > length:
                planned[position] = hashes[num_blocks - 1]
        self._planned_snapshots[row] = planned
        return length

    def chunk_end(self, row: int, start: int, end: int) -> int:
        """Stop at a planned snapshot, unless the chunk has only one, and its state can lag that far behind `end`."""
        positions = self._snapshot_positions_up_to(row, end)
        if not positions:
            return end
        if len(positions) > 1 or end - positions[0] > MAX_UNSETTLED:
            return positions[0]
        return end

    def prepare(self, rows: Array, starts: Array, ends: Array) -> None:
        rows_without_state = rows[self.num_hybrid_blocks[rows] == 0]
        for row in rows_without_state.tolist():
            snapshot = self._starting_snapshots.get(row)
            state_slot = self._allocate_state_slot(row)
            if snapshot is not None:
                self._restores.append([snapshot, state_slot])

    def end_step(self, rows: Array, num_computed: Array) -> Snapshots | None:
        snapshots = Snapshots(restored=self._restores, saved=[], positions={})
        self._restores = []

        for row, end in zip(rows.tolist(), num_computed.tolist(), strict=True):
            for position in self._snapshot_positions_up_to(row, end):
                self._save_snapshot(row, position, snapshots)

        if snapshots.restored or snapshots.saved:
            return snapshots
        return None

    def hybrid_blocks_to_save(self, row: int, length: int) -> list[int]:
        if length == 0:
            return []
        return self._state_slots_of(row)

    def hybrid_blocks_to_load(self, row: int, length: int) -> list[int]:
        self._planned_snapshots.pop(row, None)
        if length == 0:
            return []
        return [self._allocate_state_slot(row)]

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self._planned_snapshots.clear()

    def _find_prefix(self, hashes: list[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix that ends at a snapshot."""
        blocks = super()._find_prefix(hashes)
        while blocks and not self.hybrid_pool.is_cached(hashes[len(blocks) - 1]):
            blocks.pop()
        return blocks

    def _truncate(self, row: int, num_blocks: int) -> None:
        super()._truncate(row, num_blocks)
        if num_blocks == 0:
            self._free_state_slot(row)
            self._planned_snapshots.pop(row, None)

    def _snapshot_positions_up_to(self, row: int, end: int) -> list[int]:
        return [position for position in self._planned_snapshots.get(row, ()) if position <= end]

    def _save_snapshot(self, row: int, position: int, snapshots: Snapshots) -> None:
        """Add a planned snapshot to the step's copies, unless that snapshot is cached already or there is no room."""
        pool = self.hybrid_pool
        block_hash = self._planned_snapshots[row].pop(position)
        if pool.is_cached(block_hash) or pool.num_free == 0:
            return

        # No row holds the snapshot, so the snapshot lasts until it is evicted.
        destination = pool.allocate(1)
        pool.publish(destination.tolist(), [block_hash])
        pool.decref(destination)

        source = int(self.hybrid_tables.data[row, 0])
        snapshots.saved.append([source, int(destination[0])])
        snapshots.positions[row] = position

    def _allocate_state_slot(self, row: int) -> int:
        """Give a row a state slot of its own.

        The state slot may be that of the row's own snapshot, or of a snapshot from which an earlier row of this step is
        restored. That is safe, because the restores are carried out in order.
        """
        self._free_state_slot(row)
        state_slots = self.hybrid_pool.allocate(1)
        self.hybrid_tables.write_row(row, 0, state_slots)
        self.num_hybrid_blocks[row] = 1
        return int(state_slots[0])

    def _free_state_slot(self, row: int) -> None:
        state_slots = self._state_slots_of(row)
        if state_slots:
            self.hybrid_pool.decref(np.array(state_slots))
        self._starting_snapshots.pop(row, None)
        self.num_hybrid_blocks[row] = 0

    def _state_slots_of(self, row: int) -> list[int]:
        """Return the row's own state slot, or else its snapshot's state slot, or else an empty list."""
        if self.num_hybrid_blocks[row]:
            return [int(self.hybrid_tables.data[row, 0])]
        if row in self._starting_snapshots:
            return [self._starting_snapshots[row]]
        return []
