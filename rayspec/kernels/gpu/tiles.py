"""How the matmul and attention divide their work among programs.

What sets an order of summation (BLOCK_K, the spans and the stripes) depends on the model alone, never on the batch.
"""

from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from rayspec.kernels.gpu.packing import block_size
from rayspec.kernels.kv_cache import HeadShape, hadamard_order
from rayspec.kernels.weight import Weight

# This many programs of the smallest tile keep a large GPU's memory busy.
_BUSY_PROGRAMS = 512
_MULTIPROCESSORS = 132
# The attention of one sequence is spread over about this many programs.
_PROGRAMS_PER_SEQUENCE = 128


class AttentionShape(NamedTuple):
    """The constants that the attention kernels are compiled for. The first five are the fields of `HeadShape`."""

    heads: int
    kv_heads: int
    size: int
    value_width: int
    row_heads: int
    block_d: int
    block_kv: int
    stripes: int
    cap: float
    is_quantized: bool
    masks_every_tile: bool  # If false, a tile that all the queries see whole skips its mask. The bits are the same.


class DeltaShape(NamedTuple):
    """The constants that the delta rule's kernels are compiled for."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    channels: int
    width: int  # A row has this many columns after the convolution.


class _AttentionBlocks(NamedTuple):
    """The positions and the queries that the attention kernels take at a time."""

    block_kv: int
    split_queries: int
    prefill_queries: int
    split_warps: int


def matmul_tiles(weight: Weight, dtype: torch.dtype, rows: int, has_wgmma: bool) -> dict[str, Any]:
    """Choose the tile for this many rows. `has_wgmma` is for Hopper's tensor cores, which read shared memory."""
    is_float32 = dtype == torch.float32
    block_k = block_size(weight)
    if not block_k:
        block_k = 32 if is_float32 else 64

    if rows <= 64:
        block_m = max(16, next_power_of_2(rows))
    elif rows % 128 == 64:
        block_m = 64  # Half a tile of padding would waste more than a smaller tile does.
    else:
        block_m = 128

    # The operands of these two kinds take many registers.
    if is_float32:
        block_m = min(block_m, 32)
    elif weight.group_size and not has_wgmma:
        block_m = min(block_m, 64)

    is_large = rows > 64 and not is_float32
    has_room_to_prefetch = block_m < 64 or (has_wgmma and is_large)
    return {
        "BLOCK_M": block_m,
        "BLOCK_N": 128 if is_large else 64,
        "BLOCK_K": block_k,
        "EVEN": weight.width % block_k == 0,
        "QUANT_TYPE": weight.quant_type,
        "num_warps": 8 if is_large else 4,
        "num_stages": 4 if has_room_to_prefetch else 3,
    }


def span_blocks(weight: Weight, block_k: int) -> int:
    """Return how many blocks of inputs each of a weight's spans has."""
    spans_to_fill_gpu = _BUSY_PROGRAMS // cdiv(weight.outputs, 64)
    num_spans = max(1, min(8, spans_to_fill_gpu, weight.width // 512))
    num_blocks = cdiv(weight.width, block_k)
    return cdiv(num_blocks, num_spans)


def spreads_spans(weight: Weight, rows: int, tile: dict[str, Any]) -> bool:
    """Return whether each span gets programs of its own, because the tiles alone would leave part of the GPU idle."""
    num_tiles = cdiv(rows, tile["BLOCK_M"]) * cdiv(weight.outputs, tile["BLOCK_N"])
    return rows <= 64 or num_tiles < _MULTIPROCESSORS


def attention_tiles(
    heads: HeadShape, dtype: torch.dtype, out_dtype: torch.dtype, cap: float, has_wgmma: bool
) -> tuple[AttentionShape, dict[str, int], dict[str, int]]:
    """Return the shape that both attention kernels take, the tile of `attend_split` and that of `attend_prefill`."""
    block_d = max(16, next_power_of_2(heads.head_size))
    group_size = heads.num_heads // heads.num_kv_heads

    # With other sizes of group, wider results or a tanh, the indices and the results need more registers.
    small_groups = (1, 2, 4) if block_d < 128 else (1, 2, 4, 8, 16)
    has_spare_registers = group_size in small_groups and out_dtype.itemsize == 2 and not cap
    blocks = _attention_blocks(block_d, dtype, has_wgmma, has_spare_registers)

    shape = AttentionShape(
        *heads,
        block_d=block_d,
        block_kv=blocks.block_kv,
        stripes=min(64, max(8, _PROGRAMS_PER_SEQUENCE // heads.num_kv_heads)),
        cap=cap,
        is_quantized=dtype == torch.int8,
        # At this head size, a branch around the mask makes ptxas serialise the `wgmma` instructions (warning C7513).
        masks_every_tile=has_wgmma and block_d == 64,
    )
    split_tile = _attention_tile(blocks.split_queries, group_size, num_warps=blocks.split_warps)
    prefill_tile = _attention_tile(blocks.prefill_queries, group_size, num_warps=8)
    return shape, split_tile, prefill_tile


def hadamard_tile(head_size: int) -> dict[str, int]:
    """Return the constants of a kernel that transforms one head."""
    num_stages = hadamard_order(head_size).bit_length() - 1
    return {"SIZE": head_size, "STAGES": num_stages, "BLOCK_D": next_power_of_2(head_size), "num_warps": 1}


def _attention_blocks(block_d: int, dtype: torch.dtype, has_wgmma: bool, has_spare_registers: bool) -> _AttentionBlocks:
    """Choose the largest blocks that fit the registers.

    On Hopper, both kernels need at least 64 queries. Otherwise they would use different instructions.
    """
    if block_d > 256:
        return _AttentionBlocks(block_kv=16, split_queries=16, prefill_queries=16, split_warps=8)
    if dtype == torch.float32:
        return _AttentionBlocks(block_kv=16, split_queries=16, prefill_queries=32, split_warps=8)

    if has_wgmma:
        if block_d > 128:
            return _AttentionBlocks(block_kv=16, split_queries=64, prefill_queries=64, split_warps=8)
        block_kv = 64 if block_d < 128 else 32
        return _AttentionBlocks(block_kv, split_queries=64, prefill_queries=128, split_warps=4)

    if block_d > 128:
        return _AttentionBlocks(block_kv=32, split_queries=32, prefill_queries=32, split_warps=8)
    if dtype == torch.int8:  # The scales take registers too.
        return _AttentionBlocks(block_kv=32, split_queries=32, prefill_queries=64, split_warps=8)
    block_kv = 64 if has_spare_registers else 32
    prefill_queries = 128 if block_d < 128 else 64
    return _AttentionBlocks(block_kv, split_queries=32, prefill_queries=prefill_queries, split_warps=4)


def _attention_tile(num_queries: int, group_size: int, num_warps: int) -> dict[str, int]:
    # A third stage would prefetch the block table, which Triton 3.5 cannot compile.
    return {"BLOCK_Q": max(num_queries, next_power_of_2(group_size)), "num_warps": num_warps, "num_stages": 2}
