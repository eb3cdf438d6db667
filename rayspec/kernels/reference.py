"""The reference kernels, in torch: the test oracle, and the fallback where no other back end runs."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.kernels.int4 import nibbles
from rayspec.kernels.interface import DRAW, Draw, Kernels, KVCache, Layout, Reach, Weight
from rayspec.kernels.noise import gumbel
from rayspec.protocol import BLOCK_SIZE

_WIDENED_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}  # of a weight, held as float32 at one time
_QUERY_ROWS = 256  # whose attention scores are held at one time


class ReferenceKernels(Kernels):
    """The torch back end. It is not batch-invariant, since torch chooses a matmul's summation order by its shape."""

    name = "torch"
    invariant = False

    def arrange(self, matrix: Tensor) -> Tensor:
        return matrix.to(self.device, copy=True)

    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        wanted = tokens.long() - first_token
        rows = wanted.clamp(0, weight.outputs - 1)
        found = weight.data[rows].float()
        if weight.scales is not None:
            found *= weight.scales[rows, None]
        out.copy_(found * (rows == wanted)[:, None])

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        step = max(1, _WIDENED_ELEMENTS[self.device.type] // weight.inputs)
        for first in range(0, weight.outputs, step):
            out[:, first : first + step] = _product(weight, slice(first, first + step), x)
        if weight.bias is not None:
            out += weight.bias

    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        for expert in chosen.unique().tolist():
            (pairs,), first = (chosen.flatten() == expert).nonzero(as_tuple=True), expert * (weight.outputs // experts)
            out[pairs] = _product(weight, slice(first, first + out.shape[1]), x[pairs // (len(out) // len(x))])

    def route(self, logits: Tensor, normalise: bool, chosen: Tensor, shares: Tensor) -> None:
        best = logits.softmax(1).topk(chosen.shape[1])
        chosen.copy_(best.indices)
        shares.copy_(best.values / best.values.sum(1, keepdim=True) if normalise else best.values)

    def mix(self, parts: Tensor, shares: Tensor, out: Tensor) -> None:
        out.copy_((parts.view(*shares.shape, -1) * shares[..., None]).sum(1))

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        heads = qkv.view(len(qkv), -1, weights.shape[1])[:, : len(weights)]
        heads.copy_(functional.rms_norm(heads, weights.shape[1:], eps=epsilon) * weights)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, out: Tensor
    ) -> None:
        if update is not None:
            residual += update.sum(0) if update.dim() == 3 else update
        out.copy_(functional.rms_norm(residual, weight.shape, weight, epsilon))

    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=1)
        out.copy_(functional.silu(gate) * up)

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, layout: Layout) -> None:
        _, kv_heads, head_size, _ = cache.keys.shape
        heads = qkv.view(len(qkv), -1, head_size)
        positions = layout.positions.long()
        cosine, sine = rotations[positions, None].chunk(2, dim=-1)
        a, b = heads[:, :-kv_heads].chunk(2, dim=-1)
        heads[:, :-kv_heads] = torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1)

        limit = torch.finfo(cache.keys.dtype).max
        keys, values = heads[:, -2 * kv_heads :].clamp(-limit, limit).to(cache.keys.dtype).chunk(2, dim=1)
        own = positions + _bits(layout.skips).sum(1)
        blocks, slots = layout.tables[layout.table_starts + own // BLOCK_SIZE].long(), own % BLOCK_SIZE
        real = positions >= 0
        cache.keys[blocks[real], :, :, slots[real]] = keys[real]
        cache.values[blocks[real], :, slots[real], :head_size] = values[real]

    def attention(self, qkv: Tensor, cache: KVCache, layout: Layout, reach: Reach, out: Tensor) -> None:
        _, kv_heads, head_size, _ = cache.keys.shape
        queries = qkv.view(len(qkv), -1, head_size)[:, : -2 * kv_heads]
        firsts = (layout.offsets % _QUERY_ROWS == 0).nonzero().flatten().tolist()
        out.zero_()
        for first, end in zip(firsts, [*firsts[1:], len(qkv)], strict=True):
            positions, start = layout.positions[first:end, None], int(layout.table_starts[first])
            skipped = _bits(layout.skips[first:end])
            own = positions + skipped.sum(1, keepdim=True)
            seen = torch.arange(reach.lowest, max(reach.lowest, int(own[-1]) + 1), device=self.device)
            if not len(seen):
                continue
            blocks, slots = layout.tables[start + seen // BLOCK_SIZE].long(), seen % BLOCK_SIZE
            keys = cache.keys[blocks, :, :, slots].transpose(0, 1)  # [kv_heads, positions, head_size]
            values = cache.values[blocks, :, slots, :head_size].transpose(0, 1)
            visible = (seen <= own) & ~(skipped.gather(1, (own - 1 - seen).clamp(0, 31)) & (seen < own))
            visible &= reach.lowest + visible.cumsum(1) - 1 > positions - reach.window
            attended = functional.scaled_dot_product_attention(
                queries[first:end].transpose(0, 1), keys.float(), values.float(), visible, enable_gqa=True
            )
            out[first:end] = attended.transpose(0, 1).flatten(1)

    def sample_into(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        for row, fields in zip(logits, DRAW.iter_unpack(draws.cpu().numpy().tobytes()), strict=True):
            draw = Draw(*fields)
            if draw.temperature > 0:
                scores = (row - row.max()) / torch.full_like(row, draw.temperature)
                noisy = scores + gumbel(draw.key, len(row), self.device)
                row.copy_(torch.where(scores >= _floor(scores, draw), noisy, -math.inf))
        peaks, tokens = logits.max(dim=1)
        out.copy_(torch.where(peaks.isfinite(), tokens, -1))

    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        peaks = logits.amax(1)
        log_totals = (logits - peaks[:, None]).logsumexp(1)
        entropies = torch.special.entr(logits.softmax(1)).sum(1)
        out.copy_(torch.stack([peaks, log_totals, entropies], dim=1))


def _bits(masks: Tensor) -> Tensor:
    """Unpack masks [rows] into booleans [rows, 32]."""
    return (masks[:, None] >> torch.arange(32, device=masks.device) & 1).bool()


def _product(weight: Weight, rows: slice, x: Tensor) -> Tensor:
    if weight.zeros is None or weight.scales is None:
        product = functional.linear(x.bfloat16().float() if weight.rounds else x, weight.data[rows].float())
        return product if weight.scales is None else product * weight.scales[rows]
    values = nibbles(weight.data[rows]).unflatten(1, (-1, weight.group_size)).float()
    matrix = (values - weight.zeros.T[rows, :, None]) * weight.scales.T[rows, :, None]
    return functional.linear(x if weight.order is None else x[:, weight.order] * (weight.order >= 0), matrix.flatten(1))


def _floor(scores: Tensor, draw: Draw) -> float:
    """The lowest score that truncation keeps."""
    floor = -math.inf
    if 0 < draw.top_k < len(scores):
        floor = float(scores.topk(int(draw.top_k)).values[-1])
    if draw.top_p < 1:
        kept = scores[scores >= floor].sort(descending=True).values
        mass = kept.double().exp().cumsum(0)
        floor = float(kept[(mass < draw.top_p * mass[-1]).sum()]) if len(kept) else floor
    return max(floor, draw.log_min_p)
