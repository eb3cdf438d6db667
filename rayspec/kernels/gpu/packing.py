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

from rayspec.kernels.quantized import BITS, FP4_GROUP, Quantized
from rayspec.kernels.weight import Weight

# In each of these types, the last bit of this number's mantissa is worth one. A float32 weight is unpacked as float16.
_BASES = {torch.bfloat16: 128, torch.float16: 1024, torch.float32: 1024}
_FP4_GROUPS_PER_BLOCK = 4


def block_size(weight: Weight) -> int:
    """Return the number of inputs in a block, or 0 if the weight has no groups."""
    if weight.quant_type == "fp4":
        return weight.group_size * _FP4_GROUPS_PER_BLOCK
    return weight.group_size


def unpacking_code(quant_type: str, dtype: torch.dtype = torch.bfloat16) -> str:
    """Return the PTX that turns two words, in the last register, into a pair of floats for each of their codes.

    Step n writes the output register n, which its text calls $n.
    """
    if quant_type == "int4":
        base_bits = int(torch.tensor(_BASES[dtype], dtype=dtype).view(torch.int16))
        two_bases = base_bits * 0x10001
        # 0xEA is the truth table of (a & b) | c.
        steps = [f"shr.u32 $n, $4, {4 * n}; lop3.b32 $n, $n, 0x000F000F, {two_bases:#x}, 0xEA;" for n in range(4)]
    elif quant_type == "fp4":
        # The product has one copy of the code at the sign, and another copy at the exponent's end.
        spread = "and.b32 $n, $n, 0x000F000F; mul.lo.u32 $n, $n, 0x1040; and.b32 $n, $n, 0x81C081C0;"
        steps = [f"shr.u32 $n, $4, {4 * n}; {spread}" for n in range(4)]
    else:
        # prmt widens a byte of each word with its sign.
        spread = "shl.b32 $n, $n, 4; and.b32 $n, $n, 0x87F087F0;"
        steps = [f"prmt.b32 $n, $2, 0, {order}; {spread}" for order in ("0xA280", "0xB391")]
    return " ".join(step.replace("$n", f"${n}") for n, step in enumerate(steps))


def pack(matrix: Quantized) -> tuple[Tensor, Tensor]:
    """Return the words, and the scales with any zero points, of a matrix with equal groups."""
    values = matrix.values
    num_outputs = len(values)

    # The scales become [outputs, blocks, the numbers of a block].
    scales = matrix.scales[..., None]
    if matrix.quant_type == "fp4":
        num_missing_groups = -scales.shape[1] % _FP4_GROUPS_PER_BLOCK
        values = functional.pad(values, (0, num_missing_groups * FP4_GROUP))
        scales = functional.pad(matrix.scales, (0, num_missing_groups))
        scales = scales.view(num_outputs, -1, _FP4_GROUPS_PER_BLOCK)
    if matrix.zeros is not None:
        zeros = matrix.zeros.to(scales.dtype) + _BASES[scales.dtype]
        scales = torch.stack([matrix.scales, zeros], dim=2)
    num_blocks = scales.shape[1]

    # The codes become [outputs, blocks, the two bytes of a word, the codes of a byte, words].
    codes_per_byte = 8 // BITS[matrix.quant_type]
    codes = values.reshape(num_outputs, num_blocks, 2, codes_per_byte, -1)
    packed_bytes = codes[:, :, :, 0]
    if codes_per_byte == 2:
        packed_bytes = packed_bytes | (codes[:, :, :, 1] << 4)

    words = packed_bytes.permute(1, 0, 3, 2).flatten().view(torch.int16)
    return words.view(num_blocks, num_outputs, -1), scales.transpose(0, 1).contiguous()


def unpack(weight: Weight) -> Quantized:
    """Undo `pack`."""
    assert weight.scales is not None
    packed_bytes = weight.data.flatten().view(torch.uint8).view(*weight.data.shape, 2)
    codes = packed_bytes.permute(1, 0, 3, 2)
    if BITS[weight.quant_type] == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=3)
    values = codes.flatten(1)[:, : weight.width]

    scales = weight.scales.transpose(0, 1)
    zeros = None
    if weight.quant_type == "int4":
        zeros = (scales[..., 1] - _BASES[scales.dtype]).byte()
        scales = scales[..., :1]
    num_groups = weight.width // weight.group_size
    scales = scales.flatten(1)[:, :num_groups]

    groups = torch.arange(weight.width) // weight.group_size
    return Quantized(values, scales, zeros, groups, weight.quant_type, weight.dtype)
