"""What every model shares: a ragged batch in, hidden states out, over a paged KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import AttentionMetadata, Kernels
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.forward.caches import Caches
from rayspec.models.forward.workspace import Workspace
from rayspec.models.lora.adapters import Adapters
from rayspec.models.specs.model_spec import Attention, ModelSpec, Rope
from rayspec.models.specs.sharding import Shard
from rayspec.protocol import Array, ForwardBatch

_MOST_ROWS = 512  # in a pass of `states_at`, if the back end has no limit of its own


@dataclass(slots=True)
class Pass:
    """The fixed tensors of all passes with one number of rows."""

    tokens: Tensor
    layout: AttentionMetadata
    state_layout: AttentionMetadata  # the same, with the tables of pages
    adapters: Tensor | None  # each row's, if the pass applies them
    hidden: Tensor  # the result, valid until the next pass
    replay: Callable[[], None] | None = None


class PagedModel(ABC):
    recordable = True
    ranks = Ranks()
    adapters = Adapters()  # with no matrix to adapt

    def __init__(self, spec: ModelSpec, kernels: Kernels, shard: Shard, blocks: int, max_positions: int) -> None:
        self.spec = spec
        self.kernels = kernels
        self.shard = shard
        self.workspace = Workspace(kernels, spec.recurrent)
        self.max_positions = max_positions
        ropes = {each.mixer.rope for each in spec.stack if isinstance(each.mixer, Attention)}
        self.rotations = {rope: rotations(rope, max_positions).to(kernels.device) for rope in ropes}
        self.resize(blocks)

    def resize(self, blocks: int, hybrid_blocks: int = 0) -> None:
        """Replace the caches with empty ones of this size. That discards the recorded passes.

        Without `hybrid_blocks`, there is one for each block, and a batch needs no tables of them.
        """
        self._passes: dict[tuple[int, bool], Pass] = {}  # by their rows, and whether they apply adapters
        vars(self).pop("caches", None)  # the old and the new need not fit together
        self.caches = Caches(self.spec, self.kernels, self.shard, blocks, hybrid_blocks or blocks)

    def forward(self, inputs: ForwardBatch) -> Tensor:
        """Write the inputs' KV and return their final hidden states [rows, hidden], valid until the next call."""
        return self.join(inputs, lambda prepared, _: [self.run(prepared)])[0]

    def passes(self, inputs: ForwardBatch, most_rows: int = 1 << 30) -> Iterator[tuple[Pass, slice]]:
        """Prepare the inputs in parts that fit the graphs, if there are any. Yields each part's pass and rows."""
        count, kernels, entries = len(inputs.token_ids), self.kernels, self.workspace.table_entries
        width = self.workspace.entries_for(inputs)
        crowded = bool(kernels.graph_rows) and len(inputs.counts) * width > entries
        if kernels.graph_rows:
            most_rows = min(
                most_rows, kernels.graph_rows[-1], count if inputs.tree_masks is None else kernels.max_tree_rows
            )
        if crowded:  # a part has no more block tables than rows
            most_rows = min(most_rows, max(1, entries // width))
        if inputs.snapshots:
            _copy(self.caches.by_hybrid_block(), inputs.snapshots.restored)
        for first in range(0, count, most_rows):
            part = inputs.part(first, first + most_rows) if count > most_rows or crowded else inputs
            yield self.prepare(part), slice(first, min(count, first + most_rows))
        if inputs.snapshots:
            _copy(self.caches.by_hybrid_block(), inputs.snapshots.saved)

    def join(
        self, inputs: ForwardBatch, run: Callable[[Pass, slice], list[Tensor]], most_rows: int = 1 << 30
    ) -> list[Tensor]:
        """Call `run` on each of the inputs' `passes`, and join the tensors that it returns, without their padding."""
        results = []
        for prepared, rows in self.passes(inputs, most_rows):
            tensors = [each[: rows.stop - rows.start] for each in run(prepared, rows)]
            results.append(tensors if rows.stop == len(inputs.token_ids) else [each.clone() for each in tensors])
        return [torch.cat(each) for each in zip(*results, strict=True)] if len(results) > 1 else results[0]

    def states_at(self, inputs: ForwardBatch, rows: Array) -> Tensor:
        """Run the inputs in passes of bounded size, and return the hidden states of these rows, which must ascend."""
        upload = self.kernels.stream.upload
        states = [
            self.run(prepared)[upload(rows[(part.start <= rows) & (rows < part.stop)] - part.start)]
            for prepared, part in self.passes(inputs, max(self.kernels.graph_rows, default=_MOST_ROWS))
        ]
        return torch.cat(states) if len(states) > 1 else states[0]

    def prepare(self, inputs: ForwardBatch) -> Pass:
        rows, caches = self.kernels.padded(len(inputs.token_ids)), self.caches
        if (
            inputs.hybrid_tables is None
            and caches.hybrid_blocks < caches.blocks
            and inputs.block_tables.max() >= caches.hybrid_blocks
        ):
            raise ValueError("this cache has fewer pages than blocks, so a batch needs tables of them")
        if self.workspace.grow(rows, len(inputs.counts) * self.workspace.entries_for(inputs)):
            self._passes.clear()
        adapted = inputs.adapters is not None or self.adapters.in_every_pass
        if (rows, adapted) not in self._passes:
            tokens, layout, state_layout, adapters = self.workspace.inputs(rows)
            hidden = self.workspace.buffer("hidden", rows, self.spec.hidden_size)
            self._passes[rows, adapted] = Pass(tokens, layout, state_layout, adapters if adapted else None, hidden)
        self.workspace.fill(inputs, rows)
        return self._passes[rows, adapted]

    def run(self, prepared: Pass) -> Tensor:
        if not self.recordable:
            self._compute(prepared)
            return prepared.hidden
        if prepared.replay is None:
            positions = prepared.layout.positions.clone()
            prepared.layout.positions.fill_(-1)  # recording may run the pass, and a recurrent state must not advance
            prepared.replay = self.kernels.record(lambda: self._compute(prepared), len(prepared.tokens))
            prepared.layout.positions.copy_(positions)
        prepared.replay()
        self.ranks.check()
        return prepared.hidden

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each source block to its destination, with its page. The model must have a page for each block."""
        _copy(self.caches.by_block() + self.caches.by_hybrid_block(), copies)

    def move_slots(self, in_blocks: Array, in_hybrid_blocks: Array) -> None:
        """Copy keys and values from the slots in the first row of each argument to those in its second."""
        for caches, slots in (self.caches.full, in_blocks), (self.caches.windowed, in_hybrid_blocks):
            for cache in caches if slots.size else ():
                self.kernels.move_slots(cache, *map(self.kernels.stream.upload, slots))

    def sample_shards(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        """Sample on every rank without gathering the logits. Only a model with several ranks is asked to."""
        raise NotImplementedError

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor | None:
        """Compute logits [rows, vocabulary] on rank 0, and return None on the others. Every rank must call it."""

    @abstractmethod
    def _compute(self, prepared: Pass) -> None:
        """Fill in `prepared.hidden`."""


def _copy(tensors: list[Tensor], copies: Sequence[Sequence[int]]) -> None:
    for source, destination in copies:
        for tensor in tensors if source != destination else ():
            tensor[destination] = tensor[source]


def rotations(rope: Rope, positions: int) -> Tensor:
    """Build the RoPE table [positions, 2 * frequencies]: cosines, then sines."""
    frequencies = torch.tensor(rope.frequencies)
    # Angles are rounded to float32 as in training. Their sines are taken in float64, where the last
    # bits, which vary with the maths library, do not survive the final rounding.
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale).float()
