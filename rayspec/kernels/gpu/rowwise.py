"""Operations that treat each row by itself: norms, the gated activation, and the choice and mixing of experts."""

import triton
import triton.language as tl


@triton.jit
def add_and_norm(residual, update, weight, out, width, epsilon, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside, place = column < width, tl.program_id(0).to(tl.int64) * width + column
    x = tl.load(residual + place, inside, other=0)
    if update is not None:
        x += tl.load(update + place, inside, other=0)
        tl.store(residual + place, x, inside)
    scale = tl.rsqrt(tl.sum(x * x, 0) / width + epsilon)
    tl.store(out + place, x * scale * tl.load(weight + column, inside, other=0), inside)


@triton.jit
def norm_heads(
    qkv, weights, width, epsilon, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr
):
    head, d = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    inside, place = (head < HEADS) & (d < SIZE), qkv + tl.program_id(0).to(tl.int64) * width + head * SIZE + d
    x = tl.load(place, inside, other=0)
    scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)
    tl.store(place, x * scale[:, None] * tl.load(weights + head * SIZE + d, inside, other=0), inside)


@triton.jit
def gated_silu(gate_up, out, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = column < width, gate_up + 2 * row * width + column
    gate, up = tl.load(gates, inside, other=0), tl.load(gates + width, inside, other=0)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def route(logits, chosen, shares, experts, normalise: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores = tl.load(logits + row * experts + expert, expert < experts, other=-float("inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    ranks = tl.full((BLOCK,), CHOICES, tl.int32)
    for choice in range(CHOICES):
        left = tl.where(ranks == CHOICES, scores, -float("inf"))
        best = tl.min(tl.where(left == tl.max(left, 0), expert, experts - 1), 0)
        ranks = tl.where(expert == best, choice, ranks)
    taken = ranks < CHOICES
    total = tl.sum(tl.where(taken, weights, 0.0) if normalise else weights, 0)
    tl.store(chosen + row * CHOICES + ranks, expert, taken)
    tl.store(shares + row * CHOICES + ranks, weights / total, taken)


@triton.jit
def mix(parts, shares, out, width, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(CHOICES):
        pair = row * CHOICES + choice
        total += tl.load(parts + pair * width + column, column < width, other=0) * tl.load(shares + pair)
    tl.store(out + row * width + column, total, column < width)
