"""A matrix as a back end holds it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.weight_types import WeightType


class Packing(NamedTuple):
    """The further parts of a weight that is packed in 12 bits. See cpu/k_blocks.h."""

    headers: Tensor  # int32 [panels, 2]
    outliers: Tensor  # int32 [entries, 2]


@dataclass(slots=True, frozen=True, kw_only=True)
class ArrangedGroups:
    """The tensors of a quantised matrix, on the device and in a back end's layout."""

    data: Tensor
    scales: Tensor
    zeros: Tensor | None


@dataclass(slots=True, frozen=True, kw_only=True)
class Weight:
    """A matrix [outputs, inputs], in the layout of the back end that made it."""

    weight_type: WeightType
    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # [outputs]
    scales: Tensor | None = None  # The weight type says whether these are by output channel or by group.
    packing: Packing | None = None

    # Only a grouped type or a block type has the next fields. See `Quantized`, `Regrouped` and `BlockMatrix`.
    zeros: Tensor | None = None
    group_size: int = 0  # For a block type, this is the size of a block.
    order: Tensor | None = None  # This has the input that each stored column multiplies, or -1 for padding.
    dtype: torch.dtype | None = None  # This is the model's dtype.

    # Only a block type has the remaining fields.
    int8_activations: bool = False
    scale_dtype: torch.dtype | None = None
    blocks: BlockMatrix | None = None  # The reference kernels keep the matrix as it was given.

    @property
    def quant_type(self) -> str:
        """The name of a grouped weight's type, or the empty string for any other weight."""
        if self.weight_type.is_grouped:
            return self.weight_type.name
        return ""

    @property
    def width(self) -> int:
        """The number of stored columns, which includes a grouped weight's padding."""
        if self.order is None:
            return self.inputs
        return len(self.order)


# A fused matrix, such as qkv, is one weight if its projections have one format. Otherwise it has a weight for each run
# of projections that do, and its outputs are those of the weights in turn.
FusedWeight = tuple[Weight, ...]
