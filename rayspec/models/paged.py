"""What every model shares: a ragged batch in, hidden states out, over a paged KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Layout
from rayspec.models.collectives import Ranks
from rayspec.models.spec import ModelSpec
from rayspec.models.workspace import Workspace
from rayspec.protocol import Array, ForwardBatch

_MOST_ROWS = 512  # in a pass of `states_at`, if the back end has no limit of its own


@dataclass(slots=True)
class Pass:
    """The fixed tensors of all passes with one number of rows."""

    tokens: Tensor
    layout: Layout
    hidden: Tensor  # the result, valid until the next pass
    replay: Callable[[], None] | None = None


class PagedModel(ABC):
    recordable = True
    ranks = Ranks()

    def __init__(self, spec: ModelSpec, kernels: Kernels, kv_heads: int, blocks: int, max_positions: int) -> None:
        self.spec = spec
        self.kernels = kernels
        self.workspace = Workspace(kernels)
        self.max_positions = max_positions
        self._kv_heads = kv_heads
        self._rotations = rotations(spec, max_positions).to(kernels.device)
        self.resize(blocks)

    def resize(self, blocks: int) -> None:
        """Replace the KV cache with an empty one of this size. That discards the recorded passes."""
        spec = self.spec
        self._passes: dict[int, Pass] = {}
        self.cache = self.kernels.kv_cache(
            spec.layers, blocks, self._kv_heads, spec.head_size, getattr(torch, spec.kv_dtype)
        )
        self._caches = [self.cache.layer(index) for index in range(spec.layers)]

    def forward(self, inputs: ForwardBatch) -> Tensor:
        """Write the inputs' KV and return their final hidden states [rows, hidden], valid until the next call."""
        return self.join(inputs, lambda prepared, _: [self.run(prepared)])[0]

    def passes(self, inputs: ForwardBatch, most_rows: int = 1 << 30) -> Iterator[tuple[Pass, slice]]:
        """Prepare the inputs in parts that fit the graphs, if there are any. Yields each part's pass and rows."""
        count, kernels, entries = len(inputs.token_ids), self.kernels, self.workspace.table_entries
        crowded = bool(kernels.graph_rows) and inputs.block_tables.size > entries
        if kernels.graph_rows:
            most_rows = min(kernels.graph_rows[-1], count if inputs.skips is None else kernels.max_tree_rows)
        if crowded:  # a part has no more block tables than rows
            most_rows = min(most_rows, max(1, entries // inputs.block_tables.shape[1]))
        for first in range(0, count, most_rows):
            part = inputs.part(first, first + most_rows) if count > most_rows or crowded else inputs
            yield self.prepare(part), slice(first, min(count, first + most_rows))

    def join(self, inputs: ForwardBatch, run: Callable[[Pass, slice], list[Tensor]]) -> list[Tensor]:
        """Call `run` on each of the inputs' `passes`, and join the tensors that it returns, without their padding."""
        results = []
        for prepared, rows in self.passes(inputs):
            tensors = [each[: rows.stop - rows.start] for each in run(prepared, rows)]
            if rows == slice(0, len(inputs.token_ids)):
                return tensors
            results.append([each.clone() for each in tensors])
        return [torch.cat(each) for each in zip(*results, strict=True)]

    def states_at(self, inputs: ForwardBatch, rows: Array) -> Tensor:
        """Run the inputs in passes of bounded size, and return the hidden states of these rows, which must ascend."""
        upload = self.kernels.stream.upload
        states = [
            self.run(prepared)[upload(rows[(part.start <= rows) & (rows < part.stop)] - part.start)]
            for prepared, part in self.passes(inputs, _MOST_ROWS)
        ]
        return torch.cat(states) if len(states) > 1 else states[0]

    def prepare(self, inputs: ForwardBatch) -> Pass:
        rows = self.kernels.padded(len(inputs.token_ids))
        if self.workspace.grow(rows, inputs.block_tables.size):
            self._passes.clear()
        if rows not in self._passes:
            hidden = self.workspace.buffer("hidden", rows, self.spec.hidden_size)
            self._passes[rows] = Pass(*self.workspace.inputs(rows), hidden)
        self.workspace.fill(inputs, rows)
        return self._passes[rows]

    def run(self, prepared: Pass) -> Tensor:
        if not self.recordable:
            self._compute(prepared)
            return prepared.hidden
        if prepared.replay is None:
            prepared.replay = self.kernels.record(lambda: self._compute(prepared), len(prepared.tokens))
        prepared.replay()
        self.ranks.check()
        return prepared.hidden

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, destination in copies:
            for tensor in self.cache.keys, self.cache.values:
                tensor[:, destination] = tensor[:, source]

    def move_slots(self, sources: Array, destinations: Array) -> None:
        if len(sources):
            self.kernels.move_slots(self.cache, *map(self.kernels.stream.upload, (sources, destinations)))

    def sample_shards(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        """Sample on every rank without gathering the logits. Only a model with several ranks is asked to."""
        raise NotImplementedError

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor | None:
        """Compute logits [rows, vocabulary] on rank 0, and return None on the others. Every rank must call it."""

    @abstractmethod
    def _compute(self, prepared: Pass) -> None:
        """Fill in `prepared.hidden`. Running it twice must do no harm."""


def rotations(spec: ModelSpec, positions: int) -> Tensor:
    """Build the RoPE table [positions, head_size]: cosines, then sines. With no frequencies, nothing rotates."""
    frequencies = torch.tensor(spec.rope_frequencies or [0.0] * (spec.head_size // 2))
    # Angles are rounded to float32 as in training. Their sines are taken in float64, where the last
    # bits, which vary with the maths library, do not survive the final rounding.
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * spec.rope_scale).float()
