"""Ragged attention over the paged cache.

A program holds the queries of several rows of one sequence, for all the heads of a group, and reads the cache once for
them. The context is dealt out to STRIPES stripes, by fixed spans of positions. Each stripe has a softmax of its own,
and they are merged in order. A masked position changes no bit, so a row's result depends only on its own position.

The first SPLIT_ROWS rows of a pass get a program for each stripe, which fills the GPU even for one row. The rest of a
long prefill has a larger tile, and one program for all stripes. Both give the same bits.
"""

import triton
import triton.language as tl

from rayspec.kernels.gpu.rope import SLOTS, count_bits
from rayspec.kernels.gpu.rounding import rounded
from rayspec.kernels.gpu.rowwise import capped
from rayspec.protocol import MAX_TREE_SIZE

SKIP_BITS = tl.constexpr(MAX_TREE_SIZE)
SPAN = tl.constexpr(256)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _slots_of(wanted, position, skipped):
    """The slots in which a row at `position` sees the `wanted` positions."""
    slot = position + count_bits(skipped)
    slots = wanted
    for back in range(SKIP_BITS, 0, -1):  # each skipped slot puts off those from it on
        slots += (((skipped >> (back - 1) & 1) != 0) & (slots >= slot - back)).to(tl.int32)
    return slots


@triton.jit
def _homes(cache, slots, wanted, SHAPE: tl.constexpr):
    """The index of each slot's block and head in the cache."""
    _, _, table, kv_head = cache
    return tl.load(table + slots // SLOTS, wanted, other=0) * SHAPE.kv_heads + kv_head


@triton.jit
def _load_keys(cache, slots, wanted, SHAPE: tl.constexpr):
    d = tl.arange(0, SHAPE.block_d)[:, None]
    firsts = cache[0] + _homes(cache, slots, wanted, SHAPE).to(tl.int64) * (SHAPE.size * SLOTS) + slots % SLOTS
    return tl.load(firsts[None, :] + d * SLOTS, wanted[None, :] & (d < SHAPE.size), other=0.0)


@triton.jit
def _load_values(cache, slots, wanted, SHAPE: tl.constexpr):
    d = tl.arange(0, SHAPE.block_d)[None, :]
    firsts = cache[1] + (_homes(cache, slots, wanted, SHAPE) * SLOTS + slots % SLOTS).to(tl.int64) * SHAPE.value_width
    return tl.load(firsts[:, None] + d, wanted[:, None] & (d < SHAPE.size), other=0.0)


@triton.jit
def _no_softmax(QUERIES: tl.constexpr, BLOCK_D: tl.constexpr):
    """The state of an online softmax before its first position: the peak, the mass and the weighted values."""
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    return peak, tl.zeros_like(peak), tl.zeros((QUERIES, BLOCK_D), tl.float32)


@triton.jit
def _sum_weights(weights):
    """Sum each row's weights, which are at most one, as integers: then the order, which a tile sets, cannot matter."""
    units = (weights + 1).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * (1 / 8388608)


@triton.jit
def _scores(queries, cache, slots, wanted, scale, SHAPE: tl.constexpr):
    """The scores in powers of two: `scale` includes log2(e)."""
    scores = tl.dot(queries, _load_keys(cache, slots, wanted, SHAPE), input_precision="ieee") * scale
    if SHAPE.cap > 0:
        scores = capped(scores, SHAPE.cap * LOG2_E)
    return scores


@triton.jit
def _add_tile(scores, cache, slots, has_value, peak, mass, total, SHAPE: tl.constexpr):
    """Take one step of the online softmax. A query whose scores are all -inf keeps its bits."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    weights, kept = tl.exp2(scores - base[:, None]), tl.where(new_peak == peak, 1.0, tl.exp2(peak - base))
    mass, value = mass * kept + _sum_weights(weights), _load_values(cache, slots, has_value, SHAPE)
    return new_peak, mass, tl.dot(weights.to(value.dtype), value, total * kept[:, None], input_precision="ieee")


@triton.jit
def _merge(peak, mass, total, its_peak, its_mass, its_total):
    new_peak = tl.maximum(peak, its_peak)
    base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    kept, added = tl.where(new_peak == peak, 1.0, tl.exp2(peak - base)), tl.exp2(its_peak - base)
    return new_peak, mass * kept + its_mass * added, total * kept[:, None] + its_total * added[:, None]


@triton.jit
def _store_result(out, sinks, row, head, live, peak, mass, total, SHAPE: tl.constexpr):
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head, live, other=0.0) * LOG2_E - peak)
    d, result = tl.arange(0, SHAPE.block_d)[None, :], total * tl.div_rn(1.0, tl.where(mass == 0, 1.0, mass))[:, None]
    places = out + (row * SHAPE.heads + head).to(tl.int64)[:, None] * SHAPE.size + d
    tl.store(places, rounded(result, out), live[:, None] & (d < SHAPE.size))


@triton.jit
def _turns_before(tile, stripe, SHAPE: tl.constexpr):
    """Count a stripe's tiles that come before this tile of the context."""
    EACH: tl.constexpr = SPAN.value // SHAPE.block_kv
    rest = tile % (EACH * SHAPE.stripes) - stripe * EACH
    return tile // (EACH * SHAPE.stripes) * EACH + tl.minimum(tl.maximum(rest, 0), EACH)


@triton.jit
def _start_of(turn, stripe, SHAPE: tl.constexpr):
    """The first position in one of a stripe's tiles."""
    EACH: tl.constexpr = SPAN.value // SHAPE.block_kv
    return ((turn // EACH * SHAPE.stripes + stripe) * EACH + turn % EACH) * SHAPE.block_kv


@triton.jit
def _tile_rows(offsets, first_row, end_row, kv_head, BLOCK_Q: tl.constexpr, SHAPE: tl.constexpr):
    """Each query's row and head, and whether it is one: a tile ends with its sequence."""
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    step = tl.arange(0, BLOCK_Q) // GROUP
    live = (step < BLOCK_Q // GROUP) & (first_row + step < end_row)
    live &= tl.load(offsets + first_row + step, live, other=-1) == tl.load(offsets + first_row) + step
    return first_row + step, kv_head * GROUP + tl.arange(0, BLOCK_Q) % GROUP, live


@triton.jit
def _load_queries(qkv, keys, row, head, live, SHAPE: tl.constexpr):
    d = tl.arange(0, SHAPE.block_d)[None, :]
    places = qkv + (row.to(tl.int64) * SHAPE.row_heads + head)[:, None] * SHAPE.size + d
    return rounded(tl.load(places, live[:, None] & (d < SHAPE.size), other=0.0), keys)


@triton.jit
def _context_of(position, live, window, lowest, SHAPE: tl.constexpr):
    """Each query's first position, the end of all their positions, and the range of tiles that holds those."""
    earliest, end = tl.maximum(lowest, position + 1 - window), tl.max(position, 0) + 1
    return earliest, end, tl.min(tl.where(live, earliest, end), 0) // SHAPE.block_kv, tl.cdiv(end, SHAPE.block_kv)


@triton.jit
def _attend_chain(queries, cache, earliest, position, end, low, high, stripe, scale, SHAPE: tl.constexpr):
    """Take the softmax over a stripe's part of the tiles `low` to `high`, whose slots are their positions."""
    peak, mass, total = _no_softmax(queries.shape[0], SHAPE.block_d)
    seen_from, seen_to = tl.max(earliest, 0), tl.min(tl.where(position < 0, end, position), 0)  # by all the queries
    # The blocks before this position may have gone to another request, whose values could be NaN.
    lowest = tl.min(tl.where(position < 0, end, earliest), 0)
    for turn in range(_turns_before(low, stripe, SHAPE), _turns_before(high, stripe, SHAPE)):
        start = _start_of(turn, stripe, SHAPE)
        p = start + tl.arange(0, SHAPE.block_kv)
        # Whole blocks of keys are loaded, which keeps the loads wide. The scores of stale ones are replaced.
        scores = _scores(queries, cache, p, p // SLOTS * SLOTS < end, scale, SHAPE)
        if SHAPE.masks_every_tile or (start < seen_from) | (start + SHAPE.block_kv - 1 > seen_to):
            visible = (p[None, :] <= position[:, None]) & (p[None, :] >= earliest[:, None])
            scores = tl.where(visible, scores, -float("inf"))
        peak, mass, total = _add_tile(scores, cache, p, (p < end) & (p >= lowest), peak, mass, total, SHAPE)
    return peak, mass, total


@triton.jit
def _split_end(offsets, rows, SPLIT_ROWS: tl.constexpr):
    """The end of the last sequence that lies wholly in the first SPLIT_ROWS rows."""
    return tl.minimum(rows, SPLIT_ROWS - tl.load(offsets + SPLIT_ROWS, rows > SPLIT_ROWS, other=0))


@triton.jit(do_not_specialize=["rows", "window", "lowest"])
def attend_split(
    qkv,
    keys,
    values,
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
    kv_head, end_row, every = tl.program_id(1), _split_end(offsets, rows, SPLIT_ROWS), tl.arange(0, SPLIT_ROWS)
    firsts = tl.load(positions + every, every < end_row, other=-1)
    leads = (firsts >= 0) & (tl.load(offsets + every, every < end_row, other=0) % TILE_ROWS == 0)
    reach = firsts + count_bits(tl.load(tree_masks + every, every < end_row, other=0)) + TILE_ROWS
    pieces = tl.where(leads, tl.minimum(SHAPE.stripes, tl.cdiv(reach, SPAN)), 0)
    ends = tl.cumsum(pieces, 0)
    for piece in range(tl.program_id(0), tl.max(ends, 0), tl.num_programs(0)):
        first_row = tl.sum((ends <= piece).to(tl.int32), 0)
        stripe = piece - tl.max(tl.where(ends <= piece, ends, 0), 0)
        row, head, live = _tile_rows(offsets, first_row, end_row, kv_head, BLOCK_Q, SHAPE)
        position, queries = tl.load(positions + row, live, other=-1), _load_queries(qkv, keys, row, head, live, SHAPE)
        earliest, end, low, high = _context_of(position, live, window, lowest, SHAPE)
        forked = high  # the tiles from here on may hold a tree's branches
        if tl.max(tl.load(tree_masks + row, live, other=0), 0) > 0:
            first_slot = tl.load(positions + first_row) + count_bits(tl.load(tree_masks + first_row))
            forked = tl.maximum(low, tl.minimum(high, (first_slot - SKIP_BITS) // SHAPE.block_kv))
        cache = keys, values, tables + tl.load(table_starts + first_row), kv_head
        peak, mass, total = _attend_chain(queries, cache, earliest, position, end, low, forked, stripe, scale, SHAPE)
        for turn in range(_turns_before(forked, stripe, SHAPE), _turns_before(high, stripe, SHAPE)):
            # Each row has the tile to itself, with its ancestors at their positions.
            for own_row in tl.range(first_row, tl.max(tl.where(live, row, 0), 0) + 1, num_stages=1):
                p, own = _start_of(turn, stripe, SHAPE) + tl.arange(0, SHAPE.block_kv), tl.load(positions + own_row)
                slots = _slots_of(p, own, tl.load(tree_masks + own_row))
                present = (p <= own) & (p >= lowest) & (p > own - window)
                visible = (row == own_row)[:, None] & present[None, :] & (p[None, :] >= earliest[:, None])
                scores = tl.where(visible, _scores(queries, cache, slots, present, scale, SHAPE), -float("inf"))
                peak, mass, total = _add_tile(scores, cache, slots, present, peak, mass, total, SHAPE)
        place, d = (row * SHAPE.heads + head) * SHAPE.stripes + stripe, tl.arange(0, SHAPE.block_d)[None, :]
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
    row, head = tl.program_id(0), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    if row < _split_end(offsets, rows, SPLIT_ROWS):
        d, real = tl.arange(0, SHAPE.block_d)[None, :], head < SHAPE.heads
        peak, mass, total = _no_softmax(BLOCK_H, SHAPE.block_d)
        for stripe in tl.range(tl.minimum(SHAPE.stripes, (tl.load(positions + row) + SPAN) // SPAN), num_stages=4):
            place = (row * SHAPE.heads + head) * SHAPE.stripes + stripe
            its_peak = tl.load(statistics + 2 * place, real, other=0.0)
            its_mass = tl.load(statistics + 2 * place + 1, real, other=0.0)
            its_total = tl.load(partials + place[:, None] * SHAPE.size + d, real[:, None] & (d < SHAPE.size), other=0.0)
            peak, mass, total = _merge(peak, mass, total, its_peak, its_mass, its_total)
        _store_result(out, sinks, row, head, real, peak, mass, total, SHAPE)


@triton.jit(do_not_specialize=["rows", "window", "lowest"])
def attend_prefill(
    qkv,
    keys,
    values,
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
    kv_head, start = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE_ROWS
    first_row, end_row = tl.maximum(start, _split_end(offsets, rows, SPLIT_ROWS)), tl.minimum(start + TILE_ROWS, rows)
    while first_row < end_row:
        row, head, live = _tile_rows(offsets, first_row, end_row, kv_head, BLOCK_Q, SHAPE)
        position, queries = tl.load(positions + row, live, other=-1), _load_queries(qkv, keys, row, head, live, SHAPE)
        earliest, end, low, high = _context_of(position, live, window, lowest, SHAPE)
        cache = keys, values, tables + tl.load(table_starts + first_row), kv_head
        next_row = tl.max(tl.where(live, row, 0), 0) + 1
        peak, mass, total = _no_softmax(BLOCK_Q, SHAPE.block_d)
        for stripe in range(tl.minimum(SHAPE.stripes, tl.cdiv(end, SPAN))):
            its_peak, its_mass, its_total = _attend_chain(
                queries, cache, earliest, position, end, low, high, stripe, scale, SHAPE
            )
            peak, mass, total = _merge(peak, mass, total, its_peak, its_mass, its_total)
        _store_result(out, sinks, row, head, live, peak, mass, total, SHAPE)
        first_row = next_row
