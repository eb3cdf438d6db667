"""How a 4-bit weight lies in a GPU's memory, so that a tile is unpacked in the registers that multiply it.

The words are int16 [groups, outputs, group_size / 4]. Nibble j of word c is the group's input j * group_size / 4 + c.
So neighbouring words hold neighbouring inputs, as a tensor core wants them in the two halves of a register.

A nibble is put into the mantissa of a float whose last bit is worth one, which makes it `base + nibble` with no
conversion. Each group's zero point has the same base, and is stored beside its scale: [groups, outputs, 2].
"""

import torch
from torch import Tensor

from rayspec.kernels.int4 import Int4

_BASES = {torch.bfloat16: 128, torch.float16: 1024, torch.float32: 1024}  # float32 is unpacked as float16


def unpacking_code(dtype: torch.dtype) -> str:
    """The PTX that turns two words, in $4, into four pairs of floats. 0xEA is the truth table of (a & b) | c."""
    base = int(torch.tensor(_BASES[dtype], dtype=dtype).view(torch.int16)) * 0x10001
    return " ".join(f"shr.u32 ${n}, $4, {4 * n}; lop3.b32 ${n}, ${n}, 0x000F000F, {base:#x}, 0xEA;" for n in range(4))


def pack(matrix: Int4) -> tuple[Tensor, Tensor]:
    """Return the words, and the scales with the zero points, of a matrix with equal groups."""
    (outputs, groups), dtype = matrix.scales.shape, matrix.scales.dtype
    quarters = matrix.values.reshape(outputs, groups, 2, 2, -1)
    pairs = (quarters[:, :, :, 0] | quarters[:, :, :, 1] << 4).permute(1, 0, 3, 2)
    words = pairs.flatten().view(torch.int16).view(groups, outputs, -1)
    return words, torch.stack([matrix.scales.T, matrix.zeros.T.to(dtype) + _BASES[dtype]], dim=2)


def unpack(words: Tensor, scales_and_zeros: Tensor) -> Int4:
    """The inverse of `pack`."""
    pairs = words.flatten().view(torch.uint8).view(*words.shape, 2).permute(1, 0, 3, 2)
    values = torch.stack([pairs & 15, pairs >> 4], dim=3).flatten(1)
    scales, zeros = (each.T for each in scales_and_zeros.unbind(2))
    groups = torch.arange(values.shape[1]) // (4 * words.shape[2])
    return Int4(values, scales, (zeros - _BASES[zeros.dtype]).byte(), groups)
