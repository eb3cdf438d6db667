"""The reference kernels, in torch: the test oracle, and the fallback where no other back end runs."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.kernels.activation import Activation
from rayspec.kernels.interface import (
    DRAW,
    AttentionMetadata,
    AttentionParameters,
    DeltaWeights,
    Kernels,
    KVCache,
    RecurrentState,
    SamplingMetadata,
    Weight,
)
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.noise import gumbel
from rayspec.kernels.quantized import BITS, decoded, nibbles
from rayspec.protocol import BLOCK_SIZE, CONVOLUTION_WIDTH, RECENT_ROWS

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

    def add_low_rank(self, terms: LowRank, x: Tensor, adapters: Tensor, out: Tensor) -> None:
        parts = out.split(terms.widths, dim=1)
        for adapter in adapters.unique().tolist():
            rows = adapters == adapter
            for part, (down, up) in terms.factors.get(adapter, {}).items():
                parts[part][rows] += x[rows] @ down.float() @ up.float()

    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        for expert in chosen.unique().tolist():
            (pairs,), first = (chosen.flatten() == expert).nonzero(as_tuple=True), expert * (weight.outputs // experts)
            out[pairs] = _product(weight, slice(first, first + out.shape[1]), x[pairs // (len(out) // len(x))])

    def route(self, logits: Tensor, normalise: bool, scales: Tensor | None, chosen: Tensor, shares: Tensor) -> None:
        best = logits.softmax(1).topk(chosen.shape[1])
        chosen.copy_(best.indices)
        shares.copy_(best.values / best.values.sum(1, keepdim=True) if normalise else best.values)
        if scales is not None:
            shares *= scales[best.indices]

    def mix(self, parts: Tensor, shares: Tensor, shared: Tensor | None, gates: Tensor | None, out: Tensor) -> None:
        out.copy_((parts.view(*shares.shape, -1) * shares[..., None]).sum(1))
        if shared is not None and gates is not None:
            out += shared * gates.sigmoid()

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        heads = qkv.view(len(qkv), -1, weights.shape[1])[:, : len(weights)]
        heads.copy_(functional.rms_norm(heads, weights.shape[1:], eps=epsilon) * weights)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        if update is not None:
            residual += update.sum(0) if update.dim() == 3 else update
        if weight is not None:
            out.copy_(functional.rms_norm(residual, weight.shape, weight, epsilon))

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        opened = torch.sigmoid(activation.slope * gate + activation.cubic * gate**3)
        out.copy_((opened if activation.bare else gate * opened) * (up + activation.shift))

    def rescale(self, factor: float, cap: float, x: Tensor) -> None:
        x.copy_(torch.tanh(x * factor / cap) * cap if cap else x * factor)

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, layout: AttentionMetadata) -> None:
        queries, kv_heads, head_size, *_ = cache.shape_for(qkv)
        heads = qkv.view(len(qkv), -1, head_size)
        positions, turning = layout.positions.long(), heads[:, : queries + kv_heads, : rotations.shape[1]]
        (cosine, sine), (a, b) = rotations[positions, None].tensor_split(2, -1), turning.tensor_split(2, -1)
        turning.copy_(torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1))
        if cache.borrowed:
            return

        limit = torch.finfo(cache.keys.dtype).max
        keys, values = heads[:, -2 * kv_heads :].clamp(-limit, limit).to(cache.keys.dtype).chunk(2, dim=1)
        own = positions + _bits(layout.tree_masks).sum(1)
        blocks, slots = layout.tables[layout.table_starts + own // BLOCK_SIZE].long(), own % BLOCK_SIZE
        real = positions >= 0
        cache.keys[blocks[real], :, :, slots[real]] = keys[real]
        cache.values[blocks[real], :, slots[real], :head_size] = values[real]

    def attention(
        self, qkv: Tensor, cache: KVCache, layout: AttentionMetadata, reach: AttentionParameters, out: Tensor
    ) -> None:
        heads, kv_heads, head_size, *_ = cache.shape_for(qkv)
        queries = qkv.view(len(qkv), -1, head_size)[:, :heads] * (reach.scale or head_size**-0.5)
        firsts = (layout.offsets % _QUERY_ROWS == 0).nonzero().flatten().tolist()
        out.zero_()
        for first, end in zip(firsts, [*firsts[1:], len(qkv)], strict=True):
            positions, start = layout.positions[first:end, None], int(layout.table_starts[first])
            skipped = _bits(layout.tree_masks[first:end])
            own = positions + skipped.sum(1, keepdim=True)
            lowest = max(reach.lowest, int(positions.min()) + 1 - max(reach.window, 32 * bool(skipped.any())))
            seen = torch.arange(lowest, max(lowest, int(own[-1]) + 1), device=self.device)
            if not len(seen):
                continue
            blocks, slots = layout.tables[start + seen // BLOCK_SIZE].long(), seen % BLOCK_SIZE
            keys = cache.keys[blocks, :, :, slots].transpose(0, 1)  # [kv_heads, positions, head_size]
            values = cache.values[blocks, :, slots, :head_size].transpose(0, 1)
            visible = (seen <= own) & ~(skipped.gather(1, (own - 1 - seen).clamp(0, 31)) & (seen < own))
            visible &= lowest + visible.cumsum(1) - 1 > positions - reach.window
            grouped = queries[first:end].transpose(0, 1).unflatten(0, (kv_heads, -1))
            scores = (grouped @ keys.float().mT[:, None]).flatten(0, 1)  # [heads, rows, positions]
            scores = torch.tanh(scores / reach.cap) * reach.cap if reach.cap else scores
            scores = scores.masked_fill(~visible, -math.inf)
            sinks = scores.new_full((heads,), -1e30) if reach.sinks is None else reach.sinks
            shares = torch.cat([scores, sinks[:, None, None].expand(-1, end - first, 1)], 2).softmax(2)[..., :-1]
            out[first:end] = (
                (shares.unflatten(0, (kv_heads, -1)) @ values.float()[:, None]).permute(2, 0, 1, 3).flatten(1)
            )

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        state: RecurrentState,
        layout: AttentionMetadata,
        out: Tensor,
    ) -> None:
        (key_heads, heads, key_size, _), channels = state.shape, weights.taps.shape[1]
        widths = [key_heads * key_size] * 2 + [out.shape[1], heads, heads]
        for first in ((layout.offsets == 0) & (layout.positions >= 0)).nonzero().flatten().tolist():
            start = int(layout.positions[first])
            page, settled, end = layout.tables[layout.table_starts[first] :][:3].tolist()
            own, base = slice(first, first + end - start), int(state.settled[page]) if start else 0
            before = torch.arange(start + 1 - CONVOLUTION_WIDTH, start, device=self.device)
            earlier = torch.where(before[:, None] >= 0, state.inputs[page, before % RECENT_ROWS], 0)
            inputs = torch.cat([earlier, qkv[own, :channels]])
            mixed = functional.silu((inputs.unfold(0, CONVOLUTION_WIDTH, 1) * weights.taps.T).sum(2))
            both = mixed[:, : 2 * widths[0]].unflatten(1, (-1, key_size))
            both *= (both.square().sum(2, keepdim=True) + 1e-6).rsqrt()
            steps, decays = gates[own].chunk(2, dim=1)
            decays = (weights.rates * functional.softplus(decays + weights.biases)).exp()
            replayed = state.rows[page, torch.arange(base, start, device=self.device) % RECENT_ROWS]
            rows = torch.cat([replayed, torch.cat([mixed, steps.sigmoid(), decays], dim=1)])

            matrix = state.matrices[page].clone() if start else state.matrices[page].zero_().clone()
            for position, row in enumerate(rows, base):
                query, key, value, step, decay = row.split(widths)
                query, key = (
                    each.view(-1, 1, key_size).repeat_interleave(heads // key_heads, 0) for each in (query, key)
                )
                matrix *= decay[:, None, None]
                matrix += key.mT * (step[:, None, None] * (value.view(heads, 1, -1) - key @ matrix))
                if position >= start:
                    out[first + position - start] = (query @ matrix).flatten() * key_size**-0.5
                if position + 1 == settled:
                    state.matrices[page] = matrix
            kept = torch.arange(max(start, settled + 1 - CONVOLUTION_WIDTH), end, device=self.device)
            state.inputs[page, kept % RECENT_ROWS] = qkv[first + kept - start, :channels]
            state.rows[page, kept % RECENT_ROWS], state.settled[page] = rows[kept - base], settled

    def sample_into(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        for row, fields in zip(logits, DRAW.iter_unpack(draws.cpu().numpy().tobytes()), strict=True):
            draw = SamplingMetadata(*fields)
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
    if weight.quant_type:
        x = x if weight.order is None else x[:, weight.order] * (weight.order >= 0)
        product = functional.linear(x, _dequantised(weight, rows))
    else:
        product = functional.linear(x.bfloat16().float() if weight.rounds else x, weight.data[rows].float())
        product = product if weight.scales is None else product * weight.scales[rows]
    return product if weight.bias is None else product + weight.bias[rows]


def _dequantised(weight: Weight, rows: slice) -> Tensor:
    assert weight.scales is not None
    codes = nibbles(weight.data[rows]) if BITS[weight.quant_type] == 4 else weight.data[rows]
    values, scales = (
        decoded(weight.quant_type, codes).unflatten(1, (-1, weight.group_size)),
        weight.scales.T[rows, :, None],
    )
    if weight.zeros is not None:
        values -= weight.zeros.T[rows, :, None]
    return (values * ((scales.int() << 23).view(torch.float32) if weight.quant_type == "fp4" else scales)).flatten(1)


def _floor(scores: Tensor, draw: SamplingMetadata) -> float:
    """The lowest score that truncation keeps."""
    floor = -math.inf
    if 0 < draw.top_k < len(scores):
        floor = float(scores.topk(int(draw.top_k)).values[-1])
    if draw.top_p < 1:
        kept = scores[scores >= floor].sort(descending=True).values
        mass = kept.double().exp().cumsum(0)
        floor = float(kept[(mass < draw.top_p * mass[-1]).sum()]) if len(kept) else floor
    return max(floor, draw.log_min_p)
