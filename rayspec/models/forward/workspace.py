"""A pass's inputs and activations, at fixed addresses so that the pass can be recorded and replayed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import AttentionMetadata, Kernels
from rayspec.protocol import Array, ForwardBatch, flat_index

PADDING_POSITION = -1  # The kernels skip a row that has this position.

# The inputs of a pass are one int32 buffer, so that a GPU gets them in one copy. The buffer begins with
# [_NUM_FIELDS, max rows], in which these are the indices of the fields. The block tables follow, end to end.
_TOKEN_IDS = 0
_POSITIONS = 1
_TREE_MASKS = 2
_TABLE_STARTS = 3
_OFFSETS = 4
_HYBRID_TABLE_STARTS = 5
_ADAPTER_IDS = 6
_NUM_FIELDS = 7

_STATE_TABLE_ENTRIES = 3  # A recurrent sequence's table has its state slot, its settled position and its end.
_TABLE_ENTRIES = 1 << 22  # A GPU's buffer has this many table entries, enough for 512 sequences of 128k tokens.
_INITIAL_ROWS = 64
_INITIAL_TABLE_ENTRIES = 1024
_ROW_ALIGNMENT = 4  # Triton compiles a kernel anew for a tensor that is not aligned to 16 bytes.


@dataclass(slots=True, frozen=True)
class InputTensors:
    """The views of the input buffer that a pass of a certain number of rows reads."""

    token_ids: Tensor
    attn_metadata: AttentionMetadata  # This has the tables of full-attention blocks.
    hybrid_attn_metadata: AttentionMetadata  # This has the tables of window blocks or of state slots.
    adapter_ids: Tensor


class Workspace:
    """The buffers of one model. Passes of every size use the first rows of the same buffers."""

    def __init__(self, kernels: Kernels, recurrent: bool = False) -> None:
        self._device = kernels.device
        self._stream = kernels.stream
        self._is_recurrent = recurrent

        # With CUDA graphs the buffers start at their full size, since growing would discard the graphs.
        if kernels.graph_rows:
            self._allocate(kernels.graph_rows[-1], _TABLE_ENTRIES)
        else:
            self._allocate(_INITIAL_ROWS, _INITIAL_TABLE_ENTRIES)

    def grow(self, rows: int, table_entries: int) -> bool:
        """Make room for a pass. Returns True if that moved the buffers, which makes recorded passes invalid."""
        if rows <= self._max_rows and table_entries <= self.table_entries:
            return False
        self._allocate(_grown(self._max_rows, rows), _grown(self.table_entries, table_entries))
        return True

    def table_entries_per_sequence(self, inputs: ForwardBatch) -> int:
        num_entries = inputs.block_tables.shape[1]
        if self._is_recurrent:
            return num_entries + _STATE_TABLE_ENTRIES
        if inputs.hybrid_tables is not None:
            return num_entries + inputs.hybrid_tables.shape[1]
        return num_entries

    def input_tensors(self, num_rows: int) -> InputTensors:
        tables_start = _NUM_FIELDS * self._max_rows
        fields = self._inputs[:tables_start].view(_NUM_FIELDS, -1)[:, :num_rows]
        tables = self._inputs[tables_start:]

        positions = fields[_POSITIONS]
        tree_masks = fields[_TREE_MASKS]
        offsets = fields[_OFFSETS]
        return InputTensors(
            token_ids=fields[_TOKEN_IDS],
            attn_metadata=AttentionMetadata(positions, tree_masks, fields[_TABLE_STARTS], offsets, tables),
            hybrid_attn_metadata=AttentionMetadata(
                positions, tree_masks, fields[_HYBRID_TABLE_STARTS], offsets, tables
            ),
            adapter_ids=fields[_ADAPTER_IDS],
        )

    def buffer(self, name: str, num_rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a buffer [num_rows, width]. Calls with the same name, width and dtype get the same memory."""
        key = (name, width, dtype)
        if key not in self._buffers:
            self._buffers[key] = torch.zeros(self._max_rows, width, dtype=dtype, device=self._device)
        return self._buffers[key][:num_rows]

    def fill(self, inputs: ForwardBatch, rows: int) -> None:
        """Write a batch into the input buffer, padded to so many rows."""
        # Each sequence's hybrid table, if it has one, follows its block table.
        tables = inputs.block_tables
        hybrid_table_offset = 0
        hybrid_tables = self._hybrid_tables(inputs)
        if hybrid_tables is not None:
            hybrid_table_offset = tables.shape[1]
            tables = np.concatenate([tables, hybrid_tables], axis=1)

        sequence_of_row, offsets = flat_index(inputs.counts)
        num_tokens = len(offsets)
        table_starts = sequence_of_row * tables.shape[1]
        positions = inputs.starts[sequence_of_row] + offsets

        fields = self._staged_fields
        fields[:, :rows] = 0
        if inputs.tree_masks is not None:
            # A tree node's position is its slot, less the slots of other branches that lie before the node.
            positions -= np.bitwise_count(inputs.tree_masks)
            fields[_TREE_MASKS, :num_tokens] = inputs.tree_masks
        if inputs.adapters is not None:
            fields[_ADAPTER_IDS, :num_tokens] = inputs.adapters[sequence_of_row]

        fields[_TOKEN_IDS, :num_tokens] = inputs.token_ids
        fields[_POSITIONS, :num_tokens] = positions
        fields[_POSITIONS, num_tokens:rows] = PADDING_POSITION
        fields[_TABLE_STARTS, :num_tokens] = table_starts
        fields[_OFFSETS, :num_tokens] = offsets
        fields[_HYBRID_TABLE_STARTS, :num_tokens] = table_starts + hybrid_table_offset
        self._staged_tables[: tables.size] = tables.ravel()

        # On the CPU, the staging buffer is the input buffer itself.
        if self._inputs is not self._staging:
            end = fields.size + tables.size
            self._inputs[:end] = self._stream.upload(self._staging[:end])

    def _hybrid_tables(self, inputs: ForwardBatch) -> Array | None:
        """Return each sequence's table of window blocks or, in a recurrent model, its table for the delta rule."""
        if not self._is_recurrent:
            return inputs.hybrid_tables

        # Without tables of state slots, a sequence's slot has the id of its first full-attention block.
        state_slots = inputs.block_tables[:, 0]
        if inputs.hybrid_tables is not None:
            state_slots = inputs.hybrid_tables[:, 0]

        ends = inputs.starts + inputs.counts
        settled = ends
        if inputs.settled is not None:
            settled = np.minimum(inputs.settled, ends)
        return np.stack([state_slots, settled, ends], axis=1)

    def _allocate(self, max_rows: int, table_entries: int) -> None:
        self._max_rows = max_rows + -max_rows % _ROW_ALIGNMENT
        self.table_entries = table_entries

        tables_start = _NUM_FIELDS * self._max_rows
        self._staging = torch.zeros(tables_start + table_entries, dtype=torch.int32)
        staged = self._staging.numpy()
        self._staged_fields = staged[:tables_start].reshape(_NUM_FIELDS, -1)
        self._staged_tables = staged[tables_start:]

        self._inputs = self._staging.to(self._device)
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}


def _grown(capacity: int, needed: int) -> int:
    """Return a capacity that is enough. A buffer that grows gets twice what it needs, so that it seldom grows."""
    if needed > capacity:
        return 2 * needed
    return capacity
