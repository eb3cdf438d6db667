"""The gated delta rule, a position at a time. See `Kernels.delta_rule` and `RecurrentState`.

Each kernel has one variant for a model, and replayed rows go through the same loop as new ones. So a row's bits depend
on neither the batch nor the chunks. SHAPE is a `DeltaShape`.
"""

import triton
import triton.language as tl

from rayspec.protocol import CONVOLUTION_WIDTH, RECENT_ROWS

TAPS, RECENT = tl.constexpr(CONVOLUTION_WIDTH), tl.constexpr(RECENT_ROWS)


@triton.jit
def prepare_rows(
    qkv,
    gates,
    taps,
    rates,
    biases,
    inputs,
    positions,
    offsets,
    table_starts,
    tables,
    rows,
    stride,
    SHAPE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Convolve some heads of a row, and normalise the queries and keys among them."""
    KEYS: tl.constexpr = 2 * SHAPE.key_heads
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    position, offset = tl.load(positions + row), tl.load(offsets + row)
    if position >= 0:
        page, d = tl.load(tables + tl.load(table_starts + row)).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
        is_key, is_value = head < KEYS, (head >= KEYS) & (head < KEYS + SHAPE.heads)
        first = tl.where(is_key, head * SHAPE.key_size, KEYS * SHAPE.key_size + (head - KEYS) * SHAPE.value_size)
        inside = (is_key[:, None] & (d < SHAPE.key_size)) | (is_value[:, None] & (d < SHAPE.value_size))
        channel, total = first[:, None] + d, tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
        for back in tl.static_range(TAPS):
            recent = inputs + (page * RECENT + (position + RECENT - back) % RECENT) * SHAPE.channels
            source = tl.where(back <= offset, qkv + (row - back) * stride, recent)
            x = tl.load(source + channel, inside & (back <= position), other=0.0)
            total += x * tl.load(taps + (TAPS - 1 - back) * SHAPE.channels + channel, inside, other=0.0)
        total *= tl.sigmoid(total)
        scale, own = tl.where(is_key, tl.rsqrt(tl.sum(total * total, 1) + 1e-6), 1.0), rows + row * SHAPE.width
        tl.store(own + channel, total * scale[:, None], inside)

        head -= KEYS
        step = tl.sigmoid(tl.load(gates + 2 * row * SHAPE.heads + head, is_value, other=0.0))
        x = tl.load(gates + (2 * row + 1) * SHAPE.heads + head, is_value, other=0.0)
        x += tl.load(biases + head, is_value, other=0.0)
        small = tl.exp(-tl.abs(x))  # the logarithm of one more than it would lose its digits
        soft = tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        tl.store(own + SHAPE.channels + head, step, is_value)
        decay = tl.exp(tl.load(rates + head, is_value, other=0.0) * soft)
        tl.store(own + SHAPE.channels + SHAPE.heads + head, decay, is_value)


@triton.jit
def _load_row(rows, recent, position, start, end, head, i, column, SHAPE: tl.constexpr):
    """Load a head's query, key, value, step size and decay at a position, from the pass's rows or the recent ones."""
    KEYS: tl.constexpr = SHAPE.key_heads * SHAPE.key_size
    position = tl.minimum(position, end - 1)
    own = tl.where(position < start, recent + position % RECENT * SHAPE.width, rows + (position - start) * SHAPE.width)
    query = own + head // (SHAPE.heads // SHAPE.key_heads) * SHAPE.key_size + i
    return (
        tl.load(query, i < SHAPE.key_size, other=0.0),
        tl.load(query + KEYS, i < SHAPE.key_size, other=0.0),
        tl.load(own + 2 * KEYS + head * SHAPE.value_size + column, column < SHAPE.value_size, other=0.0),
        tl.load(own + SHAPE.channels + head),
        tl.load(own + SHAPE.channels + SHAPE.heads + head),
    )


@triton.jit(do_not_specialize=["count"])
def recur(
    rows,
    matrices,
    recent,
    settled,
    positions,
    offsets,
    table_starts,
    tables,
    out,
    count,
    scale,
    SHAPE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Take some columns of a head's matrix through a sequence. The grid's last axis shares out the sequences."""
    head, i, column = tl.program_id(1), tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = (i < SHAPE.key_size)[:, None] & (column < SHAPE.value_size)[None, :]
    for first in range(tl.program_id(2), count, tl.num_programs(2)):
        start = tl.load(positions + first)
        if (start >= 0) & (tl.load(offsets + first) == 0):
            table = tables + tl.load(table_starts + first)
            page, settle, end = tl.load(table).to(tl.int64), tl.load(table + 1), tl.load(table + 2)
            stored = matrices + ((page * SHAPE.heads + head) * SHAPE.key_size + i[:, None]) * SHAPE.value_size
            matrix = tl.load(stored + column[None, :], inside & (start > 0), other=0.0)
            base = tl.load(settled + page, start > 0, other=0)
            if settle == 0:
                tl.store(stored + column[None, :], matrix, inside)
            own, earlier = rows + first * SHAPE.width, recent + page * (RECENT * SHAPE.width)
            query, key, value, step, decay = _load_row(own, earlier, base, start, end, head, i, column, SHAPE)
            for position in range(base, end):
                ahead = _load_row(own, earlier, position + 1, start, end, head, i, column, SHAPE)
                change = (value - tl.sum(matrix * key[:, None], 0) * decay) * step
                matrix = tl.fma(key[:, None], change[None, :], matrix * decay)
                places = out + ((first + position - start) * SHAPE.heads + head) * SHAPE.value_size + column
                result = tl.sum(matrix * query[:, None], 0) * scale
                tl.store(places, result, (column < SHAPE.value_size) & (position >= start))
                if position + 1 == settle:
                    tl.store(stored + column[None, :], matrix, inside)
                query, key, value, step, decay = ahead


@triton.jit
def keep_rows(
    qkv,
    rows,
    inputs,
    recent,
    settled,
    positions,
    table_starts,
    tables,
    stride,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row)
    if position >= 0:
        table = tables + tl.load(table_starts + row)
        page, settle = tl.load(table).to(tl.int64), tl.load(table + 1)
        if position + TAPS > settle:  # as the last row always is
            place, is_input, in_row = page * RECENT + position % RECENT, column < SHAPE.channels, column < SHAPE.width
            tl.store(inputs + place * SHAPE.channels + column, tl.load(qkv + row * stride + column, is_input), is_input)
            tl.store(recent + place * SHAPE.width + column, tl.load(rows + row * SHAPE.width + column, in_row), in_row)
            tl.store(settled + page, settle)
