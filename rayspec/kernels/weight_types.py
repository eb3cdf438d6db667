"""The table of weight types: the one definition of how each kind of weight is stored and multiplied.

Python reads the rows below. The C kernels read the same rows, from a header that `cpu/type_header.py` writes when they
are compiled. A type's id is its place in the table. The ids are never stored, so the order can change.

A block type needs only its row, since the C kernels unpack it by its traits. Any other type needs a row with its torch
unpacker here, and a function `unpack_<name>` in `cpu/unpack.h`. A GPU also needs a branch in `gpu/unpacking.py`, unless
the weight is converted to a type that has one.
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# A block type's columns are in groups of this size, and so are int8 activations.
GROUP_SIZE = 32

_SUPER_BLOCK_SIZE = 256
_ANY_GROUP_SIZE = (128, 64, 32, 16)
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4_LEVELS = tuple(int(2 * sign * magnitude) for sign in (1, -1) for magnitude in _FP4_MAGNITUDES)


class ActivationType(enum.IntEnum):
    """The type to which the CPU kernels round the activations that multiply a weight.

    A block type can also multiply int8 activations, which each `Weight` chooses for itself.
    """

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
    QUANT_BLOCKS = 2  # See cpu/quant_blocks.h.


@dataclass(slots=True, frozen=True, kw_only=True)
class WeightType:
    """One row of the table. A weight's value is (unpack(code) - zero point) * scale."""

    name: str
    bits: int  # One weight's code has this many bits. Scales and zero points come on top.
    # The unpacker turns a tensor with one code in each element into the float32 numbers that the codes stand for.
    unpack: Callable[[Tensor], Tensor]
    activation_type: ActivationType = ActivationType.FLOAT32
    scale_type: ScaleType = ScaleType.NONE
    # These are the numbers of inputs that may share a scale. Only a type with scales by group has any.
    group_sizes: tuple[int, ...] = ()
    has_zero_points: bool = False
    cpu_layout: CpuLayout = CpuLayout.PANELS

    # Only a block type has the remaining columns. See `BlockMatrix`.
    levels: tuple[int, ...] = ()  # If a type has levels, a code is an index into them.
    zero_code: int = 0  # The C kernels stage each number as an unsigned byte, which is the number plus this one.
    has_minimums: bool = False
    scales_per_group: int = 0  # A group has this many int8 factors on its block's scale.

    @property
    def is_block_type(self) -> bool:
        return self.cpu_layout is CpuLayout.QUANT_BLOCKS

    @property
    def ggml_block_size(self) -> int:
        """The number of weights in one block of a GGUF file. A type with group scales has ggml's super-blocks."""
        if self.scales_per_group:
            return _SUPER_BLOCK_SIZE
        return GROUP_SIZE

    @property
    def max_code(self) -> int:
        """The largest unsigned byte that a block type's number is staged as."""
        if self.levels:
            return max(self.levels) + self.zero_code
        return (1 << self.bits) - 1

    @property
    def is_grouped(self) -> bool:
        """Whether each group of inputs has its own scale, as in a quantised checkpoint."""
        return bool(self.group_sizes)

    def unpack_scales(self, scales: Tensor) -> Tensor:
        """Return stored scales as floating-point numbers."""
        if self.scale_type is not ScaleType.GROUP_E8M0:
            return scales
        powers_of_two = (scales.int() << 23).view(torch.float32)
        if self.is_block_type:
            return powers_of_two / 2  # The levels of MXFP4 are doubled, to make them integers.
        return powers_of_two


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


def _unpack_block_codes(levels: tuple[int, ...], zero_code: int, codes: Tensor) -> Tensor:
    if levels:
        return torch.tensor(levels, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.float() - zero_code


def _block_type(
    name: str,
    bits: int,
    *,
    levels: tuple[int, ...] = (),
    zero_code: int = 0,
    has_minimums: bool = False,
    has_zero_points: bool = False,
    scales_per_group: int = 0,
    scale_type: ScaleType = ScaleType.GROUP,
) -> WeightType:
    return WeightType(
        name=name,
        bits=bits,
        unpack=functools.partial(_unpack_block_codes, levels, zero_code),
        scale_type=scale_type,
        has_zero_points=has_zero_points,
        cpu_layout=CpuLayout.QUANT_BLOCKS,
        levels=levels,
        zero_code=zero_code,
        has_minimums=has_minimums,
        scales_per_group=scales_per_group,
    )


FLOAT32 = WeightType(name="float32", bits=32, unpack=_unpack_number)
BFLOAT16 = WeightType(name="bfloat16", bits=16, unpack=_unpack_number)
FLOAT16 = WeightType(name="float16", bits=16, unpack=_unpack_number)

# A drafter's weights can be rounded to this type as they load.
CHANNEL_INT8 = WeightType(
    name="channel_int8",
    bits=8,
    unpack=_unpack_number,
    activation_type=ActivationType.INT16,
    scale_type=ScaleType.CHANNEL,
)

# Quantised checkpoints have the next four types.
INT4 = WeightType(
    name="int4",
    bits=4,
    unpack=_unpack_number,
    scale_type=ScaleType.GROUP,
    group_sizes=_ANY_GROUP_SIZE,
    has_zero_points=True,
)
FP4 = WeightType(
    name="fp4",
    bits=4,
    unpack=_unpack_fp4,
    scale_type=ScaleType.GROUP_E8M0,
    group_sizes=(32,),
)
INT8 = WeightType(
    name="int8",
    bits=8,
    unpack=_unpack_int8,
    scale_type=ScaleType.GROUP,
    group_sizes=_ANY_GROUP_SIZE,
)
FP8 = WeightType(
    name="fp8",
    bits=8,
    unpack=_unpack_fp8,
    scale_type=ScaleType.GROUP,
    group_sizes=_ANY_GROUP_SIZE,
)

# The next three types also hold bfloat16 weights. "A16" marks bfloat16 activations. "Packed" marks the C kernels'
# lossless packing in 12 bits.
BFLOAT16_A16 = WeightType(
    name="bfloat16_a16",
    bits=16,
    unpack=_unpack_number,
    activation_type=ActivationType.BFLOAT16,
    cpu_layout=CpuLayout.K_BLOCKS,
)
PACKED_BFLOAT16 = WeightType(
    name="packed_bfloat16",
    bits=12,
    unpack=_unpack_number,
    cpu_layout=CpuLayout.K_BLOCKS,
)
PACKED_BFLOAT16_A16 = WeightType(
    name="packed_bfloat16_a16",
    bits=12,
    unpack=_unpack_number,
    activation_type=ActivationType.BFLOAT16,
    cpu_layout=CpuLayout.K_BLOCKS,
)

# The block types have ggml's names. A checkpoint's integer matrix takes one of them to multiply int8 activations, and
# keeps its own size of block and type of scales. Only such a matrix can have the last type.
Q4_0 = _block_type("q4_0", 4, zero_code=8)
Q4_1 = _block_type("q4_1", 4, has_minimums=True)
Q5_0 = _block_type("q5_0", 5, zero_code=16)
Q5_1 = _block_type("q5_1", 5, has_minimums=True)
Q8_0 = _block_type("q8_0", 8, zero_code=128)
Q4_K = _block_type("q4_k", 4, has_minimums=True, scales_per_group=1)
Q5_K = _block_type("q5_k", 5, has_minimums=True, scales_per_group=1)
Q6_K = _block_type("q6_k", 6, zero_code=32, scales_per_group=2)
IQ4_NL = _block_type("iq4_nl", 4, levels=_IQ4_LEVELS, zero_code=128)
IQ4_XS = _block_type("iq4_xs", 4, levels=_IQ4_LEVELS, zero_code=128, scales_per_group=1)
MXFP4 = _block_type("mxfp4", 4, levels=_DOUBLED_FP4_LEVELS, zero_code=12, scale_type=ScaleType.GROUP_E8M0)
Q4_ZERO_POINT = _block_type("q4_zero_point", 4, has_zero_points=True)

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
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q4_ZERO_POINT,
)

# These have every row by its name, the rows that a `Quantized` matrix can name, and those of a `BlockMatrix`.
WEIGHT_TYPES = {row.name: row for row in _TABLE}
QUANT_TYPES = {row.name: row for row in _TABLE if row.is_grouped}
BLOCK_TYPES = {row.name: row for row in _TABLE if row.is_block_type}

TYPE_IDS = {row.name: type_id for type_id, row in enumerate(_TABLE)}

# These types hold a tensor as it is. The C kernels also use their ids for the KV cache and for LoRA factors.
FLOAT_TYPES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
