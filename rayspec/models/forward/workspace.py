"""A pass's inputs and activations, at fixed addresses so that the pass can be recorded and replayed."""

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import AttentionMetadata, Kernels
from rayspec.protocol import Array, ForwardBatch, flat_index

_FIELDS = (
    7  # for each row: its token, four of the `AttentionMetadata`, where its table of pages starts, and its adapter
)
_TABLE_ENTRIES = 1 << 22  # on a GPU: 512 sequences of 128k tokens


class Workspace:
    def __init__(self, kernels: Kernels, recurrent: bool = False) -> None:
        """Allocate the buffers: with graphs at their full size, since growing would discard the graphs."""
        self._device, self._stream, self._recurrent = kernels.device, kernels.stream, recurrent
        self._allocate(*((kernels.graph_rows[-1], _TABLE_ENTRIES) if kernels.graph_rows else (64, 1024)))

    def grow(self, rows: int, table_entries: int) -> bool:
        """Make room for a pass. True if that moved the buffers."""
        if rows <= self._rows and table_entries <= self.table_entries:
            return False
        self._allocate(
            *(2 * n if n > held else held for n, held in ((rows, self._rows), (table_entries, self.table_entries)))
        )
        return True

    def entries_for(self, inputs: ForwardBatch) -> int:
        """The table entries that each of these sequences takes."""
        hybrid_blocks = 0 if inputs.hybrid_tables is None else inputs.hybrid_tables.shape[1]
        return inputs.block_tables.shape[1] + (3 if self._recurrent else hybrid_blocks)

    def inputs(self, rows: int) -> tuple[Tensor, AttentionMetadata, AttentionMetadata, Tensor]:
        """The tokens, the layouts over blocks and over pages, and the adapters."""
        fields, tables = self._inputs[: _FIELDS * self._rows].view(_FIELDS, -1), self._inputs[_FIELDS * self._rows :]
        tokens, positions, tree_masks, starts, offsets, page_starts, adapters = fields[:, :rows]
        return (
            tokens,
            AttentionMetadata(positions, tree_masks, starts, offsets, tables),
            AttentionMetadata(positions, tree_masks, page_starts, offsets, tables),
            adapters,
        )

    def buffer(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if (name, width, dtype) not in self._buffers:
            self._buffers[name, width, dtype] = torch.zeros(self._rows, width, dtype=dtype, device=self._device)
        return self._buffers[name, width, dtype][:rows]

    def fill(self, inputs: ForwardBatch, rows: int) -> None:
        """Write the tokens and the fields of the `AttentionMetadata`, padded to `rows`."""
        staged, tables, (sequences, offsets) = self._staging.numpy(), inputs.block_tables, flat_index(inputs.counts)
        hybrid_blocks, shift = self._page_tables(inputs), 0
        if hybrid_blocks is not None:
            tables, shift = np.concatenate([tables, hybrid_blocks], axis=1), tables.shape[1]
        tree_masks = np.zeros_like(offsets) if inputs.tree_masks is None else inputs.tree_masks
        fields, end = staged[: _FIELDS * self._rows].reshape(_FIELDS, -1), _FIELDS * self._rows + tables.size
        fields[:, : len(offsets)] = (
            inputs.token_ids,
            inputs.starts[sequences] + offsets - np.bitwise_count(tree_masks),
            tree_masks,
            (starts := sequences * tables.shape[1]),
            offsets,
            starts + shift,
            0 * offsets if inputs.adapters is None else inputs.adapters[sequences],
        )
        if rows > len(offsets):
            fields[:, len(offsets) : rows] = [[0], [-1], [0], [0], [0], [0], [0]]
        staged[_FIELDS * self._rows : end] = tables.ravel()
        if self._inputs is not self._staging:
            self._inputs[:end] = self._stream.upload(self._staging[:end])

    def _page_tables(self, inputs: ForwardBatch) -> Array | None:
        """Each sequence's table of pages, or for a recurrent model, the table that `Kernels.delta_rule` takes."""
        if not self._recurrent:
            return inputs.hybrid_tables
        hybrid_blocks = inputs.block_tables if inputs.hybrid_tables is None else inputs.hybrid_tables
        ends = inputs.starts + inputs.counts
        return np.stack(
            [hybrid_blocks[:, 0], ends if inputs.settled is None else np.minimum(inputs.settled, ends), ends], axis=1
        )

    def _allocate(self, rows: int, table_entries: int) -> None:
        self._rows = rows + -rows % 4  # Triton compiles anew for an unaligned tensor
        self.table_entries = table_entries
        self._staging = torch.zeros(_FIELDS * self._rows + table_entries, dtype=torch.int32)
        self._inputs = self._staging.to(self._device)
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}
