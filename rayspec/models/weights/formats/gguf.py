"""Reads the quantised matrices of GGUF files.

The source presents such a matrix as uint8 [outputs, blocks, bytes of a block], with its type as its suffix. A block has
32 weights, or 256 in the K types and IQ4_XS. Each decoder below says which bytes of a block hold what. The numbers of
a whole block, its scale and any minimum, are float16.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.weight_types import BLOCK_TYPES, Q8_0
from rayspec.models.weights.formats.stored import StoredMatrix

_DECODED_ELEMENTS = 1 << 20  # This many weights are decoded at a time, so that the temporaries stay in a cache.


class _Fields(NamedTuple):
    """The fields of a `BlockMatrix`. Each begins with the dimensions [outputs, blocks]."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    group_scales: Tensor | None = None
    group_minimums: Tensor | None = None


def _float16(blocks: Tensor, offset: int) -> Tensor:
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16)


def _bit_fields(data: Tensor, bits: int, run_bytes: int) -> Tensor:
    """Cut each byte into fields. A run of bytes gives each byte's lowest field, then each one's next, and so on."""
    runs = data.unflatten(-1, (-1, run_bytes))
    mask = (1 << bits) - 1
    fields = [(runs >> shift) & mask for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-2).flatten(-3)


def _five_bit_codes(data: Tensor) -> Tensor:
    """Decode the 32 top bits and then the 16 bytes of nibbles that Q5_0 and Q5_1 have."""
    top_bits = _bit_fields(data[..., :4], bits=1, run_bytes=1)
    return _bit_fields(data[..., 4:], bits=4, run_bytes=16) | (top_bits << 4)


def _decode_q4_0(blocks: Tensor) -> _Fields:
    """IQ4_NL has this layout too."""
    return _Fields(_bit_fields(blocks[..., 2:], bits=4, run_bytes=16), _float16(blocks, 0))


def _decode_q4_1(blocks: Tensor) -> _Fields:
    return _Fields(_bit_fields(blocks[..., 4:], bits=4, run_bytes=16), _float16(blocks, 0), _float16(blocks, 2))


def _decode_q5_0(blocks: Tensor) -> _Fields:
    return _Fields(_five_bit_codes(blocks[..., 2:]), _float16(blocks, 0))


def _decode_q5_1(blocks: Tensor) -> _Fields:
    return _Fields(_five_bit_codes(blocks[..., 4:]), _float16(blocks, 0), _float16(blocks, 2))


def _decode_q8_0(blocks: Tensor) -> _Fields:
    codes = blocks[..., 2:] ^ Q8_0.zero_code  # Flipping the top bit adds 128, in two's complement.
    return _Fields(codes, _float16(blocks, 0))


def _decode_mxfp4(blocks: Tensor) -> _Fields:
    return _Fields(_bit_fields(blocks[..., 1:], bits=4, run_bytes=16), blocks[..., :1])


def _with_k_scales(blocks: Tensor, codes: Tensor) -> _Fields:
    """Decode the first 16 bytes of Q4_K and Q5_K: a scale, a minimum, and 6-bit factors on both for each group.

    The factors of the first four groups have a byte each. Those of the last four have their low nibbles in four more
    bytes, and their top two bits in the spare bits of the first eight.
    """
    first_scales, first_minimums, last_nibbles = blocks[..., 4:16].chunk(3, dim=-1)
    last_scales = (last_nibbles & 15) | (first_scales >> 6 << 4)
    last_minimums = (last_nibbles >> 4) | (first_minimums >> 6 << 4)
    return _Fields(
        codes=codes,
        scales=_float16(blocks, 0),
        offsets=-_float16(blocks, 2),  # These types subtract their minimums.
        group_scales=torch.cat([first_scales & 63, last_scales], dim=-1).view(torch.int8),
        group_minimums=torch.cat([first_minimums & 63, last_minimums], dim=-1).view(torch.int8),
    )


def _decode_q4_k(blocks: Tensor) -> _Fields:
    return _with_k_scales(blocks, _bit_fields(blocks[..., 16:], bits=4, run_bytes=32))


def _decode_q5_k(blocks: Tensor) -> _Fields:
    top_bits = _bit_fields(blocks[..., 16:48], bits=1, run_bytes=32)
    nibbles = _bit_fields(blocks[..., 48:], bits=4, run_bytes=32)
    return _with_k_scales(blocks, nibbles | (top_bits << 4))


def _decode_q6_k(blocks: Tensor) -> _Fields:
    nibbles = _bit_fields(blocks[..., :128], bits=4, run_bytes=64)
    top_bits = _bit_fields(blocks[..., 128:192], bits=2, run_bytes=32)
    group_scales = blocks[..., 192:208].view(torch.int8)
    return _Fields(nibbles | (top_bits << 4), _float16(blocks, 208), group_scales=group_scales)


def _decode_iq4_xs(blocks: Tensor) -> _Fields:
    top_bits = _bit_fields(blocks[..., 2:4], bits=2, run_bytes=1)
    nibbles = _bit_fields(blocks[..., 4:8], bits=4, run_bytes=1)
    group_scales = (nibbles | (top_bits << 4)).view(torch.int8) - 32
    return _Fields(_bit_fields(blocks[..., 8:], bits=4, run_bytes=16), _float16(blocks, 0), group_scales=group_scales)


_DECODERS: dict[str, Callable[[Tensor], _Fields]] = {
    "q4_0": _decode_q4_0,
    "q4_1": _decode_q4_1,
    "q5_0": _decode_q5_0,
    "q5_1": _decode_q5_1,
    "q8_0": _decode_q8_0,
    "q4_k": _decode_q4_k,
    "q5_k": _decode_q5_k,
    "q6_k": _decode_q6_k,
    "iq4_nl": _decode_q4_0,
    "iq4_xs": _decode_iq4_xs,
    "mxfp4": _decode_mxfp4,
}


def _read_blocks(type_name: str, stored: StoredMatrix) -> BlockMatrix:
    """Read the blocks that have any of the wanted columns. Their other columns multiply nothing."""
    weight_type = BLOCK_TYPES[type_name]
    block_size = weight_type.ggml_block_size
    block_bytes = stored.shape(type_name)[-1]
    blocks = stored.read(type_name, (stored.output_size, stored.input_size // block_size, block_bytes), stored.rows)

    order = _local_input_order(stored).view(-1, block_size)
    is_needed = (order >= 0).any(dim=1)
    if not is_needed.all():
        blocks = blocks[:, is_needed.to(stored.device)]
    order = order[is_needed].flatten()

    rows_at_a_time = max(1, _DECODED_ELEMENTS // len(order))
    pieces = [_DECODERS[type_name](rows) for rows in blocks.split(rows_at_a_time)]
    tensors = {}
    for name, parts in zip(_Fields._fields, zip(*pieces, strict=True), strict=True):
        if parts[0] is not None:
            tensors[name] = torch.cat(parts).flatten(1)

    is_in_order = torch.equal(order, torch.arange(len(stored.columns), dtype=torch.int32))
    return BlockMatrix(
        weight_type=weight_type,
        inputs=len(stored.columns),
        dtype=stored.dtype,
        order=None if is_in_order else order,
        **tensors,
    )


def _local_input_order(stored: StoredMatrix) -> Tensor:
    """Return the input of this rank that each stored column multiplies, or -1 for another rank's, on the CPU."""
    inputs = torch.arange(stored.input_size)
    if stored.has("input_order"):
        inputs = stored.read("input_order", (stored.input_size,)).cpu()
    is_local = (inputs >= stored.columns.start) & (inputs < stored.columns.stop)
    return torch.where(is_local, inputs - stored.columns.start, -1).int()


GGUF_READERS = {type_name: functools.partial(_read_blocks, type_name) for type_name in _DECODERS}
