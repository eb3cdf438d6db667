"""Rotary embedding with the KV write, and ragged attention over the paged cache.

One kernel serves prefill, decoding and verification: a program holds the queries of several rows of one sequence,
for all the heads of a group, and reads the cache once for them. A long context is split among STRIPES programs,
which take turns by fixed spans of positions. A masked position changes no bit, so a row's result depends only on
its own position.
"""

import triton
import triton.language as tl

from rayspec.protocol import BLOCK_SIZE, MAX_TREE_SIZE

SLOTS = tl.constexpr(BLOCK_SIZE)
SKIP_BITS = tl.constexpr(MAX_TREE_SIZE)


@triton.jit
def _narrowed(values, cache):
    if cache.dtype.element_ty == tl.float16:
        values = tl.minimum(tl.maximum(values, -65504.0), 65504.0)
    return values.to(cache.dtype.element_ty)


@triton.jit
def _count_bits(mask):
    mask -= mask >> 1 & 0x55555555
    mask = (mask & 0x33333333) + (mask >> 2 & 0x33333333)
    return ((mask + (mask >> 4)) & 0x0F0F0F0F) % 255


@triton.jit
def rope_and_store(
    qkv,
    rotations,
    keys,
    values,
    positions,
    skips,
    table_starts,
    tables,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    row, HALF = tl.program_id(0).to(tl.int64), SIZE // 2
    position = tl.load(positions + row)
    if position >= 0:
        head, d = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
        inside = (head < HEADS + 2 * KV_HEADS) & (d < HALF)
        rotated, source = inside & (head < HEADS + KV_HEADS), qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + d
        low, high = tl.load(source, inside, other=0), tl.load(source + HALF, inside, other=0)
        rotation = rotations + position.to(tl.int64) * SIZE + d
        cosine, sine = tl.load(rotation, d < HALF, other=0), tl.load(rotation + HALF, d < HALF, other=0)
        new_low, new_high = low * cosine - high * sine, high * cosine + low * sine
        tl.store(source, new_low, rotated)
        tl.store(source + HALF, new_high, rotated)

        own = position + _count_bits(tl.load(skips + row))
        block, slot = tl.load(tables + tl.load(table_starts + row) + own // SLOTS).to(tl.int64), own % SLOTS
        key, is_key = keys + ((block * KV_HEADS + head - HEADS) * SIZE + d) * SLOTS + slot, rotated & (head >= HEADS)
        tl.store(key, _narrowed(new_low, keys), is_key)
        tl.store(key + HALF * SLOTS, _narrowed(new_high, keys), is_key)
        value = values + ((block * KV_HEADS + head - HEADS - KV_HEADS) * SLOTS + slot) * VALUE_WIDTH + d
        is_value = inside & (head >= HEADS + KV_HEADS)
        tl.store(value, _narrowed(low, values), is_value)
        tl.store(value + HALF, _narrowed(high, values), is_value)


@triton.jit
def _slots_of(wanted, position, skipped):
    """The slots in which a row at `position` sees the `wanted` positions."""
    slot = position + _count_bits(skipped)
    slots = wanted
    for back in range(SKIP_BITS, 0, -1):  # each skipped slot puts off those from it on
        slots += (((skipped >> (back - 1) & 1) != 0) & (slots >= slot - back)).to(tl.int32)
    return slots


@triton.jit
def _load_tile(
    keys,
    values,
    table,
    slots,
    has_key,
    has_value,
    kv_head,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    d, home = tl.arange(0, BLOCK_D), tl.load(table + slots // SLOTS, has_key, other=0).to(tl.int64) * KV_HEADS + kv_head
    key = keys + (home[None, :] * SIZE + d[:, None]) * SLOTS + (slots % SLOTS)[None, :]
    value = values + (home * SLOTS + slots % SLOTS)[:, None] * VALUE_WIDTH + d[None, :]
    return (
        tl.load(key, has_key[None, :] & (d < SIZE)[:, None], other=0),
        tl.load(value, has_value[:, None] & (d < SIZE)[None, :], other=0),
    )


@triton.jit
def _add_tile(queries, key, value, visible, scale, peak, mass, total):
    """Take one step of the online softmax. A query that sees none of the tile keeps its bits."""
    scores = tl.where(visible, tl.dot(queries, key, input_precision="ieee") * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    weights, kept = tl.exp(scores - base[:, None]), tl.where(new_peak == peak, 1.0, tl.exp(peak - base))
    total = tl.dot(weights.to(value.dtype), value, total * kept[:, None], input_precision="ieee")
    return new_peak, mass * kept + tl.sum(weights, 1), total


@triton.jit(do_not_specialize=["rows", "window", "lowest"])
def attend_stripe(
    qkv,
    keys,
    values,
    positions,
    skips,
    table_starts,
    offsets,
    tables,
    partials,
    statistics,
    rows,
    window,
    lowest,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPAN: tl.constexpr,
    STRIPES: tl.constexpr,
):
    """Compute a tile of queries' attention over one stripe of the context, for `join_stripes` to combine.

    There is a program for every row, and only those of a tile's first row work. So the grid needs no host data.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILE_ROWS: tl.constexpr = BLOCK_Q // GROUP
    first_row, kv_head, stripe = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    offset, first = tl.load(offsets + first_row), tl.load(positions + first_row)
    first_slot = first + _count_bits(tl.load(skips + first_row))
    if (offset % TILE_ROWS == 0) & (first >= 0) & (stripe * SPAN < first_slot + TILE_ROWS):
        step, d = tl.arange(0, BLOCK_Q) // GROUP, tl.arange(0, BLOCK_D)
        row, head = (first_row + step).to(tl.int64), kv_head * GROUP + tl.arange(0, BLOCK_Q) % GROUP
        live = (step < TILE_ROWS) & (row < rows)
        live = live & (tl.load(offsets + row, live, other=-1) == offset + step)
        position, skipped = tl.load(positions + row, live, other=-1), tl.load(skips + row, live, other=0)
        earliest, end = tl.maximum(lowest, position + 1 - window), tl.max(position, 0) + 1
        begin = tl.min(tl.where(live, earliest, end), 0) // BLOCK_KV
        table, held = tables + tl.load(table_starts + first_row), live[:, None] & (d < SIZE)[None, :]
        queries = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + d[None, :], held, other=0)
        queries = _narrowed(queries, keys)
        # The tiles from `forked` on may hold a tree's branches.
        forked = tl.where(
            tl.max(skipped, 0) > 0, tl.maximum(0, first_slot - SKIP_BITS) // BLOCK_KV, tl.cdiv(end, BLOCK_KV)
        )
        live_rows = tl.max(tl.where(live, step, 0), 0) + 1

        peak, mass = tl.full((BLOCK_Q,), -float("inf"), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
        total = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
        for span in range(stripe * SPAN, end, STRIPES * SPAN):
            low, high = tl.maximum(span // BLOCK_KV, begin), tl.cdiv(tl.minimum(span + SPAN, end), BLOCK_KV)
            for tile in range(low, tl.minimum(high, forked)):
                p = tile * BLOCK_KV + tl.arange(0, BLOCK_KV)
                visible = (p[None, :] <= position[:, None]) & (p[None, :] >= earliest[:, None])
                # Whole blocks of keys are loaded, which keeps the loads wide. The scores of stale ones are replaced.
                allotted, written = p // SLOTS * SLOTS < end, (p < end) & (p >= lowest)
                key, value = _load_tile(
                    keys, values, table, p, allotted, written, kv_head, KV_HEADS, SIZE, VALUE_WIDTH, BLOCK_D
                )
                peak, mass, total = _add_tile(queries, key, value, visible, scale, peak, mass, total)
            for tile in range(tl.maximum(low, forked), high):
                for turn in range(live_rows):  # each row has the tile to itself, with its ancestors at their positions
                    p, own = tile * BLOCK_KV + tl.arange(0, BLOCK_KV), tl.load(positions + first_row + turn)
                    slots, present = _slots_of(p, own, tl.load(skips + first_row + turn)), (p <= own) & (p >= lowest)
                    visible = (step == turn)[:, None] & present[None, :] & (p[None, :] >= earliest[:, None])
                    key, value = _load_tile(
                        keys, values, table, slots, present, present, kv_head, KV_HEADS, SIZE, VALUE_WIDTH, BLOCK_D
                    )
                    peak, mass, total = _add_tile(queries, key, value, visible, scale, peak, mass, total)
        place = (row * HEADS + head) * STRIPES + stripe
        tl.store(partials + place[:, None] * SIZE + d[None, :], total, held)
        tl.store(statistics + 2 * place, peak, live)
        tl.store(statistics + 2 * place + 1, mass, live)


@triton.jit
def join_stripes(
    partials,
    statistics,
    positions,
    out,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPAN: tl.constexpr,
    STRIPES: tl.constexpr,
):
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    d, position, real = tl.arange(0, BLOCK_D), tl.load(positions + row), head < HEADS
    inside = real[:, None] & (d < SIZE)[None, :]
    peak, mass = tl.full((BLOCK_H,), -float("inf"), tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    total = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    for stripe in range(tl.minimum(STRIPES, (position + SPAN) // SPAN)):
        place = (row * HEADS + head) * STRIPES + stripe
        its_peak = tl.load(statistics + 2 * place, real, other=0)
        new_peak = tl.maximum(peak, its_peak)
        base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        kept, added = tl.exp(peak - base), tl.exp(its_peak - base)
        total = (
            total * kept[:, None]
            + tl.load(partials + place[:, None] * SIZE + d[None, :], inside, other=0) * added[:, None]
        )
        peak, mass = new_peak, mass * kept + tl.load(statistics + 2 * place + 1, real, other=0) * added
    tl.store(
        out + (row * HEADS + head)[:, None] * SIZE + d[None, :], total / tl.where(mass > 0, mass, 1.0)[:, None], inside
    )
