"""The table of weight types: the one definition of how each kind of weight is stored and multiplied.

Python reads the rows below. The C kernels read the same rows, from a header that `cpu/type_header.py` writes when they
are compiled. A type's id is its place in the table. The ids are never stored, so the order can change.

To add a type, add a row with its torch unpacker here, and a function `unpack_<name>` to `cpu/unpack.h`. A GPU also
needs a branch in `gpu/unpacking.py`, unless the weight is converted to a type that has one.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_ANY_GROUP_SIZE = (128, 64, 32, 16)
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class ActivationType(enum.IntEnum):
    """The type to which the CPU kernels round the activations that multiply a weight."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT16 = 2  # Each row of activations has one scale.


class ScaleType(enum.IntEnum):
    """What an unpacked code is multiplied by, to give the weight."""

    NONE = 0
    CHANNEL = 1  # Each output channel has one float32 scale.
    GROUP = 2  # Each output channel has a floating-point scale for each group of inputs.
    GROUP_E8M0 = 3  # Like GROUP, but a scale is a power of two, stored as the 8 exponent bits of a float32.


class CpuLayout(enum.IntEnum):
    """How the C kernels arrange a matrix in memory."""

    PANELS = 0  # See cpu/panels.h.
    K_BLOCKS = 1  # See cpu/k_blocks.h.


@dataclass(slots=True, frozen=True, kw_only=True)
class WeightType:
    """One row of the table. A weight's value is (unpack(code) - zero point) * scale."""

    name: str
    # A block is the fewest weights whose codes fill whole bytes. Scales and zero points are stored apart from it.
    block_size: int
    block_bytes: int
    # The unpacker turns a tensor with one code in each element into the float32 numbers that the codes stand for.
    unpack: Callable[[Tensor], Tensor]
    activation_type: ActivationType = ActivationType.FLOAT32
    scale_type: ScaleType = ScaleType.NONE
    # These are the numbers of inputs that may share a scale. Only a type with scales by group has any.
    group_sizes: tuple[int, ...] = ()
    has_zero_points: bool = False
    cpu_layout: CpuLayout = CpuLayout.PANELS

    @property
    def bits(self) -> int:
        """The bits of one weight's code."""
        return 8 * self.block_bytes // self.block_size

    @property
    def is_grouped(self) -> bool:
        """Whether each group of inputs has its own scale, as in a quantised checkpoint."""
        return bool(self.group_sizes)

    def unpack_scales(self, scales: Tensor) -> Tensor:
        """Return stored scales as floating-point numbers."""
        if self.scale_type is ScaleType.GROUP_E8M0:
            return (scales.int() << 23).view(torch.float32)
        return scales


def _unpack_number(codes: Tensor) -> Tensor:
    """Unpack codes whose own dtype gives their value."""
    return codes.float()


def _unpack_int8(codes: Tensor) -> Tensor:
    return codes.view(torch.int8).float()


def _unpack_fp4(codes: Tensor) -> Tensor:
    """Unpack E2M1 numbers. The highest of the four bits is the sign."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=codes.device)
    numbers = torch.cat([magnitudes, -magnitudes])
    return numbers[codes.long()]


def _unpack_fp8(codes: Tensor) -> Tensor:
    """Unpack E4M3 numbers."""
    return codes.view(torch.float8_e4m3fn).float()


FLOAT32 = WeightType(name="float32", block_size=1, block_bytes=4, unpack=_unpack_number)
BFLOAT16 = WeightType(name="bfloat16", block_size=1, block_bytes=2, unpack=_unpack_number)
FLOAT16 = WeightType(name="float16", block_size=1, block_bytes=2, unpack=_unpack_number)

# A drafter's weights can be rounded to this type as they load.
CHANNEL_INT8 = WeightType(
    name="channel_int8",
    block_size=1,
    block_bytes=1,
    unpack=_unpack_number,
    activation_type=ActivationType.INT16,
    scale_type=ScaleType.CHANNEL,
)

# Quantised checkpoints have the next four types.
INT4 = WeightType(
    name="int4",
    block_size=2,
    block_bytes=1,
    unpack=_unpack_number,
    scale_type=ScaleType.GROUP,
    group_sizes=_ANY_GROUP_SIZE,
    has_zero_points=True,
)
FP4 = WeightType(
    name="fp4",
    block_size=2,
    block_bytes=1,
    unpack=_unpack_fp4,
    scale_type=ScaleType.GROUP_E8M0,
    group_sizes=(32,),
)
INT8 = WeightType(
    name="int8",
    block_size=1,
    block_bytes=1,
    unpack=_unpack_int8,
    scale_type=ScaleType.GROUP,
    group_sizes=_ANY_GROUP_SIZE,
)
FP8 = WeightType(
    name="fp8",
    block_size=1,
    block_bytes=1,
    unpack=_unpack_fp8,
    scale_type=ScaleType.GROUP,
    group_sizes=_ANY_GROUP_SIZE,
)

# The last three types also hold bfloat16 weights. "A16" marks bfloat16 activations. "Packed" marks the C kernels'
# lossless packing in 12 bits.
BFLOAT16_A16 = WeightType(
    name="bfloat16_a16",
    block_size=1,
    block_bytes=2,
    unpack=_unpack_number,
    activation_type=ActivationType.BFLOAT16,
    cpu_layout=CpuLayout.K_BLOCKS,
)
PACKED_BFLOAT16 = WeightType(
    name="packed_bfloat16",
    block_size=2,
    block_bytes=3,
    unpack=_unpack_number,
    cpu_layout=CpuLayout.K_BLOCKS,
)
PACKED_BFLOAT16_A16 = WeightType(
    name="packed_bfloat16_a16",
    block_size=2,
    block_bytes=3,
    unpack=_unpack_number,
    activation_type=ActivationType.BFLOAT16,
    cpu_layout=CpuLayout.K_BLOCKS,
)

_TABLE = (
    FLOAT32,
    BFLOAT16,
    FLOAT16,
    CHANNEL_INT8,
    INT4,
    FP4,
    INT8,
    FP8,
    BFLOAT16_A16,
    PACKED_BFLOAT16,
    PACKED_BFLOAT16_A16,
)

# The first mapping has every row by its name, and the second has the rows that a `Quantized` matrix can name.
WEIGHT_TYPES = {row.name: row for row in _TABLE}
QUANT_TYPES = {row.name: row for row in _TABLE if row.is_grouped}

TYPE_IDS = {row.name: type_id for type_id, row in enumerate(_TABLE)}

# These types hold a tensor as it is. The C kernels also use their ids for the KV cache and for LoRA factors.
FLOAT_TYPES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
