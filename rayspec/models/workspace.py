"""A pass's inputs and activations, at fixed addresses so that the pass can be recorded and replayed."""

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Layout
from rayspec.protocol import ForwardBatch, flat_index

_FIELDS = 5  # for each row: its token, and four of the `Layout`
_TABLE_ENTRIES = 1 << 22  # on a GPU: 512 sequences of 128k tokens


class Workspace:
    def __init__(self, kernels: Kernels) -> None:
        """With graphs it has its full size from the start, since growing would discard them."""
        self._device, self._stream = kernels.device, kernels.stream
        self._allocate(*((kernels.graph_rows[-1], _TABLE_ENTRIES) if kernels.graph_rows else (64, 1024)))

    def grow(self, rows: int, table_entries: int) -> bool:
        """Make room for a pass. True if that moved the buffers."""
        if rows <= self._rows and table_entries <= self.table_entries:
            return False
        self._allocate(
            *(2 * n if n > held else held for n, held in ((rows, self._rows), (table_entries, self.table_entries)))
        )
        return True

    def inputs(self, rows: int) -> tuple[Tensor, Layout]:
        tokens, *fields = self._inputs[: _FIELDS * self._rows].view(_FIELDS, -1)[:, :rows]
        return tokens, Layout(fields[0], fields[1], fields[2], fields[3], self._inputs[_FIELDS * self._rows :])

    def buffer(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if (name, width, dtype) not in self._buffers:
            self._buffers[name, width, dtype] = torch.zeros(self._rows, width, dtype=dtype, device=self._device)
        return self._buffers[name, width, dtype][:rows]

    def fill(self, inputs: ForwardBatch, rows: int) -> None:
        """Write the tokens and the fields of the `Layout`, padded to `rows`."""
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
        if self._inputs is not self._staging:
            self._inputs[:end] = self._stream.upload(self._staging[:end])

    def _allocate(self, rows: int, table_entries: int) -> None:
        self._rows = rows + -rows % 4  # Triton compiles anew for an unaligned tensor
        self.table_entries = table_entries
        self._staging = torch.zeros(_FIELDS * self._rows + table_entries, dtype=torch.int32)
        self._inputs = self._staging.to(self._device)
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}
