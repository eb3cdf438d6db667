"""How the matmul and attention divide their work among programs.

What sets an order of summation (BLOCK_K, the spans and the stripes) depends on the model alone, never on the batch.
"""

from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from rayspec.kernels.gpu.packing import block_size
from rayspec.kernels.interface import Weight

_BUSY_PROGRAMS = 512  # of the smallest tile, that keep a large GPU's memory busy
_MULTIPROCESSORS = 132
_PROGRAMS_A_SEQUENCE = 128


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    value_width: int
    row_heads: int
    block_d: int
    block_kv: int
    stripes: int
    cap: float
    masks_every_tile: bool  # If false, a tile that all the queries see whole skips its mask. The bits are the same.


class DeltaShape(NamedTuple):
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    channels: int
    width: int  # of a row after the convolution


def matmul_tiles(weight: Weight, dtype: torch.dtype, rows: int, has_wgmma: bool) -> dict[str, Any]:
    """Choose the tile for this many rows. `has_wgmma` is for Hopper's tensor cores, which read shared memory."""
    block_k = block_size(weight) or (32 if dtype == torch.float32 else 64)
    # Half a tile of padding would waste more than a smaller tile does.
    block_m = min(64, max(16, next_power_of_2(rows))) if rows <= 64 or rows % 128 == 64 else 128
    if dtype == torch.float32 or (weight.group_size and not has_wgmma):  # their operands take many registers
        block_m = min(block_m, 32 if dtype == torch.float32 else 64)
    large = rows > 64 and dtype != torch.float32
    return {
        "BLOCK_M": block_m,
        "BLOCK_N": 128 if large else 64,
        "BLOCK_K": block_k,
        "EVEN": weight.width % block_k == 0,
        "CODING": weight.quant_type,
        "num_warps": 8 if large else 4,
        "num_stages": 4 if block_m < 64 or (has_wgmma and large) else 3,
    }


def span_blocks(weight: Weight, block_k: int) -> int:
    """The blocks of inputs in each of a weight's spans."""
    spans = max(1, min(8, _BUSY_PROGRAMS // cdiv(weight.outputs, 64), weight.width // 512))
    return cdiv(cdiv(weight.width, block_k), spans)


def spreads_spans(weight: Weight, rows: int, tiles: dict[str, Any]) -> bool:
    """Whether each span gets programs of its own, as the tiles alone would leave part of the GPU idle."""
    return rows <= 64 or cdiv(rows, tiles["BLOCK_M"]) * cdiv(weight.outputs, tiles["BLOCK_N"]) < _MULTIPROCESSORS


def attention_tiles(
    shape: tuple[int, int, int, int, int], dtype: torch.dtype, out: torch.dtype, cap: float, has_wgmma: bool
) -> tuple[AttentionShape, dict[str, int], dict[str, int]]:
    """Choose the tiles of `attend_split` and of `attend_prefill`, the largest that fit the registers.

    `shape` is from `KVCache.shape_for`. On Hopper both need 64 queries, or they would use different instructions.
    """
    heads, kv_heads, size, *_ = shape
    block_d, group = max(16, next_power_of_2(size)), heads // kv_heads
    if dtype == torch.float32 or block_d > 256:
        block_kv, queries, warps = 16, (16, 32 if block_d <= 256 else 16), (8, 8)
    elif block_d > 128:
        block_kv, queries, warps = 16 if has_wgmma else 32, (64, 64) if has_wgmma else (32, 32), (8, 8)
    elif has_wgmma:
        block_kv, queries, warps = 64 if block_d < 128 else 32, (64, 128), (4, 8)
    else:
        # Otherwise the indices, the results or a tanh need the registers.
        has_room = group in ((1, 2, 4) if block_d < 128 else (1, 2, 4, 8, 16)) and out.itemsize == 2 and not cap
        block_kv = 64 if has_room else 32
        queries, warps = (32, 128 if block_d < 128 else 64), (4, 8)
    split, prefill = (  # a third stage would prefetch the block table, which Triton 3.5 cannot compile
        {"BLOCK_Q": max(block_q, next_power_of_2(group)), "num_warps": num_warps, "num_stages": 2}
        for block_q, num_warps in zip(queries, warps, strict=True)
    )
    stripes = min(64, max(8, _PROGRAMS_A_SEQUENCE // kv_heads))
    # At this head size, a branch around the mask makes ptxas serialise the `wgmma` instructions (its warning C7513).
    masks_every_tile = has_wgmma and block_d == 64
    return AttentionShape(*shape, block_d, block_kv, stripes, cap, masks_every_tile), split, prefill
