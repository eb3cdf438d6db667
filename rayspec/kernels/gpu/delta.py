"""The gated delta rule, a position at a time. See `Kernels.delta_rule` and `RecurrentState`.

Each kernel has one variant for a model, and replayed rows go through the same loop as new rows. So a row's bits depend
on neither the batch nor the chunks. SHAPE is a `DeltaShape`.
"""

import triton
import triton.language as tl

from rayspec.protocol import CONVOLUTION_WIDTH, RECENT_ROWS

TAPS = tl.constexpr(CONVOLUTION_WIDTH)
RECENT = tl.constexpr(RECENT_ROWS)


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
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    position = tl.load(positions + row)
    offset = tl.load(offsets + row)
    if position >= 0:
        state_slot = tl.load(tables + tl.load(table_starts + row)).to(tl.int64)
        d = tl.arange(0, BLOCK_D)[None, :]
        is_key = head < KEYS
        is_value = (head >= KEYS) & (head < KEYS + SHAPE.heads)
        first = tl.where(is_key, head * SHAPE.key_size, KEYS * SHAPE.key_size + (head - KEYS) * SHAPE.value_size)
        inside = (is_key[:, None] & (d < SHAPE.key_size)) | (is_value[:, None] & (d < SHAPE.value_size))
        channel = first[:, None] + d
        total = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)

        # The convolution reads the rows before this one, from the pass or else from the state's recent inputs.
        for back in tl.static_range(TAPS):
            recent = inputs + (state_slot * RECENT + (position + RECENT - back) % RECENT) * SHAPE.channels
            source = tl.where(back <= offset, qkv + (row - back) * stride, recent)
            x = tl.load(source + channel, inside & (back <= position), other=0.0)
            total += x * tl.load(taps + (TAPS - 1 - back) * SHAPE.channels + channel, inside, other=0.0)

        total *= tl.sigmoid(total)
        scale = tl.where(is_key, tl.rsqrt(tl.sum(total * total, 1) + 1e-6), 1.0)
        own = rows + row * SHAPE.width
        tl.store(own + channel, total * scale[:, None], inside)

        # Each value head also has a step size and a decay.
        head -= KEYS
        step = tl.sigmoid(tl.load(gates + 2 * row * SHAPE.heads + head, is_value, other=0.0))
        x = tl.load(gates + (2 * row + 1) * SHAPE.heads + head, is_value, other=0.0)
        x += tl.load(biases + head, is_value, other=0.0)
        # This is softplus(x). For a tiny `small`, log(1 + small) would lose its digits, so a series stands in.
        small = tl.exp(-tl.abs(x))
        softplus = tl.maximum(x, 0.0)
        softplus += tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        tl.store(own + SHAPE.channels + head, step, is_value)
        decay = tl.exp(tl.load(rates + head, is_value, other=0.0) * softplus)
        tl.store(own + SHAPE.channels + SHAPE.heads + head, decay, is_value)


@triton.jit
def _load_row(rows, recent, position, start, end, head, i, column, SHAPE: tl.constexpr):
    """Load a head's query, key, value, step size and decay at a position, from this pass's rows or the recent rows."""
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
    head = tl.program_id(1)
    i = tl.arange(0, BLOCK_K)
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = (i < SHAPE.key_size)[:, None] & (column < SHAPE.value_size)[None, :]
    for first in range(tl.program_id(2), count, tl.num_programs(2)):
        start = tl.load(positions + first)
        if (start >= 0) & (tl.load(offsets + first) == 0):
            table = tables + tl.load(table_starts + first)
            state_slot = tl.load(table).to(tl.int64)
            settle = tl.load(table + 1)
            end = tl.load(table + 2)

            # The stored matrix is the state at the position `base`. A sequence that starts here has a matrix of zeros.
            stored = matrices + ((state_slot * SHAPE.heads + head) * SHAPE.key_size + i[:, None]) * SHAPE.value_size
            matrix = tl.load(stored + column[None, :], inside & (start > 0), other=0.0)
            base = tl.load(settled + state_slot, start > 0, other=0)
            if settle == 0:
                tl.store(stored + column[None, :], matrix, inside)

            # The rows from `base` to `start` are replayed. Each turn loads the next row before it computes its own.
            own = rows + first * SHAPE.width
            earlier = recent + state_slot * (RECENT * SHAPE.width)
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
    """Save in the state the rows that a later pass may have to convolve or replay."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row)
    if position >= 0:
        table = tables + tl.load(table_starts + row)
        state_slot = tl.load(table).to(tl.int64)
        settle = tl.load(table + 1)
        # The last row is always saved, so the settled position is always stored.
        if position + TAPS > settle:
            place = state_slot * RECENT + position % RECENT
            is_input = column < SHAPE.channels
            in_row = column < SHAPE.width
            tl.store(inputs + place * SHAPE.channels + column, tl.load(qkv + row * stride + column, is_input), is_input)
            tl.store(recent + place * SHAPE.width + column, tl.load(rows + row * SHAPE.width + column, in_row), in_row)
            tl.store(settled + state_slot, settle)
