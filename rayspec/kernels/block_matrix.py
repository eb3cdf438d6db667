"""Matrices of the block types, which are those of GGUF files and those that multiply int8 activations."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.weight_types import GROUP_SIZE, WeightType

# These fields of a `BlockMatrix` have one row for each output.
_ROW_FIELDS = ("codes", "scales", "offsets", "group_scales", "group_minimums")


@dataclass(slots=True, frozen=True, kw_only=True)
class BlockMatrix:
    """A matrix [outputs, inputs] whose columns are in equal blocks, each of one or more groups of 32.

    A weight is `unpack(code) * scale + offset`, where the weight type gives the unpacker. The scale is the block's,
    times the group's if the type has group scales. The offset is the block's minimum, times the group's if there is
    one. A block with a zero point has the offset `-zero point * scale`.
    """

    weight_type: WeightType
    inputs: int
    dtype: torch.dtype  # This is the model's dtype.
    codes: Tensor  # uint8 [outputs, columns], with one code in each element.
    scales: Tensor  # [outputs, blocks], in a floating-point type or, for MXFP4, as uint8 exponents.
    offsets: Tensor | None = None  # [outputs, blocks]: float16 minimums, or uint8 zero points.
    group_scales: Tensor | None = None  # int8 [outputs, groups * the type's scales_per_group]
    group_minimums: Tensor | None = None  # int8 [outputs, groups]
    # This has the input that each column multiplies, or -1 for none. It is None if the columns are the inputs.
    order: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), self.inputs))

    @property
    def block_size(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    @property
    def span_size(self) -> int:
        """The number of neighbouring columns that are sure to have one scale: a group, or half of one."""
        return GROUP_SIZE // max(1, self.weight_type.scales_per_group)

    @classmethod
    def stacked(cls, parts: Sequence["BlockMatrix"]) -> "BlockMatrix":
        """Stack matrices of one format along their outputs."""
        first = parts[0]
        names = [name for name in _ROW_FIELDS if getattr(first, name) is not None]
        tensors = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return first._with(tensors)

    def __getitem__(self, rows: Tensor | slice) -> "BlockMatrix":
        return self.map(lambda tensor: tensor[rows])

    def map(self, function: Callable[[Tensor], Tensor]) -> "BlockMatrix":
        """Apply a function to each tensor that has a row for each output."""
        names = [name for name in _ROW_FIELDS if getattr(self, name) is not None]
        return self._with({name: function(getattr(self, name)) for name in names})

    def has_format_of(self, other: "BlockMatrix") -> bool:
        if self.weight_type is not other.weight_type or self.block_size != other.block_size:
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)

    def span_scales(self) -> Tensor:
        """Return the scale of each span of columns, as float32 [outputs, spans]."""
        scales = self._for_each_span(self.weight_type.unpack_scales(self.scales))
        if self.group_scales is None:
            return scales
        return scales * self.group_scales

    def span_offsets(self) -> Tensor | None:
        """Return the offset of each span of columns, as float32 [outputs, spans], if the type has offsets."""
        if self.offsets is None:
            return None
        offsets = self._for_each_span(self.offsets)
        if self.weight_type.has_zero_points:
            return -offsets * self.span_scales()
        if self.group_minimums is None:
            return offsets
        return offsets * self.group_minimums

    def dequantised_columns(self) -> Tensor:
        """Return the weights of the stored columns, as float32 [outputs, columns]."""
        numbers = self.weight_type.unpack(self.codes).unflatten(1, (-1, self.span_size))
        weights = numbers * self.span_scales()[..., None]
        offsets = self.span_offsets()
        if offsets is not None:
            weights += offsets[..., None]
        return weights.flatten(1)

    def dequantised(self) -> Tensor:
        """Return the weights as float32 [outputs, inputs]."""
        weights = self.dequantised_columns()
        if self.order is None:
            return weights
        return weights[:, self.column_of_each_input()]

    def column_of_each_input(self) -> Tensor:
        """Return the inverse of `order`, as int64 [inputs] on the CPU."""
        if self.order is None:
            return torch.arange(self.inputs)
        # The columns without an input sort first.
        return self.order.cpu().argsort()[-self.inputs :]

    def _for_each_span(self, by_block: Tensor) -> Tensor:
        return by_block.float().repeat_interleave(self.block_size // self.span_size, dim=1)

    def _with(self, tensors: dict[str, Tensor]) -> "BlockMatrix":
        return dataclasses.replace(self, **tensors)  # type: ignore[arg-type]
