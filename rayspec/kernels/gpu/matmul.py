"""out = x @ weight^T for 32, 16, 8 and 4-bit weights, plain or grouped by expert.

The inputs are cut into spans that depend on the weight's shape alone. Each span is summed in input order and the
spans are added in order, by one program or by several, so a row's bits do not depend on the other rows. The product
is taken transposed, with the weight on the left: then every row count uses the same tensor-core instruction.

x already has the type in which it is multiplied, so its tiles go from memory to the tensor cores without a stop.
"""

import triton
import triton.language as tl

from rayspec.kernels.gpu.rounding import rounded
from rayspec.kernels.gpu.unpacking import unpacked


@triton.jit
def _add_block(
    total,
    x,
    weight,
    groups,
    m,
    n,
    block,
    width,
    height,
    BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr,
    QUANT_TYPE: tl.constexpr,
):
    """Add the products over one block of inputs, for rows m of x and n of the weight, to total [len(n), len(m)]."""
    k = block * BLOCK_K + tl.arange(0, BLOCK_K)
    if EVEN:
        values = tl.load(x + m[None, :] * width + k[:, None])
    else:
        values = tl.load(x + m[None, :] * width + k[:, None], (k < width)[:, None], other=0.0)
    if groups is not None:
        tile = unpacked(weight, groups, block * height + n, QUANT_TYPE, values.dtype, BLOCK_K)
    elif EVEN:
        tile = tl.load(weight + n[:, None] * width + k[None, :])
    else:
        tile = tl.load(weight + n[:, None] * width + k[None, :], (k < width)[None, :], other=0.0)
    return tl.dot(tile.to(values.dtype), values, total, input_precision="ieee")


@triton.jit
def _finish(total, row_scales, bias, n):
    """Apply the scales of the weight's rows n, and add their bias."""
    if row_scales is not None:
        total *= tl.load(row_scales + n)[:, None]
    if bias is not None:
        total += tl.load(bias + n)[:, None]
    return total


@triton.jit(do_not_specialize=["rows", "span"])
def matmul(
    x,
    weight,
    groups,
    row_scales,
    bias,
    out,
    rows,
    outputs,
    width,
    span,
    ONE_SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr,
    QUANT_TYPE: tl.constexpr,
):
    """Compute one tile of x @ weight^T, in spans of `span` blocks.

    With ONE_SPAN, the grid's third axis has a program for each span, and `out` a matrix for each.
    """
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Beyond the edges, the last row is read again. That keeps masks out of the loop.
    read_m = tl.minimum(m, rows - 1)
    read_n = tl.minimum(n, outputs - 1)
    blocks = tl.cdiv(width, BLOCK_K)
    part = tl.program_id(2)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)

    # If a loop might have no turn, ptxas sets the accumulator's registers while a product is in flight, and then
    # waits for every `wgmma` instruction (its warning C7515). So each loop is told that it has at least one turn.
    if ONE_SPAN:
        first = part * span
        count = tl.minimum(span, blocks - first)
        tl.assume(count > 0)
        for index in range(count):
            block = first + index
            total = _add_block(
                total, x, weight, groups, read_m, read_n, block, width, outputs, BLOCK_K, EVEN, QUANT_TYPE
            )
    else:
        # This is one flat loop, so that the loads run ahead across the ends of spans.
        current = tl.zeros_like(total)
        end = span
        tl.assume(blocks > 0)
        for block in range(blocks):
            current = _add_block(
                current, x, weight, groups, read_m, read_n, block, width, outputs, BLOCK_K, EVEN, QUANT_TYPE
            )
            if block + 1 == end:
                total += current
                current = tl.zeros_like(total)
                end = tl.minimum(end + span, blocks)

    total = rounded(_finish(total, row_scales, bias, read_n), out)
    places = out + (part * rows + m[None, :]) * outputs + n[:, None]
    tl.store(places, total, (n < outputs)[:, None] & (m < rows)[None, :])


@triton.jit(do_not_specialize=["rows", "parts"])
def add_partials(partials, row_scales, bias, out, rows, outputs, parts, BLOCK_N: tl.constexpr):
    """Add up matrices [parts, rows, outputs] in order."""
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    wanted = n < outputs
    total = tl.zeros((BLOCK_N, 1), tl.float32)
    for part in range(parts):
        total += tl.load(partials + (part * rows + row) * outputs + n, wanted, other=0.0).to(tl.float32)[:, None]
    total = rounded(_finish(total, row_scales, bias, tl.minimum(n, outputs - 1)), out)
    tl.store(out + row * outputs + n[:, None], total, wanted[:, None])


@triton.jit
def arrange_inputs(x, order, out, inputs, width, BLOCK: tl.constexpr):
    """Round x to the type of `out`, and put its columns in a quantised weight's `order`, if there is one."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = column if order is None else tl.load(order + column, column < width, other=-1)
    values = tl.load(x + row * inputs + source, (source >= 0) & (source < inputs), other=0.0)
    tl.store(out + row * width + column, rounded(values.to(tl.float32), out), column < width)


@triton.jit(do_not_specialize=["pairs"])
def list_members(chosen, members, counts, pairs, BLOCK: tl.constexpr):
    """List, for each expert, the (row, choice) pairs that go to it."""
    expert = tl.program_id(0)
    count = 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_member = (tl.load(chosen + pair, pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(members + expert * pairs + count + tl.cumsum(is_member, 0) - 1, pair, is_member > 0)
        count += tl.sum(is_member, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["pairs", "pairs_per_row"])
def grouped_matmul(
    x,
    weight,
    groups,
    row_scales,
    bias,
    members,
    counts,
    out,
    pairs,
    pairs_per_row,
    outputs,
    width,
    stride,
    height,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr,
    QUANT_TYPE: tl.constexpr,
):
    """Multiply an expert's rows by some of its columns. The programs on the first axis take turns at its rows."""
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.program_id(2)
    n = expert.to(tl.int64) * stride + tl.minimum(column, outputs - 1)
    count = tl.load(counts + expert)
    for first in range(tl.program_id(0) * BLOCK_M, count, tl.num_programs(0) * BLOCK_M):
        member = first + tl.arange(0, BLOCK_M)
        pair = tl.load(members + expert * pairs + tl.minimum(member, count - 1))
        m = (pair // pairs_per_row).to(tl.int64)
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for block in range(tl.cdiv(width, BLOCK_K)):
            total = _add_block(total, x, weight, groups, m, n, block, width, height, BLOCK_K, EVEN, QUANT_TYPE)
        places = pair.to(tl.int64)[None, :] * outputs + column[:, None]
        wanted = (column < outputs)[:, None]
        tl.store(out + places, rounded(_finish(total, row_scales, bias, n), out), wanted & (member < count)[None, :])
