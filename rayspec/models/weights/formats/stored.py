"""What the readers of all quantised formats share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.quantized import nibbles
from rayspec.models.specs.model_spec import Quantization
from rayspec.models.weights.checkpoint import Tensors

INT4_PER_WORD = 8  # An int32 packs this many 4-bit values.


@dataclass(slots=True, frozen=True)
class StoredMatrix:
    """A quantised matrix in a checkpoint, and the rows and columns of it to read."""

    checkpoint: Tensors
    name: str
    quantization: Quantization
    output_size: int
    input_size: int
    rows: range
    columns: range
    dtype: torch.dtype  # This is the model's dtype.
    device: torch.device  # The matrix is unpacked on the device that will multiply it, which is faster.

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.checkpoint

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.checkpoint.shape(f"{self.name}.{suffix}")

    def read(self, suffix: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        return self.checkpoint.read(f"{self.name}.{suffix}", shape, *parts).to(self.device)

    def group_indices(self, group_size: int, index_suffix: str | None = None) -> Tensor:
        """Return each column's group, on the CPU. Groups are adjacent columns, unless a tensor such as g_idx exists."""
        if index_suffix is not None and self.has(index_suffix):
            return self.checkpoint.read(f"{self.name}.{index_suffix}", (self.input_size,), self.columns).long()
        return torch.arange(self.columns.start, self.columns.stop) // group_size


def packed_range(indices: range, pack_factor: int) -> range:
    """Return the words or blocks that hold these indices, where each holds `pack_factor` values."""
    return range(indices.start // pack_factor, math.ceil(indices.stop / pack_factor))


def trim_columns(unpacked: Tensor, columns: range, pack_factor: int) -> Tensor:
    """Keep these columns of a matrix that was unpacked from their `packed_range`, which can hold more."""
    start = columns.start % pack_factor
    return unpacked[:, start : start + len(columns)]


def unpack_int4(words: Tensor, columns: range) -> Tensor:
    """Unpack these columns from the int32 words of their `packed_range`."""
    return trim_columns(nibbles(words), columns, INT4_PER_WORD)
