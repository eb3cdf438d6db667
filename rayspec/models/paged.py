"""What every model shares: a ragged batch in, hidden states out, over a paged KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Layout
from rayspec.models.collectives import Ranks
from rayspec.models.spec import ModelSpec
from rayspec.models.workspace import Workspace
from rayspec.protocol import Array, ForwardBatch

_MOST_ROWS = 512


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
        self.cache = kernels.kv_cache(spec.layers, blocks, kv_heads, spec.head_size, getattr(torch, spec.kv_dtype))
        self.workspace = Workspace(kernels.device)
        self._caches = [self.cache.layer(index) for index in range(spec.layers)]
        self._rotations = rotations(spec, max_positions).to(kernels.device)
        self._passes: dict[int, Pass] = {}

    def forward(self, inputs: ForwardBatch) -> Tensor:
        """Write the inputs' KV and return their final hidden states [rows, hidden], valid until the next call."""
        return self.run(self.prepare(inputs))[: len(inputs.token_ids)]

    def states_at(self, inputs: ForwardBatch, rows: Array) -> Tensor:
        """Run the inputs in passes of bounded size, and return the hidden states of these rows, which must ascend."""
        if len(inputs.token_ids) <= _MOST_ROWS:
            return self.forward(inputs)[torch.from_numpy(rows)]
        states = []
        for first in range(0, len(inputs.token_ids), _MOST_ROWS):
            wanted = rows[(first <= rows) & (rows < first + _MOST_ROWS)] - first
            states.append(self.forward(inputs.part(first, first + _MOST_ROWS))[torch.from_numpy(wanted)])
        return torch.cat(states)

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
            slots = (torch.tensor(each, device=self.kernels.device) for each in (sources, destinations))
            self.kernels.move_slots(self.cache, *slots)

    def wait(self) -> None:
        """Wait until the device has finished all the work that it was given."""
        if self.kernels.device.type == "cuda":
            torch.cuda.synchronize()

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
