"""Rotary embedding, with the write of keys and values to the paged cache."""

import triton
import triton.language as tl

from rayspec.kernels.gpu.rounding import rounded
from rayspec.protocol import BLOCK_SIZE

SLOTS = tl.constexpr(BLOCK_SIZE)


@triton.jit
def count_bits(mask):
    """Count the bits that are set, by adding neighbouring fields of 1, 2 and 4 bits, and then the bytes."""
    mask -= mask >> 1 & 0x55555555
    mask = (mask & 0x33333333) + (mask >> 2 & 0x33333333)
    return ((mask + (mask >> 4)) & 0x0F0F0F0F) % 255


@triton.jit
def cache_slot_of(row, position, tree_masks, table_starts, tables):
    """Return the block that holds a row's keys and values, and the row's slot in that block."""
    slot = position + count_bits(tl.load(tree_masks + row))
    block = tl.load(tables + tl.load(table_starts + row) + slot // SLOTS).to(tl.int64)
    return block, slot % SLOTS


@triton.jit
def rope_and_store(
    qkv,
    rotations,
    keys,
    values,
    positions,
    tree_masks,
    table_starts,
    tables,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Rotate a row's queries and keys in place, and write its keys and values to the cache, if one is given.

    Each lane has the dimensions `d` and `d + apart` of a head. They are a pair that rotates, or else two of the
    dimensions after the first ROTATED.
    """
    row = tl.program_id(0).to(tl.int64)
    HALF = SIZE // 2
    PAIRS = ROTATED // 2
    position = tl.load(positions + row)
    if position >= 0:
        head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        lane = tl.arange(0, BLOCK_D)[None, :]
        d = lane
        apart = HALF
        if ROTATED != SIZE and ROTATED != 0:
            d = tl.where(lane < PAIRS, lane, lane + PAIRS)
            apart = tl.where(lane < PAIRS, PAIRS, HALF - PAIRS)

        inside = (head < ROW_HEADS) & (lane < HALF)
        rotated = inside & (head < HEADS + KV_HEADS)
        source = qkv + (row * ROW_HEADS + head) * SIZE + d
        low = tl.load(source, inside, other=0)
        high = tl.load(source + apart, inside, other=0)
        new_low = low
        new_high = high
        if ROTATED != 0:
            rotation = rotations + position.to(tl.int64) * ROTATED + lane
            cosine = tl.load(rotation, lane < PAIRS, other=1)
            sine = tl.load(rotation + PAIRS, lane < PAIRS, other=0)
            new_low = low * cosine - high * sine
            new_high = high * cosine + low * sine
            tl.store(source, new_low, rotated)
            tl.store(source + apart, new_high, rotated)

        if keys is not None:
            block, slot = cache_slot_of(row, position, tree_masks, table_starts, tables)
            key = keys + ((block * KV_HEADS + head - HEADS) * SIZE + d) * SLOTS + slot
            is_key = rotated & (head >= HEADS)
            tl.store(key, rounded(new_low, keys), is_key)
            tl.store(key + apart * SLOTS, rounded(new_high, keys), is_key)

            value = values + ((block * KV_HEADS + head - HEADS - KV_HEADS) * SLOTS + slot) * VALUE_WIDTH + d
            is_value = inside & (head >= HEADS + KV_HEADS)
            tl.store(value, rounded(low, values), is_value)
            tl.store(value + apart, rounded(high, values), is_value)
