"""Stand-ins for the pages of sliding windows and of recurrent state. Like `FakeCache`, they hold hashes of prefixes."""

import numpy as np

from rayspec.protocol import BLOCK_SIZE, CONVOLUTION_WIDTH, RECENT_ROWS, flat_index


class NoPages:
    def __init__(self, limits):
        self.hybrid_blocks = np.full((limits.hybrid_blocks, RECENT_ROWS + 2), -1)
        self.window = limits.window
        self.restored = 0

    def run(self, inputs, seen):
        """`seen` has, for each row, the hashes of its prefix and of all the shorter ones."""

    def move(self, inputs, sources, destinations):
        pass


class FakeWindows(NoPages):
    def run(self, inputs, seen):
        slots = inputs.cache_slots(tables=inputs.hybrid_tables)
        cache = self.hybrid_blocks[:, :BLOCK_SIZE]
        cache[np.divmod(slots, BLOCK_SIZE)] = [each[-1] for each in seen]
        for row, (sequence, offset) in enumerate(zip(*flat_index(inputs.counts), strict=True)):
            own = inputs.starts[sequence] + offset
            tree_masks = 0 if inputs.tree_masks is None else int(inputs.tree_masks[row])
            visible = np.delete(np.arange(own + 1), [own - 1 - i for i in range(31) if tree_masks >> i & 1])[
                -self.window :
            ]
            held = cache[inputs.hybrid_tables[sequence, visible // BLOCK_SIZE], visible % BLOCK_SIZE]
            assert (held == seen[row][-self.window :]).all(), "a window holds another prefix's KV"

    def move(self, inputs, sources, destinations):
        slots = inputs.cache_slots(tables=inputs.hybrid_tables)
        self.hybrid_blocks[np.divmod(slots[destinations], BLOCK_SIZE)] = self.hybrid_blocks[
            np.divmod(slots[sources], BLOCK_SIZE)
        ]


class FakeStates(NoPages):
    """A page is its recent rows, the position at which it is settled, and the hash of the prefix up to there."""

    def run(self, inputs, seen):
        assert inputs.tree_masks is None
        for source, destination in inputs.snapshots.restored if inputs.snapshots else ():
            self.hybrid_blocks[destination], self.restored = self.hybrid_blocks[source], self.restored + 1
        for sequence in inputs.counts.nonzero()[0]:
            page = self.hybrid_blocks[inputs.hybrid_tables[sequence, 0]]
            start = inputs.starts[sequence]
            hashes = seen[inputs.counts[: sequence + 1].sum() - 1]
            base = page[-2] if start else 0
            settled = min(inputs.settled[sequence], len(hashes))
            assert 0 <= base <= min(start, settled), "a state would have to go back"
            assert not base or page[-1] == hashes[base - 1], "a page holds another prefix's state"
            needed = np.arange(max(0, min(base, start + 1 - CONVOLUTION_WIDTH)), start)
            assert (page[needed % RECENT_ROWS] == hashes[needed]).all(), "a row to replay is lost"
            kept = np.arange(max(start, settled + 1 - CONVOLUTION_WIDTH), len(hashes))
            assert len(kept) <= RECENT_ROWS
            page[kept % RECENT_ROWS] = hashes[kept]
            page[-2:] = (settled, hashes[settled - 1])
        for source, destination in inputs.snapshots.saved if inputs.snapshots else ():
            self.hybrid_blocks[destination] = self.hybrid_blocks[source]


def fake_pages(limits):
    return (NoPages if not limits.hybrid_blocks else FakeWindows if limits.window else FakeStates)(limits)
