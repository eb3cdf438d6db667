"""Reads FP8 and compressed-tensors matrices. Both multiply their codes by a scale for each block of weights.

- An 8-bit `weight` has its scales in `weight_scale` or `weight_scale_inv`. Despite that name, they multiply too.
- `weight_packed` is int32 [outputs, words], lowest bits first, and each code is raised by half its range. Its
  `weight_zero_point` is packed in the same way, along the outputs. `weight_g_idx` has each input's group.

A block can be the whole matrix, an output, a group of an output's inputs, or a tile.
"""

import torch
from torch import Tensor

from rayspec.errors import ModelError
from rayspec.kernels.quantized import Quantized
from rayspec.models.weights.formats.stored import Stored, covering, cut, nibbles_of

_CODINGS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}


def read_eight_bits(stored: Stored) -> Quantized:
    values = stored.read("weight", (stored.outputs, stored.inputs), stored.rows, stored.columns)
    if values.dtype not in _CODINGS:
        raise ModelError(f"{stored.name} has scales and {values.dtype} weights. Use E4M3 or int8 ones.")
    scales, groups = _scales(stored, "weight_scale" if stored.has("weight_scale") else "weight_scale_inv")
    return Quantized(values.view(torch.uint8), scales, None, groups, _CODINGS[values.dtype], stored.dtype)


def read_packed(stored: Stored) -> Quantized:
    scales, groups = _scales(stored, "weight_scale")
    outputs, rows, columns = stored.outputs, stored.rows, stored.columns
    each = 4 if stored.shape("weight_packed")[-1] == -(-stored.inputs // 4) else 8  # codes in a word
    words = stored.read("weight_packed", (outputs, -(-stored.inputs // each)), rows, covering(columns, each))
    if each == 4:
        values = cut(words.contiguous().view(torch.uint8), columns, each) ^ 0x80
        return Quantized(values, scales, None, groups, "int8", stored.dtype)
    zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    if stored.has("weight_zero_point"):
        shape = -(-outputs // 8), scales.shape[1]
        zeros = nibbles_of(stored.read("weight_zero_point", shape, covering(rows, 8)).T, rows).T
    return Quantized(nibbles_of(words, columns), scales.to(stored.dtype), zeros, groups)


def _scales(stored: Stored, kind: str) -> tuple[Tensor, Tensor]:
    """Return the float32 scales [rows, groups], and each column's group."""
    scales = stored.read(kind, stored.shape(kind))
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
    height = _block_size(stored, stored.outputs, scales.shape[0], stored.scheme.block_rows)
    width = _block_size(stored, stored.inputs, scales.shape[1], stored.scheme.group_size)
    rows = torch.arange(stored.rows.start, stored.rows.stop, device=stored.device)
    return scales[rows // height], stored.groups(width, "weight_g_idx")


def _block_size(stored: Stored, size: int, blocks: int, stated: int) -> int:
    """The length of a block along one dimension. Matrices of one checkpoint can have different schemes."""
    if stated > 0 and -(-size // stated) == blocks:
        return stated
    if size % blocks:
        raise ModelError(
            f"{stored.name} has {blocks} scales along {size} weights, which config.json does not explain. "
            "Use the config that was saved with these weights."
        )
    return size // blocks
