"""The inputs of a forward pass, and of the sampling after the pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rayspec.protocol.arrays import Array, Spans, flat_index
from rayspec.protocol.costs import Shape, context_read
from rayspec.protocol.sizes import BLOCK_SIZE


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence. `ForwardBatch.of` makes a batch from segments."""

    tokens: list[int]  # The tokens to run.
    start: int  # The position of the first token.
    block_table: list[int]  # The sequence's blocks, from position 0 on.


@dataclass(slots=True)
class Snapshots:
    """Copies of recurrent state between the requests' state slots and the prefix cache's state slots."""

    restored: list[list[int]]  # The [source, destination] pairs to copy before the pass, in order.
    saved: list[list[int]]  # The [source, destination] pairs to copy after the pass.
    positions: dict[int, int]  # By a request's slot, the position at which its state must stand when it is saved.


@dataclass(slots=True)
class ForwardBatch:
    """The inputs of one forward pass: for each of several sequences, the tokens of consecutive KV slots.

    Each token is a row of the pass. A sequence may have no rows.
    """

    # [rows] The tokens, sequence by sequence.
    token_ids: Array
    # [sequences] The KV slot of each sequence's first row, counted from the start of that sequence.
    starts: Array
    # [sequences] The number of rows of each sequence.
    counts: Array
    # [sequences, blocks] Each sequence's full-attention blocks.
    block_tables: Array
    # [rows] Each row's tree mask, if any row is a node of a tree. See `rayspec.protocol.trees`.
    tree_masks: Array | None = None
    # [sequences, blocks] Each sequence's window blocks, or [sequences, 1] its state slot in a recurrent model.
    # Without these tables, the window blocks and the state slots have the numbers of the full-attention blocks.
    hybrid_tables: Array | None = None
    # [sequences] No later pass will start before this position, so a recurrent state may advance up to it.
    # The default is the end of each sequence's rows.
    settled: Array | None = None
    # The copies of recurrent state to make before and after the pass.
    snapshots: Snapshots | None = None
    # [sequences] The number of each sequence's LoRA adapter, if any sequence has one. The number 0 means no adapter.
    adapters: Array | None = None

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "ForwardBatch":
        """Make a batch with one sequence for each segment."""
        spans = Spans.of_lists(
            rows=[],
            starts=[segment.start for segment in segments],
            runs=[segment.tokens for segment in segments],
        )

        max_blocks = max(len(segment.block_table) for segment in segments)
        block_tables = np.zeros((len(segments), max_blocks), np.int32)
        for index, segment in enumerate(segments):
            block_tables[index, : len(segment.block_table)] = segment.block_table

        return cls(spans.values, spans.starts, spans.counts, block_tables)

    def part(self, first: int, end: int) -> "ForwardBatch":
        """Return the batch of the rows from `first` up to `end`. It has no snapshots, and no sequence without rows."""
        first_rows = self.counts.cumsum() - self.counts
        start_offsets = np.clip(first - first_rows, 0, self.counts)
        end_offsets = np.clip(end - first_rows, 0, self.counts)
        has_rows = end_offsets > start_offsets

        return ForwardBatch(
            token_ids=self.token_ids[first:end],
            starts=(self.starts + start_offsets)[has_rows],
            counts=(end_offsets - start_offsets)[has_rows],
            block_tables=self.block_tables[has_rows],
            tree_masks=_index_if_present(self.tree_masks, slice(first, end)),
            hybrid_tables=_index_if_present(self.hybrid_tables, has_rows),
            settled=_index_if_present(self.settled, has_rows),
            adapters=_index_if_present(self.adapters, has_rows),
        )

    def cache_slots(self, shift: int = 0, tables: Array | None = None) -> Array:
        """Return the slot mapping: for each row, the index of its KV slot in the whole cache.

        With `shift`, a row gets the slot that lies this far after its own, or its sequence's first slot if that would
        be before the start. `tables` takes the place of `block_tables`.
        """
        if tables is None:
            tables = self.block_tables

        sequences, offsets = flat_index(self.counts)
        positions = np.maximum(self.starts[sequences] + offsets + shift, 0)
        blocks = tables[sequences, positions // BLOCK_SIZE].astype(np.int64)
        return blocks * BLOCK_SIZE + positions % BLOCK_SIZE

    def shape(self, logit_rows: int) -> Shape:
        """Return the size of this pass for the cost model, if `logit_rows` of its rows get logits."""
        context_by_sequence = context_read(self.starts, self.counts)
        context = context_by_sequence[self.counts > 0].sum()
        return Shape(len(self.token_ids), logit_rows, float(context))


@dataclass(slots=True)
class SampleRows:
    """The positions at which tokens are to be sampled. Each position has one row of logits."""

    # [rows] The slot of each row's request in the worker's `PersistentBatch`.
    slots: Array
    # [rows] The position of the token to sample.
    positions: Array
    # Given a row, this returns the draft tokens that lie between the request's own tokens and the row's position.
    drafted: Callable[[int], list[int]]
    # Whether a row may be left without a token because its grammar's masks are slow.
    may_defer: bool


@dataclass(slots=True)
class RankPass:
    """What rank 0 of the target tells the other ranks, so that all of them run the same pass and the same sampling."""

    inputs: ForwardBatch  # The inputs of the pass.
    logit_rows: Array  # The rows of the pass that need logits. The rows to sample from come first.
    sampling_metadata: (
        Array  # [rows to sample from, 5] The settings and the noise of each row. See `sampling_metadata_at`.
    )
    sampling_mode: int  # How the ranks turn hidden states into tokens. It is a `SamplingMode`.


def _index_if_present(array: Array | None, index: Array | slice) -> Array | None:
    if array is None:
        return None
    return array[index]
