"""A pass's inputs and activations, at fixed addresses so that the pass can be recorded and replayed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rayspec.kernels.interface import Layout
from rayspec.protocol import Segment


def pass_inputs(segments: Sequence[Segment], rows: int) -> tuple[list[int], ...]:
    """The tokens, and the fields of a `Layout`, padded to `rows`."""
    tokens, positions, table_starts, offsets, tables = ([] for _ in range(5))  # type: ignore[var-annotated]
    for segment in segments:
        tokens += segment.tokens
        positions += range(segment.start, segment.start + len(segment.tokens))
        table_starts += [len(tables)] * len(segment.tokens)
        offsets += range(len(segment.tokens))
        tables += segment.block_table
    blank = [0] * (rows - len(tokens))
    return tokens + blank, positions + [-1] * len(blank), table_starts + blank, offsets + blank, tables


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self._allocate(*((2560, 1 << 14) if self._copied else (64, 1024)))  # on a GPU, growing costs every graph

    def grow(self, rows: int, table_entries: int) -> bool:
        """Make room for a pass. True if that moved the buffers."""
        if rows <= self._rows and table_entries <= self._table_entries:
            return False
        self._allocate(
            *(2 * n if n > held else held for n, held in ((rows, self._rows), (table_entries, self._table_entries)))
        )
        return True

    def inputs(self, rows: int) -> tuple[Tensor, Layout]:
        tokens, *fields = self._inputs[: 4 * self._rows].view(4, -1)[:, :rows]
        return tokens, Layout(fields[0], fields[1], fields[2], self._inputs[4 * self._rows :])

    def buffer(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = torch.zeros(self._rows, width, dtype=dtype, device=self._device)
        return self._buffers[name, width][:rows]

    def fill(self, segments: Sequence[Segment], rows: int) -> None:
        if self._copied:
            self._copied.synchronize()  # the last copy may still be reading the staging buffer
        staged, end = self._staging.numpy(), 0
        for index, values in enumerate(pass_inputs(segments, rows)):
            staged[index * self._rows : (end := index * self._rows + len(values))] = values
        if self._copied:
            self._inputs[:end].copy_(self._staging[:end], non_blocking=True)
            self._copied.record()

    def _allocate(self, rows: int, table_entries: int) -> None:
        self._rows = rows + -rows % 4  # Triton compiles anew for an unaligned tensor
        self._table_entries = table_entries
        self._staging = torch.zeros(4 * self._rows + table_entries, dtype=torch.int32, pin_memory=bool(self._copied))
        self._inputs = self._staging.to(self._device)
        self._buffers: dict[tuple[str, int], Tensor] = {}
