"""Operations that treat each row by itself: embedding, norms, activations, scaling, experts and acceptance."""

import triton
import triton.language as tl

from rayspec.kernels.gpu.rounding import rounded


@triton.jit(do_not_specialize=["first_token", "height"])
def embed(weight, row_scales, tokens, out, first_token, height, width, BLOCK: tl.constexpr):
    """Look up the tokens in a shard of the embeddings. A token of another shard gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(tokens + row).to(tl.int64) - first_token
    is_in_shard = (index >= 0) & (index < height)
    values = tl.load(weight + index * width + column, is_in_shard & (column < width), other=0.0).to(tl.float32)
    if row_scales is not None:
        values *= tl.load(row_scales + index, is_in_shard, other=0.0)
    tl.store(out + row * width + column, rounded(values, out), column < width)


@triton.jit(do_not_specialize=["parts"])
def add_and_norm(residual, update, weight, out, parts, width, epsilon, BLOCK: tl.constexpr):
    """`update` is [parts, rows, width]. Their sum is rounded to their type, as if `add_partials` had made it."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < width
    place = row * width + column
    x = tl.load(residual + place, inside, other=0.0).to(tl.float32)
    if update is not None:
        total = tl.zeros_like(x)
        for part in range(parts):
            total += tl.load(update + (part * tl.num_programs(0) + row) * width + column, inside, other=0.0)
        x += rounded(total, update)
        tl.store(residual + place, rounded(x, residual), inside)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 0) / width + epsilon)
        tl.store(out + place, rounded(x * scale * tl.load(weight + column, inside, other=0.0), out), inside)


@triton.jit
def norm_heads(
    qkv, weights, width, epsilon, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr
):
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    inside = (head < HEADS) & (d < SIZE)
    place = qkv + tl.program_id(0).to(tl.int64) * width + head * SIZE + d
    x = tl.load(place, inside, other=0)
    scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)
    tl.store(place, x * scale[:, None] * tl.load(weights + head * SIZE + d, inside, other=0), inside)


@triton.jit
def activate(
    gates, ups, out, width, gate_stride, up_stride, slope, cubic, shift, limit, BARE: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + column, column < width, other=0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, column < width, other=0.0).to(tl.float32)
    gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
    opened = tl.sigmoid(gate * (slope + cubic * gate * gate))
    if not BARE:
        opened = gate * opened
    tl.store(out + row * width + column, rounded(opened * (up + shift), out), column < width)


@triton.jit
def capped(x, cap):
    """Return cap * tanh(x / cap)."""
    return cap - 2 * cap / (1 + tl.exp(x * (2 / cap)))


@triton.jit
def rescale(x, width, factor, CAP: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = x + tl.program_id(0).to(tl.int64) * width + column
    values = tl.load(places, column < width, other=0.0).to(tl.float32) * factor
    if CAP > 0:
        values = capped(values, CAP)
    tl.store(places, rounded(values, x), column < width)


@triton.jit
def route(logits, scales, chosen, shares, experts, NORMALISE: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    """Choose a row's best experts, and give each its share of the softmax. Of equal scores, the first expert wins."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    scores = tl.load(logits + row * experts + expert, expert < experts, other=-float("inf"))
    weights = tl.exp(scores - tl.max(scores, 0))

    # A NaN reaches the shares through the weights. For the choice, it counts as the lowest score.
    scores = tl.where(expert < experts, tl.where(scores > -3e38, scores, -3e38), scores)
    ranks = tl.full((BLOCK,), CHOICES, tl.int32)
    for choice in range(CHOICES):
        left = tl.where(ranks == CHOICES, scores, -float("inf"))
        best = tl.min(tl.where(left == tl.max(left, 0), expert, experts - 1), 0)
        ranks = tl.where(expert == best, choice, ranks)

    taken = ranks < CHOICES
    total = tl.sum(tl.where(taken, weights, 0.0) if NORMALISE else weights, 0)
    if scales is not None:
        weights *= tl.load(scales + expert, taken, other=0.0)
    tl.store(chosen + row * CHOICES + ranks, expert, taken)
    tl.store(shares + row * CHOICES + ranks, weights / total, taken)


@triton.jit
def mix(parts, shares, shared, gates, out, width, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    """Add up a row's expert outputs by their shares, and then any shared expert's output by its gate."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(CHOICES):
        pair = row * CHOICES + choice
        total += tl.load(parts + pair * width + column, column < width, other=0.0) * tl.load(shares + pair)
    if shared is not None:
        total += tl.load(shared + row * width + column, column < width, other=0.0) * tl.sigmoid(tl.load(gates + row))
    tl.store(out + row * width + column, rounded(total, out), column < width)


@triton.jit(do_not_specialize=["rows"])
def accept(sampled, tokens, parents, reached, rows, BLOCK: tl.constexpr):
    """Walk from each row up to its root, and see whether every token on the way is its parent's sample."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    node = tl.minimum(row, rows - 1).to(tl.int64)
    parent = tl.load(parents + node)
    agrees = row < rows
    while tl.max((agrees & (parent != node)).to(tl.int32), 0) > 0:
        agrees &= (parent == node) | (tl.load(tokens + node) == tl.load(sampled + parent))
        node = parent
        parent = tl.load(parents + parent)
    tl.store(reached + row, agrees, row < rows)
