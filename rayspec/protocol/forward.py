"""The inputs of a forward pass, and of sampling after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rayspec.protocol.arrays import Array, Spans, flat_index
from rayspec.protocol.costs import Shape, context_read
from rayspec.protocol.sizes import BLOCK_SIZE


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence, the first at position `start`."""

    tokens: list[int]
    start: int
    block_table: list[int]


@dataclass(slots=True)
class Snapshots:
    """Copies of recurrent state, between requests' pages and the prefix cache's. Each is a source and a destination."""

    restored: list[list[int]]  # in order, before the pass
    saved: list[list[int]]  # after it
    positions: dict[int, int]  # by slot: the position at which a state that is saved must stand


@dataclass(slots=True)
class ForwardBatch:
    """The tokens of consecutive slots of each of several sequences. A sequence may have none."""

    token_ids: Array  # [rows], sequence by sequence
    starts: Array  # [sequences], the slot of each one's first token
    counts: Array  # [sequences]
    block_tables: Array  # [sequences, blocks]
    tree_masks: Array | None = None  # [rows], if any is a node of a tree: see `AttentionMetadata`
    # Sliding-window and recurrent layers have pages. Without tables of them, the pages are numbered as the blocks.
    hybrid_tables: Array | None = None  # [sequences, a page for each block, or one for a recurrent state]
    settled: Array | None = None  # [sequences]: no later pass will start before this position; by default, the end
    snapshots: Snapshots | None = None
    adapters: Array | None = None  # [sequences], if any has a LoRA adapter; 0 is none

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "ForwardBatch":
        tokens = Spans.of_lists([], [each.start for each in segments], [each.tokens for each in segments])
        tables = np.zeros((len(segments), max(len(each.block_table) for each in segments)), np.int32)
        for table, segment in zip(tables, segments, strict=True):
            table[: len(segment.block_table)] = segment.block_table
        return cls(tokens.values, tokens.starts, tokens.counts, tables)

    def part(self, first: int, end: int) -> "ForwardBatch":
        """The batch of rows `first` to `end`."""
        ends = self.counts.cumsum()
        skipped, taken = (np.clip(row - (ends - self.counts), 0, self.counts) for row in (first, end))
        tokens, tree_masks = self.token_ids[first:end], None if self.tree_masks is None else self.tree_masks[first:end]
        present = taken > skipped
        optional = self.hybrid_tables, self.settled, self.adapters
        hybrid_blocks, settled, adapters = (None if each is None else each[present] for each in optional)
        starts, counts = (self.starts + skipped)[present], (taken - skipped)[present]
        return ForwardBatch(
            tokens, starts, counts, self.block_tables[present], tree_masks, hybrid_blocks, settled, None, adapters
        )

    def cache_slots(self, shift: int = 0, tables: Array | None = None) -> Array:
        """Where each row's slot, plus `shift`, is in the blocks, or in `tables`. Slot 0 stands for those before it."""
        sequences, offsets = flat_index(self.counts)
        positions = np.maximum(self.starts[sequences] + offsets + shift, 0)
        blocks = (self.block_tables if tables is None else tables)[sequences, positions // BLOCK_SIZE].astype(np.int64)
        return blocks * BLOCK_SIZE + positions % BLOCK_SIZE

    def shape(self, logit_rows: int) -> Shape:
        context = context_read(self.starts, self.counts) @ (self.counts > 0)
        return Shape(len(self.token_ids), logit_rows, float(context))


@dataclass(slots=True)
class SampleRows:
    """Positions at which a token is to be sampled."""

    slots: Array  # of the requests in the worker's `PersistentBatch`
    positions: Array
    drafted: Callable[[int], list[int]]  # gives the draft tokens between a row's request's own tokens and its position
    may_defer: bool  # a row may get no token because its grammar's masks are slow
