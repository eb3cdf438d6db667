"""Ragged attention over the paged cache.

A program holds the queries of several rows of one sequence, for all the heads of a group, and reads the cache once for
them. The context is dealt out to STRIPES stripes, by fixed spans of positions. Each stripe has a softmax of its own,
and they are merged in order. A masked position changes no bit, so a row's result depends only on its own position.

The first SPLIT_ROWS rows of a pass get a program for each stripe, which fills the GPU even for one row. The rest of a
long prefill has a larger tile, and one program for all stripes. Both give the same bits.

The codes of an int8 cache are scaled as they are loaded, and are then multiplied as float16.
"""

import triton
import triton.language as tl

from rayspec.kernels.gpu.rope import SLOTS, count_bits
from rayspec.kernels.gpu.rounding import rounded, saturated
from rayspec.kernels.gpu.rowwise import capped
from rayspec.protocol import MAX_TREE_SIZE

TREE_MASK_BITS = tl.constexpr(MAX_TREE_SIZE)
# A stripe has this many consecutive positions, and then the next stripe has as many.
SPAN = tl.constexpr(256)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _slots_of(wanted_positions, position, tree_mask):
    """Return the slots in which a tree's row at `position` sees the wanted positions."""
    own_slot = position + count_bits(tree_mask)
    slots = wanted_positions
    # Each hidden slot moves the positions from that slot on to the next slot.
    for back in range(TREE_MASK_BITS, 0, -1):
        is_hidden = (tree_mask >> (back - 1) & 1) != 0
        slots += (is_hidden & (slots >= own_slot - back)).to(tl.int32)
    return slots


@triton.jit
def _head_blocks(cache, slots, wanted, SHAPE: tl.constexpr):
    """Return each slot's index into the cache's first two dimensions, which are blocks and KV heads.

    `cache` has the keys, the values, their scales, the sequence's block table and the KV head.
    """
    _, _, _, _, table, kv_head = cache
    return tl.load(table + slots // SLOTS, wanted, other=0) * SHAPE.kv_heads + kv_head


@triton.jit
def _load_scales(scales, head_blocks, slots, wanted):
    return tl.load(scales + head_blocks.to(tl.int64) * SLOTS + slots % SLOTS, wanted, other=0.0)


@triton.jit
def _load_keys(cache, slots, wanted, SHAPE: tl.constexpr):
    d = tl.arange(0, SHAPE.block_d)[:, None]
    keys, _, key_scales, _, _, _ = cache
    head_blocks = _head_blocks(cache, slots, wanted, SHAPE)
    starts = keys + head_blocks.to(tl.int64) * (SHAPE.size * SLOTS) + slots % SLOTS
    tile = tl.load(starts[None, :] + d * SLOTS, wanted[None, :] & (d < SHAPE.size), other=0.0)
    if SHAPE.is_quantized:
        tile = saturated(tile * _load_scales(key_scales, head_blocks, slots, wanted)[None, :])
    return tile


@triton.jit
def _load_values(cache, slots, wanted, SHAPE: tl.constexpr):
    d = tl.arange(0, SHAPE.block_d)[None, :]
    _, values, _, value_scales, _, _ = cache
    head_blocks = _head_blocks(cache, slots, wanted, SHAPE)
    starts = values + (head_blocks * SLOTS + slots % SLOTS).to(tl.int64) * SHAPE.value_width
    tile = tl.load(starts[:, None] + d, wanted[:, None] & (d < SHAPE.size), other=0.0)
    if SHAPE.is_quantized:
        tile = saturated(tile * _load_scales(value_scales, head_blocks, slots, wanted)[:, None])
    return tile


@triton.jit
def _empty_softmax(QUERIES: tl.constexpr, BLOCK_D: tl.constexpr):
    """Return the state of an online softmax before its first position: the peak, the mass and the weighted values."""
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    return peak, tl.zeros_like(peak), tl.zeros((QUERIES, BLOCK_D), tl.float32)


@triton.jit
def _sum_weights(weights):
    """Sum each row's weights as integers, so that the order of the sum, which depends on the tile, cannot matter."""
    # A weight is at most one. So the mantissa of one plus the weight is the weight in units of 2 ** -23.
    units = (weights + 1).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * (1 / 8388608)


@triton.jit
def _scores(queries, cache, slots, wanted, scale, SHAPE: tl.constexpr):
    """Return the scores as powers of two. `scale` includes the factor log2(e)."""
    scores = tl.dot(queries, _load_keys(cache, slots, wanted, SHAPE), input_precision="ieee") * scale
    if SHAPE.cap > 0:
        scores = capped(scores, SHAPE.cap * LOG2_E)
    return scores


@triton.jit
def _add_tile(scores, cache, slots, has_value, peak, mass, total, SHAPE: tl.constexpr):
    """Take one step of the online softmax. A query whose scores are all -inf keeps its bits."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    weights = tl.exp2(scores - base[:, None])
    kept = tl.where(new_peak == peak, 1.0, tl.exp2(peak - base))
    mass = mass * kept + _sum_weights(weights)
    value = _load_values(cache, slots, has_value, SHAPE)
    return new_peak, mass, tl.dot(weights.to(value.dtype), value, total * kept[:, None], input_precision="ieee")


@triton.jit
def _merge(peak, mass, total, other_peak, other_mass, other_total):
    """Merge the states of two online softmaxes."""
    new_peak = tl.maximum(peak, other_peak)
    base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    kept = tl.where(new_peak == peak, 1.0, tl.exp2(peak - base))
    added = tl.exp2(other_peak - base)
    return new_peak, mass * kept + other_mass * added, total * kept[:, None] + other_total * added[:, None]


@triton.jit
def _store_result(out, sinks, row, head, live, peak, mass, total, SHAPE: tl.constexpr):
    """Finish a softmax, and store the weighted mean of the values."""
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head, live, other=0.0) * LOG2_E - peak)
    d = tl.arange(0, SHAPE.block_d)[None, :]
    result = total * tl.div_rn(1.0, tl.where(mass == 0, 1.0, mass))[:, None]
    places = out + (row * SHAPE.heads + head).to(tl.int64)[:, None] * SHAPE.size + d
    tl.store(places, rounded(result, out), live[:, None] & (d < SHAPE.size))


@triton.jit
def _tiles_before(tile, stripe, SHAPE: tl.constexpr):
    """Count a stripe's tiles that come before this tile of the context."""
    TILES_PER_SPAN: tl.constexpr = SPAN.value // SHAPE.block_kv
    rest = tile % (TILES_PER_SPAN * SHAPE.stripes) - stripe * TILES_PER_SPAN
    return tile // (TILES_PER_SPAN * SHAPE.stripes) * TILES_PER_SPAN + tl.minimum(tl.maximum(rest, 0), TILES_PER_SPAN)


@triton.jit
def _start_of(turn, stripe, SHAPE: tl.constexpr):
    """Return the first position of a stripe's tile. `turn` counts only that stripe's tiles."""
    TILES_PER_SPAN: tl.constexpr = SPAN.value // SHAPE.block_kv
    span = turn // TILES_PER_SPAN * SHAPE.stripes + stripe
    return (span * TILES_PER_SPAN + turn % TILES_PER_SPAN) * SHAPE.block_kv


@triton.jit
def _tile_rows(offsets, first_row, end_row, kv_head, BLOCK_Q: tl.constexpr, SHAPE: tl.constexpr):
    """Return each query's row and head, and whether the query is live. The queries past the sequence's end are not."""
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    step = tl.arange(0, BLOCK_Q) // GROUP
    live = (step < BLOCK_Q // GROUP) & (first_row + step < end_row)
    live &= tl.load(offsets + first_row + step, live, other=-1) == tl.load(offsets + first_row) + step
    return first_row + step, kv_head * GROUP + tl.arange(0, BLOCK_Q) % GROUP, live


@triton.jit
def _load_queries(qkv, keys, row, head, live, SHAPE: tl.constexpr):
    d = tl.arange(0, SHAPE.block_d)[None, :]
    places = qkv + (row.to(tl.int64) * SHAPE.row_heads + head)[:, None] * SHAPE.size + d
    queries = tl.load(places, live[:, None] & (d < SHAPE.size), other=0.0)
    if SHAPE.is_quantized:
        queries = saturated(queries)
    else:
        queries = rounded(queries, keys)
    return queries


@triton.jit
def _context_of(position, live, window, lowest, SHAPE: tl.constexpr):
    """Return each query's earliest visible position, the end of all visible positions, and the range of their tiles."""
    earliest = tl.maximum(lowest, position + 1 - window)
    end = tl.max(position, 0) + 1
    first_tile = tl.min(tl.where(live, earliest, end), 0) // SHAPE.block_kv
    end_tile = tl.cdiv(end, SHAPE.block_kv)
    return earliest, end, first_tile, end_tile


@triton.jit
def _attend_chain(queries, cache, earliest, position, end, low, high, stripe, scale, SHAPE: tl.constexpr):
    """Take the softmax over a stripe's part of the tiles `low` to `high`, whose slots are their positions."""
    peak, mass, total = _empty_softmax(queries.shape[0], SHAPE.block_d)

    # All the queries see the positions from `seen_from` to `seen_to`.
    seen_from = tl.max(earliest, 0)
    seen_to = tl.min(tl.where(position < 0, end, position), 0)
    # The blocks before this position may have gone to another request, whose values could be NaN.
    lowest = tl.min(tl.where(position < 0, end, earliest), 0)

    for turn in range(_tiles_before(low, stripe, SHAPE), _tiles_before(high, stripe, SHAPE)):
        start = _start_of(turn, stripe, SHAPE)
        p = start + tl.arange(0, SHAPE.block_kv)
        # Whole blocks of keys are loaded, which keeps the loads wide. The scores of stale keys are replaced.
        scores = _scores(queries, cache, p, p // SLOTS * SLOTS < end, scale, SHAPE)
        if SHAPE.masks_every_tile or (start < seen_from) | (start + SHAPE.block_kv - 1 > seen_to):
            visible = (p[None, :] <= position[:, None]) & (p[None, :] >= earliest[:, None])
            scores = tl.where(visible, scores, -float("inf"))
        peak, mass, total = _add_tile(scores, cache, p, (p < end) & (p >= lowest), peak, mass, total, SHAPE)
    return peak, mass, total


@triton.jit
def _split_end(offsets, rows, SPLIT_ROWS: tl.constexpr):
    """Return the end of the last sequence that lies wholly in the first SPLIT_ROWS rows."""
    return tl.minimum(rows, SPLIT_ROWS - tl.load(offsets + SPLIT_ROWS, rows > SPLIT_ROWS, other=0))


@triton.jit(do_not_specialize=["rows", "window", "lowest"])
def attend_split(
    qkv,
    keys,
    values,
    key_scales,
    value_scales,
    positions,
    tree_masks,
    table_starts,
    offsets,
    tables,
    partials,
    statistics,
    rows,
    window,
    lowest,
    scale,
    SHAPE: tl.constexpr,
    SPLIT_ROWS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
):
    """Compute each tile of queries' attention over each stripe of its context, for `join_stripes` to merge.

    Every program numbers those pieces of work in the same way, and takes its share. So the grid needs no host data.
    """
    TILE_ROWS: tl.constexpr = BLOCK_Q // (SHAPE.heads // SHAPE.kv_heads)
    kv_head = tl.program_id(1)
    end_row = _split_end(offsets, rows, SPLIT_ROWS)
    all_rows = tl.arange(0, SPLIT_ROWS)

    # A tile of queries starts at every TILE_ROWS rows of a sequence, and has a piece of work for each of its stripes.
    row_positions = tl.load(positions + all_rows, all_rows < end_row, other=-1)
    starts_tile = (row_positions >= 0) & (tl.load(offsets + all_rows, all_rows < end_row, other=0) % TILE_ROWS == 0)
    num_slots = row_positions + count_bits(tl.load(tree_masks + all_rows, all_rows < end_row, other=0)) + TILE_ROWS
    pieces = tl.where(starts_tile, tl.minimum(SHAPE.stripes, tl.cdiv(num_slots, SPAN)), 0)
    ends = tl.cumsum(pieces, 0)

    for piece in range(tl.program_id(0), tl.max(ends, 0), tl.num_programs(0)):
        first_row = tl.sum((ends <= piece).to(tl.int32), 0)
        stripe = piece - tl.max(tl.where(ends <= piece, ends, 0), 0)
        row, head, live = _tile_rows(offsets, first_row, end_row, kv_head, BLOCK_Q, SHAPE)
        position = tl.load(positions + row, live, other=-1)
        queries = _load_queries(qkv, keys, row, head, live, SHAPE)
        earliest, end, low, high = _context_of(position, live, window, lowest, SHAPE)

        # The tiles from `forked` on may hold a tree's branches. The tiles before that are a plain chain.
        forked = high
        if tl.max(tl.load(tree_masks + row, live, other=0), 0) > 0:
            first_slot = tl.load(positions + first_row) + count_bits(tl.load(tree_masks + first_row))
            forked = tl.maximum(low, tl.minimum(high, (first_slot - TREE_MASK_BITS) // SHAPE.block_kv))
        cache = keys, values, key_scales, value_scales, tables + tl.load(table_starts + first_row), kv_head
        peak, mass, total = _attend_chain(queries, cache, earliest, position, end, low, forked, stripe, scale, SHAPE)

        for turn in range(_tiles_before(forked, stripe, SHAPE), _tiles_before(high, stripe, SHAPE)):
            # Each row has the tile to itself, with its ancestors at their positions.
            for own_row in tl.range(first_row, tl.max(tl.where(live, row, 0), 0) + 1, num_stages=1):
                p = _start_of(turn, stripe, SHAPE) + tl.arange(0, SHAPE.block_kv)
                own = tl.load(positions + own_row)
                slots = _slots_of(p, own, tl.load(tree_masks + own_row))
                present = (p <= own) & (p >= lowest) & (p > own - window)
                visible = (row == own_row)[:, None] & present[None, :] & (p[None, :] >= earliest[:, None])
                scores = tl.where(visible, _scores(queries, cache, slots, present, scale, SHAPE), -float("inf"))
                peak, mass, total = _add_tile(scores, cache, slots, present, peak, mass, total, SHAPE)

        place = (row * SHAPE.heads + head) * SHAPE.stripes + stripe
        d = tl.arange(0, SHAPE.block_d)[None, :]
        tl.store(partials + place[:, None] * SHAPE.size + d, total, live[:, None] & (d < SHAPE.size))
        tl.store(statistics + 2 * place, peak, live)
        tl.store(statistics + 2 * place + 1, mass, live)


@triton.jit(do_not_specialize=["rows"])
def join_stripes(
    partials,
    statistics,
    positions,
    offsets,
    sinks,
    out,
    rows,
    SHAPE: tl.constexpr,
    SPLIT_ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    """Merge the stripes that `attend_split` has computed, in order."""
    row = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    if row < _split_end(offsets, rows, SPLIT_ROWS):
        d = tl.arange(0, SHAPE.block_d)[None, :]
        real = head < SHAPE.heads
        peak, mass, total = _empty_softmax(BLOCK_H, SHAPE.block_d)
        for stripe in tl.range(tl.minimum(SHAPE.stripes, (tl.load(positions + row) + SPAN) // SPAN), num_stages=4):
            place = (row * SHAPE.heads + head) * SHAPE.stripes + stripe
            other_peak = tl.load(statistics + 2 * place, real, other=0.0)
            other_mass = tl.load(statistics + 2 * place + 1, real, other=0.0)
            other_total = tl.load(
                partials + place[:, None] * SHAPE.size + d, real[:, None] & (d < SHAPE.size), other=0.0
            )
            peak, mass, total = _merge(peak, mass, total, other_peak, other_mass, other_total)
        _store_result(out, sinks, row, head, real, peak, mass, total, SHAPE)


@triton.jit(do_not_specialize=["rows", "window", "lowest"])
def attend_prefill(
    qkv,
    keys,
    values,
    key_scales,
    value_scales,
    positions,
    table_starts,
    offsets,
    tables,
    sinks,
    out,
    rows,
    window,
    lowest,
    scale,
    SHAPE: tl.constexpr,
    SPLIT_ROWS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
):
    """Compute the attention of the rows that `attend_split` leaves. None of them may be in a tree.

    A program takes a fixed range of rows, one sequence at a time. The last rows, which have most to read, start first.
    """
    TILE_ROWS: tl.constexpr = BLOCK_Q // (SHAPE.heads // SHAPE.kv_heads)
    kv_head = tl.program_id(0)
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE_ROWS
    first_row = tl.maximum(start, _split_end(offsets, rows, SPLIT_ROWS))
    end_row = tl.minimum(start + TILE_ROWS, rows)
    while first_row < end_row:
        row, head, live = _tile_rows(offsets, first_row, end_row, kv_head, BLOCK_Q, SHAPE)
        position = tl.load(positions + row, live, other=-1)
        queries = _load_queries(qkv, keys, row, head, live, SHAPE)
        earliest, end, low, high = _context_of(position, live, window, lowest, SHAPE)
        cache = keys, values, key_scales, value_scales, tables + tl.load(table_starts + first_row), kv_head
        next_row = tl.max(tl.where(live, row, 0), 0) + 1

        peak, mass, total = _empty_softmax(BLOCK_Q, SHAPE.block_d)
        for stripe in range(tl.minimum(SHAPE.stripes, tl.cdiv(end, SPAN))):
            other_peak, other_mass, other_total = _attend_chain(
                queries, cache, earliest, position, end, low, high, stripe, scale, SHAPE
            )
            peak, mass, total = _merge(peak, mass, total, other_peak, other_mass, other_total)
        _store_result(out, sinks, row, head, live, peak, mass, total, SHAPE)
        first_row = next_row
