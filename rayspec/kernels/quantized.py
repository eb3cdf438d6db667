"""Quantised matrices as checkpoints give them, and the regrouping that gives every back end whole, equal groups."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.weight_types import FP4, QUANT_TYPES, WeightType

BITS = {name: weight_type.bits for name, weight_type in QUANT_TYPES.items()}
(FP4_GROUP,) = FP4.group_sizes

# A group's scale and zero point cost about as much as this many 4-bit weights.
_GROUP_OVERHEAD = 12


@dataclass(slots=True, frozen=True)
class Quantized:
    """A matrix [outputs, inputs] whose inputs are in groups, each with a scale for every output.

    With g = groups[i], element [o, i] is (unpack(values[o, i]) - zeros[o, g]) * scales[o, g]. The row of
    `weight_types.QUANT_TYPES` that `quant_type` names gives the unpacker, and says whether there are zero points.
    """

    values: Tensor  # uint8 [outputs, inputs], with one code in each element.
    scales: Tensor  # [outputs, groups]. They are in the model's dtype for int4, uint8 for fp4, and otherwise float32.
    zeros: Tensor | None  # uint8 [outputs, groups]
    groups: Tensor  # int64 [inputs], on the CPU.
    quant_type: str = "int4"
    dtype: torch.dtype | None = None  # This is the model's dtype, if the scales have another.

    @property
    def weight_type(self) -> WeightType:
        return QUANT_TYPES[self.quant_type]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @classmethod
    def stacked(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """Stack matrices of one format along their outputs."""
        values = torch.cat([part.values for part in parts])
        scales = torch.cat([part.scales for part in parts])
        zeros = None
        if parts[0].zeros is not None:
            zeros = torch.cat([part.zeros for part in parts if part.zeros is not None])
        return dataclasses.replace(parts[0], values=values, scales=scales, zeros=zeros)

    def has_format_of(self, other: "Quantized") -> bool:
        return self.quant_type == other.quant_type and torch.equal(self.groups, other.groups)

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        zeros = None
        if self.zeros is not None:
            zeros = self.zeros[rows]
        return dataclasses.replace(self, values=self.values[rows], scales=self.scales[rows], zeros=zeros)

    def regrouped(self, smallest_group: int = 1) -> "Regrouped":
        """Reorder the inputs into groups of one size, which is at least `smallest_group`.

        Activation order scatters a group's inputs, and a rank's slice can cut through a group. So the inputs are sorted
        by group, each group is cut into pieces of one size, and its last piece is padded. With a size of 2, the groups
        [1, 0, 1, 1] give the order [1, -1, 0, 2, 3, -1]. Each piece becomes a group, with its old group's scale.
        """
        inputs_per_group = torch.bincount(self.groups)
        sizes = [size for size in self.weight_type.group_sizes if size >= smallest_group]
        group_size = _cheapest_group_size(inputs_per_group, sizes)
        pieces_per_group = _count_pieces(inputs_per_group, group_size)
        order = _input_order(self.groups, inputs_per_group, pieces_per_group * group_size)
        is_reordered = not torch.equal(order, torch.arange(len(self.groups)))

        device = self.values.device
        values = self.values
        if is_reordered:
            values = values[:, order.clamp_min(0).to(device)]

        old_groups = torch.repeat_interleave(pieces_per_group).to(device)
        zeros = None
        if self.zeros is not None:
            zeros = self.zeros[:, old_groups]

        new_groups = torch.arange(len(order)) // group_size
        scales = self.scales[:, old_groups]
        matrix = dataclasses.replace(self, values=values, scales=scales, zeros=zeros, groups=new_groups)
        if is_reordered:
            return Regrouped(matrix, group_size, order.int())
        return Regrouped(matrix, group_size, order=None)


@dataclass(slots=True, frozen=True)
class Regrouped:
    """A quantised matrix whose groups are adjacent and of one size."""

    matrix: Quantized
    group_size: int
    # This has the original input of each column, or -1 for padding. It is None if the columns have not changed.
    order: Tensor | None


def _count_pieces(inputs_per_group: Tensor, piece_size: int) -> Tensor:
    return (inputs_per_group + piece_size - 1) // piece_size


def _cheapest_group_size(inputs_per_group: Tensor, sizes: list[int]) -> int:
    """Choose the size that takes the least memory. Large groups need more padding, and small ones more scales."""

    def cost(size: int) -> int:
        num_pieces = int(_count_pieces(inputs_per_group, size).sum())
        return num_pieces * (size + _GROUP_OVERHEAD)

    return min(sizes, key=cost)


def _input_order(groups: Tensor, inputs_per_group: Tensor, columns_per_group: Tensor) -> Tensor:
    """Sort the inputs by group, and pad each group with -1 to its number of columns."""
    sorted_inputs = groups.argsort(stable=True)
    starts_without_padding = inputs_per_group.cumsum(0) - inputs_per_group
    starts_with_padding = columns_per_group.cumsum(0) - columns_per_group
    padding_before_group = starts_with_padding - starts_without_padding
    columns = torch.arange(len(groups)) + padding_before_group[groups[sorted_inputs]]

    order = torch.full((int(columns_per_group.sum()),), -1)
    order[columns] = sorted_inputs
    return order


def nibbles(words: Tensor) -> Tensor:
    """Unpack each integer of the last dimension into its 4-bit values, lowest first."""
    pairs = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def words_of(values: Tensor) -> Tensor:
    """Pack the 4-bit values of the last dimension into int32 words. This is the inverse of `nibbles`."""
    pairs = values[..., 0::2] | values[..., 1::2] << 4
    return pairs.flatten().view(torch.int32).view(*values.shape[:-1], -1)
