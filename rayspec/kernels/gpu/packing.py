"""How a quantised weight lies in a GPU's memory, so that a tile is unpacked in the registers that multiply it.

The words are int16 [blocks of inputs, outputs, n], and each has four or two codes. Code j of word c is the block's
input j * n + c. So neighbouring words hold neighbouring inputs, as a tensor core wants them in the two halves of a
register. A block is one group, or for fp4, four.

No code is converted: its bits are moved into those of a 16-bit float.

- An int4 goes into the mantissa of a float whose last bit is worth one, which makes it `base + code`. Each group's zero
  point has the same base, and is stored beside its scale: [blocks, outputs, 2].
- An fp4 or fp8 keeps its fields in a bfloat16, which is too small by the difference of the exponents' biases.
  The scales are [blocks, outputs, the groups of a block].
"""

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.kernels.interface import Weight
from rayspec.kernels.quantized import BITS, FP4_GROUP, Quantized

_BASES = {torch.bfloat16: 128, torch.float16: 1024, torch.float32: 1024}  # float32 is unpacked as float16
_FP4_GROUPS = 4  # in a block


def block_size(weight: Weight) -> int:
    return weight.group_size * (_FP4_GROUPS if weight.quant_type == "fp4" else 1)


def unpacking_code(quant_type: str, dtype: torch.dtype = torch.bfloat16) -> str:
    """The PTX that turns two words, in the last register, into a pair of floats for each of their codes."""
    if quant_type == "int4":  # 0xEA is the truth table of (a & b) | c
        base = int(torch.tensor(_BASES[dtype], dtype=dtype).view(torch.int16)) * 0x10001
        steps = [f"shr.u32 $n, $4, {4 * n}; lop3.b32 $n, $n, 0x000F000F, {base:#x}, 0xEA;" for n in range(4)]
    elif quant_type == "fp4":  # the product has one copy of the code at the sign, and another at the exponent's end
        spread = "and.b32 $n, $n, 0x000F000F; mul.lo.u32 $n, $n, 0x1040; and.b32 $n, $n, 0x81C081C0;"
        steps = [f"shr.u32 $n, $4, {4 * n}; {spread}" for n in range(4)]
    else:  # prmt widens a byte of each word with its sign
        spread = "shl.b32 $n, $n, 4; and.b32 $n, $n, 0x87F087F0;"
        steps = [f"prmt.b32 $n, $2, 0, {order}; {spread}" for order in ("0xA280", "0xB391")]
    return " ".join(step.replace("$n", f"${n}") for n, step in enumerate(steps))


def pack(matrix: Quantized) -> tuple[Tensor, Tensor]:
    """Return the words, and the scales with any zero points, of a matrix with equal groups."""
    values, scales, outputs = matrix.values, matrix.scales[..., None], len(matrix.values)
    if matrix.quant_type == "fp4":
        missing = -scales.shape[1] % _FP4_GROUPS
        values = functional.pad(values, (0, missing * FP4_GROUP))
        scales = functional.pad(matrix.scales, (0, missing)).view(outputs, -1, _FP4_GROUPS)
    if matrix.zeros is not None:
        scales = torch.stack([matrix.scales, matrix.zeros.to(scales.dtype) + _BASES[scales.dtype]], dim=2)
    blocks = scales.shape[1]
    halves = values.reshape(outputs, blocks, 2, 8 // BITS[matrix.quant_type], -1)
    pairs = halves[:, :, :, 0] | halves[:, :, :, 1] << 4 if BITS[matrix.quant_type] == 4 else halves[:, :, :, 0]
    words = pairs.permute(1, 0, 3, 2).flatten().view(torch.int16).view(blocks, outputs, -1)
    return words, scales.transpose(0, 1).contiguous()


def unpack(weight: Weight) -> Quantized:
    """The inverse of `pack`."""
    assert weight.scales is not None
    pairs = weight.data.flatten().view(torch.uint8).view(*weight.data.shape, 2).permute(1, 0, 3, 2)
    values = torch.stack([pairs & 15, pairs >> 4], dim=3) if BITS[weight.quant_type] == 4 else pairs
    scales, zeros = weight.scales.transpose(0, 1), None
    if weight.quant_type == "int4":
        scales, zeros = scales[..., :1], (scales[..., 1] - _BASES[scales.dtype]).byte()
    groups = torch.arange(weight.width) // weight.group_size
    scales = scales.flatten(1)[:, : weight.width // weight.group_size]
    return Quantized(values.flatten(1)[:, : weight.width], scales, zeros, groups, weight.quant_type, weight.dtype)
