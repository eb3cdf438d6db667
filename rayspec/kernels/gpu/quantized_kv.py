"""The kernels that only an int8 KV cache needs. `rayspec.kernels.kv_cache` explains the scheme."""

import torch
import triton
import triton.language as tl

from rayspec.kernels import kv_cache
from rayspec.kernels.gpu.rope import SLOTS, cache_slot_of
from rayspec.kernels.gpu.rounding import rounded

MAX_CODE = tl.constexpr(kv_cache.MAX_CODES[torch.int8])
SMALLEST_PEAK = tl.constexpr(kv_cache.SMALLEST_PEAK)
# Adding this number to a small float, and taking it away again, rounds the float to the nearest integer.
ROUNDING_MAGIC = tl.constexpr(1.5 * 2**23)


@triton.jit
def _hadamard_transform(x, STAGES: tl.constexpr):
    """Multiply each run of 2 ** STAGES elements by an orthonormal Hadamard matrix, in the reference's order of sums."""
    WIDTH: tl.constexpr = x.shape[0]
    x *= tl.div_rn(1.0, tl.sqrt_rn(1.0 * (1 << STAGES)))
    for stage in tl.static_range(STAGES):
        # The elements that are 2 ** stage apart are replaced by their sum and their difference.
        runs = tl.reshape(x, (WIDTH >> (stage + 1), 2, 1 << stage))
        first, second = tl.split(tl.permute(runs, (0, 2, 1)))
        pairs = tl.join(first + second, first - second)
        x = tl.reshape(tl.permute(pairs, (0, 2, 1)), (WIDTH,))
    return x


@triton.jit
def transform_and_store(
    qkv,
    keys,
    values,
    key_scales,
    value_scales,
    positions,
    tree_masks,
    table_starts,
    tables,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Transform one head of one row in place. If the head is a key or a value, write its codes and its scale."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    position = tl.load(positions + row)
    if position >= 0:
        d = tl.arange(0, BLOCK_D)
        source = qkv + (row * ROW_HEADS + head) * SIZE + d
        x = _hadamard_transform(tl.load(source, d < SIZE, other=0.0), STAGES)
        tl.store(source, x, d < SIZE)

        # The maximum may drop a NaN. The sum of 0 * x is zero unless the head has a NaN, so the scale keeps that NaN.
        peak = tl.maximum(tl.max(tl.abs(x), 0), SMALLEST_PEAK)
        scale = tl.div_rn(peak, 1.0 * MAX_CODE) + tl.sum(0 * x, 0)
        codes = ((x * tl.div_rn(1.0 * MAX_CODE, peak) + ROUNDING_MAGIC) - ROUNDING_MAGIC).to(tl.int8)

        block, slot = cache_slot_of(row, position, tree_masks, table_starts, tables)
        if head >= HEADS + KV_HEADS:
            head_block = block * KV_HEADS + head - HEADS - KV_HEADS
            tl.store(values + (head_block * SLOTS + slot) * VALUE_WIDTH + d, codes, d < SIZE)
            tl.store(value_scales + head_block * SLOTS + slot, scale)
        elif head >= HEADS:
            head_block = block * KV_HEADS + head - HEADS
            tl.store(keys + (head_block * SIZE + d) * SLOTS + slot, codes, d < SIZE)
            tl.store(key_scales + head_block * SLOTS + slot, scale)


@triton.jit
def transform_results(results, out, SIZE: tl.constexpr, STAGES: tl.constexpr, BLOCK_D: tl.constexpr):
    """Undo the values' transform on one head of attention's float32 results."""
    d = tl.arange(0, BLOCK_D)
    places = tl.program_id(0).to(tl.int64) * SIZE + d
    x = _hadamard_transform(tl.load(results + places, d < SIZE, other=0.0), STAGES)
    tl.store(out + places, rounded(x, out), d < SIZE)
