"""A pass's inputs and activations, at fixed addresses so that the pass can be recorded and replayed."""

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import Layout
from rayspec.protocol import ForwardBatch, flat_index

_FIELDS = 5  # for each row: its token, and four of the `Layout`


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self._allocate(*((2560, 1 << 14) if self._copied else (64, 1024)))  # growing discards all CUDA graphs

    def grow(self, rows: int, table_entries: int) -> bool:
        """Make room for a pass. True if that moved the buffers."""
        if rows <= self._rows and table_entries <= self._table_entries:
            return False
        self._allocate(
            *(2 * n if n > held else held for n, held in ((rows, self._rows), (table_entries, self._table_entries)))
        )
        return True

    def inputs(self, rows: int) -> tuple[Tensor, Layout]:
        tokens, *fields = self._inputs[: _FIELDS * self._rows].view(_FIELDS, -1)[:, :rows]
        return tokens, Layout(fields[0], fields[1], fields[2], fields[3], self._inputs[_FIELDS * self._rows :])

    def buffer(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = torch.zeros(self._rows, width, dtype=dtype, device=self._device)
        return self._buffers[name, width][:rows]

    def fill(self, inputs: ForwardBatch, rows: int) -> None:
        """Write the tokens and the fields of the `Layout`, padded to `rows`."""
        if self._copied:
            self._copied.synchronize()  # the last copy may still be reading the staging buffer
        staged, tables, (sequences, offsets) = self._staging.numpy(), inputs.block_tables, flat_index(inputs.counts)
        skips = np.zeros_like(offsets) if inputs.skips is None else inputs.skips
        fields, end = staged[: _FIELDS * self._rows].reshape(_FIELDS, -1), _FIELDS * self._rows + tables.size
        fields[:, : len(offsets)] = (
            inputs.token_ids,
            inputs.starts[sequences] + offsets - np.bitwise_count(skips),
            skips,
            sequences * tables.shape[1],
            offsets,
        )
        if rows > len(offsets):
            fields[:, len(offsets) : rows] = [[0], [-1], [0], [0], [0]]
        staged[_FIELDS * self._rows : end] = tables.ravel()
        if self._copied:
            self._inputs[:end].copy_(self._staging[:end], non_blocking=True)
            self._copied.record()

    def _allocate(self, rows: int, table_entries: int) -> None:
        self._rows = rows + -rows % 4  # Triton compiles anew for an unaligned tensor
        self._table_entries = table_entries
        self._staging = torch.zeros(
            _FIELDS * self._rows + table_entries, dtype=torch.int32, pin_memory=bool(self._copied)
        )
        self._inputs = self._staging.to(self._device)
        self._buffers: dict[tuple[str, int], Tensor] = {}
