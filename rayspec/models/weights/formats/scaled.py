"""Reads FP8 and compressed-tensors matrices. Both multiply their codes by a scale for each block of weights.

- An 8-bit `weight` has its scales in `weight_scale` or `weight_scale_inv`. Despite that name, those multiply too.
- `weight_packed` is int32 [outputs, words], lowest bits first, and each code is raised by half its range.
  `weight_zero_point` is packed in the same way, along the outputs. `weight_g_idx` has each input's group.

A block can be the whole matrix, an output, a group of an output's inputs, or a tile.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.errors import ModelError
from rayspec.kernels.quantized import Quantized
from rayspec.models.weights.formats.stored import INT4_PER_WORD, StoredMatrix, packed_range, trim_columns, unpack_int4

_QUANT_TYPES = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}
_INT8_PER_WORD = 4
_INT4_OFFSET = 8
_INT8_OFFSET = 0x80


@dataclass(slots=True, frozen=True)
class _Scales:
    values: Tensor  # This is float32 [rows, groups].
    groups: Tensor  # This has each column's group.


def read_eight_bit(stored: StoredMatrix) -> Quantized:
    """Read an FP8 or int8 matrix that is stored as `weight`."""
    values = stored.read("weight", (stored.output_size, stored.input_size), stored.rows, stored.columns)
    if values.dtype not in _QUANT_TYPES:
        raise ModelError(f"{stored.name} has scales and {values.dtype} weights. Use E4M3 or int8 ones.")

    if stored.has("weight_scale"):
        scales = _read_scales(stored, "weight_scale")
    else:
        scales = _read_scales(stored, "weight_scale_inv")

    quant_type = _QUANT_TYPES[values.dtype]
    codes = values.view(torch.uint8)
    return Quantized(codes, scales.values, zeros=None, groups=scales.groups, quant_type=quant_type, dtype=stored.dtype)


def read_packed(stored: StoredMatrix) -> Quantized:
    """Read an int8 or int4 matrix that is stored as `weight_packed`. The number of words tells which type it has."""
    scales = _read_scales(stored, "weight_scale")
    num_words = stored.shape("weight_packed")[-1]
    if num_words == math.ceil(stored.input_size / _INT8_PER_WORD):
        return _read_packed_int8(stored, scales)
    return _read_packed_int4(stored, scales)


def _read_packed_int8(stored: StoredMatrix, scales: _Scales) -> Quantized:
    words = _read_words(stored, _INT8_PER_WORD)
    raised_codes = trim_columns(words.contiguous().view(torch.uint8), stored.columns, _INT8_PER_WORD)
    codes = raised_codes ^ _INT8_OFFSET  # Flipping the top bit subtracts the offset, in two's complement.
    return Quantized(codes, scales.values, zeros=None, groups=scales.groups, quant_type="int8", dtype=stored.dtype)


def _read_packed_int4(stored: StoredMatrix, scales: _Scales) -> Quantized:
    codes = unpack_int4(_read_words(stored, INT4_PER_WORD), stored.columns)

    if stored.has("weight_zero_point"):
        shape = (math.ceil(stored.output_size / INT4_PER_WORD), scales.values.shape[1])
        zero_words = stored.read("weight_zero_point", shape, packed_range(stored.rows, INT4_PER_WORD))
        zeros = unpack_int4(zero_words.T, stored.rows).T
    else:
        zeros = torch.full_like(scales.values, _INT4_OFFSET, dtype=torch.uint8)

    return Quantized(codes, scales.values.to(stored.dtype), zeros=zeros, groups=scales.groups)


def _read_words(stored: StoredMatrix, pack_factor: int) -> Tensor:
    shape = (stored.output_size, math.ceil(stored.input_size / pack_factor))
    return stored.read("weight_packed", shape, stored.rows, packed_range(stored.columns, pack_factor))


def _read_scales(stored: StoredMatrix, suffix: str) -> _Scales:
    """Read the scales of blocks of any shape, and give each row its own copy of them."""
    scales = stored.read(suffix, stored.shape(suffix))
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)  # Each byte is the exponent of a power of two.

    scales = torch.atleast_1d(scales.float())
    scales = scales.reshape(len(scales), -1)
    num_row_blocks, num_column_blocks = scales.shape

    block_rows = _block_length(stored, stored.output_size, num_row_blocks, stored.quantization.block_rows)
    block_columns = _block_length(stored, stored.input_size, num_column_blocks, stored.quantization.group_size)

    rows = torch.arange(stored.rows.start, stored.rows.stop, device=stored.device)
    return _Scales(values=scales[rows // block_rows], groups=stored.group_indices(block_columns, "weight_g_idx"))


def _block_length(stored: StoredMatrix, num_weights: int, num_blocks: int, configured_length: int) -> int:
    """Return a block's length along one dimension. A matrix can have another scheme than the config's largest."""
    if configured_length > 0 and math.ceil(num_weights / configured_length) == num_blocks:
        return configured_length

    if num_weights % num_blocks != 0:
        raise ModelError(
            f"{stored.name} has {num_blocks} scales along {num_weights} weights, which config.json does not explain. "
            "Use the config that was saved with these weights."
        )
    return num_weights // num_blocks
