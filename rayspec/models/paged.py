"""What every model shares: ragged segments in, hidden states out, over a paged KV cache."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Layout
from rayspec.models.spec import ModelSpec
from rayspec.models.workspace import Workspace
from rayspec.protocol import Segment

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

    def __init__(self, spec: ModelSpec, kernels: Kernels, kv_heads: int, blocks: int, max_positions: int) -> None:
        self.spec = spec
        self.kernels = kernels
        self.cache = kernels.kv_cache(spec.layers, blocks, kv_heads, spec.head_size, getattr(torch, spec.kv_dtype))
        self.workspace = Workspace(kernels.device)
        self._caches = [self.cache.layer(index) for index in range(spec.layers)]
        self._rotations = rotations(spec, max_positions).to(kernels.device)
        self._passes: dict[int, Pass] = {}

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        """Write the segments' KV and return their final hidden states [rows, hidden], valid until the next call."""
        return self.run(self.prepare(segments))[: sum(len(segment.tokens) for segment in segments)]

    def last_states(self, segments: Sequence[Segment]) -> Tensor:
        """Each segment's last hidden state. However long they are, a pass has few rows."""
        states, waiting = [], list(segments)
        while waiting:
            rows = itertools.accumulate(len(each.tokens) for each in waiting)
            if ends := list(itertools.takewhile(lambda end: end <= _MOST_ROWS, rows)):
                states.append(self.forward(waiting[: len(ends)])[[end - 1 for end in ends]])
                del waiting[: len(ends)]
            else:
                long = waiting[0]
                self.forward([Segment(long.tokens[:_MOST_ROWS], long.start, long.block_table)])
                waiting[0] = Segment(long.tokens[_MOST_ROWS:], long.start + _MOST_ROWS, long.block_table)
        return torch.cat(states)

    def prepare(self, segments: Sequence[Segment]) -> Pass:
        rows = self.kernels.padded(sum(len(segment.tokens) for segment in segments))
        if self.workspace.grow(rows, sum(len(segment.block_table) for segment in segments)):
            self._passes.clear()
        if rows not in self._passes:
            hidden = self.workspace.buffer("hidden", rows, self.spec.hidden_size)
            self._passes[rows] = Pass(*self.workspace.inputs(rows), hidden)
        self.workspace.fill(segments, rows)
        return self._passes[rows]

    def run(self, prepared: Pass) -> Tensor:
        if not self.recordable:
            self._compute(prepared)
            return prepared.hidden
        if prepared.replay is None:
            prepared.replay = self.kernels.record(lambda: self._compute(prepared), len(prepared.tokens))
        prepared.replay()
        return prepared.hidden

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, destination in copies:
            for tensor in self.cache.keys, self.cache.values:
                tensor[:, destination] = tensor[:, source]

    def wait(self) -> None:
        """Until the device has done all that it was given."""
        if self.kernels.device.type == "cuda":
            torch.cuda.synchronize()

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor | None:
        """[rows, vocabulary] on rank 0. Every rank must call it."""

    @abstractmethod
    def _compute(self, prepared: Pass) -> None:
        """Fill in `prepared.hidden`. Running it twice must do no harm."""


def rotations(spec: ModelSpec, positions: int) -> Tensor:
    """[positions, head_size]: cosines, then sines. With no frequencies, nothing rotates."""
    frequencies = torch.tensor(spec.rope_frequencies or [0.0] * (spec.head_size // 2))
    # Angles are rounded to float32 as in training. Their sines are taken in float64, where the last
    # bits, which vary with the maths library, do not survive the final rounding.
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * spec.rope_scale).float()
