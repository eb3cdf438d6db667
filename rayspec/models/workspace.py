"""A pass's inputs and activations, at fixed addresses so that the pass can be recorded and replayed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Layout
from rayspec.models.sharding import Shard
from rayspec.models.spec import ModelSpec
from rayspec.protocol import Segment


@dataclass(slots=True, frozen=True)
class Buffers:
    tokens: Tensor  # [rows]
    layout: Layout
    residual: Tensor  # this and the rest are [rows, width]
    update: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    activated: Tensor


class Workspace:
    def __init__(self, spec: ModelSpec, shard: Shard, device: torch.device) -> None:
        queries, keys = len(shard.heads) * spec.head_size, len(shard.kv_heads) * spec.head_size
        inner = len(shard.intermediate)
        self._widths = (*[spec.hidden_size] * 3, queries + 2 * keys, queries, 2 * inner, inner)
        self._device = device
        self._allocate(rows=64, table_entries=1024)

    def grow(self, rows: int, table_entries: int) -> bool:
        """Make room for a pass. True if that moved the buffers."""
        if rows <= self._rows and table_entries <= self._table_entries:
            return False
        self._allocate(max(2 * rows, self._rows), max(2 * table_entries, self._table_entries))
        return True

    def buffers(self, rows: int) -> Buffers:
        tokens, positions, table_starts = self._inputs[: 3 * self._rows].view(3, -1)[:, :rows]
        layout = Layout(positions, table_starts, self._inputs[3 * self._rows :])
        return Buffers(tokens, layout, *(activation[:rows] for activation in self._activations))

    def fill(self, segments: Sequence[Segment]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        tables: list[int] = []
        for segment in segments:
            tokens += segment.tokens
            positions += range(segment.start, segment.start + len(segment.tokens))
            table_starts += [len(tables)] * len(segment.tokens)
            tables += segment.block_table
        staged = self._staging.numpy()
        for index, values in enumerate((tokens, positions, table_starts, tables)):
            staged[index * self._rows : index * self._rows + len(values)] = values
        if self._inputs is not self._staging:
            self._inputs.copy_(self._staging)

    def _allocate(self, rows: int, table_entries: int) -> None:
        self._rows, self._table_entries = rows, table_entries
        self._staging = torch.zeros(3 * rows + table_entries, dtype=torch.int32)
        self._inputs = self._staging.to(self._device)
        self._activations = [torch.empty(rows, width, device=self._device) for width in self._widths]
