"""The torch twin of every kernel: the test oracle, and the fallback where no other back end runs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.kernels.interface import Draw, Kernels, KVCache, Layout, Summary, Weight
from rayspec.kernels.noise import gumbel
from rayspec.protocol import BLOCK_SIZE

_WIDENED_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}  # of a weight, held as float32 at one time


class ReferenceKernels(Kernels):
    """Not batch-invariant: torch chooses a matmul's summation order by its shape."""

    name = "torch"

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
            out[:, first : first + step] = functional.linear(x, weight.data[first : first + step].float())
        if weight.scales is not None:
            out *= weight.scales
        if weight.bias is not None:
            out += weight.bias

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, out: Tensor
    ) -> None:
        if update is not None:
            residual += update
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
        blocks, slots = layout.tables[layout.table_starts + positions // BLOCK_SIZE].long(), positions % BLOCK_SIZE
        cache.keys[blocks, :, :, slots] = keys
        cache.values[blocks, :, slots, :head_size] = values

    def attention(self, qkv: Tensor, cache: KVCache, layout: Layout, out: Tensor) -> None:
        _, kv_heads, head_size, _ = cache.keys.shape
        queries = qkv.view(len(qkv), -1, head_size)[:, : -2 * kv_heads]
        starts, counts = layout.table_starts.unique_consecutive(return_counts=True)
        first = 0
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            positions = layout.positions[first : first + count]
            length = int(positions[-1]) + 1
            table = layout.tables[start : start + math.ceil(length / BLOCK_SIZE)].long()
            keys = cache.keys[table].permute(1, 0, 3, 2).flatten(1, 2)[:, :length]  # [kv_heads, length, head_size]
            values = cache.values[table].transpose(0, 1).flatten(1, 2)[:, :length, :head_size]
            visible = torch.arange(length, device=self.device) <= positions[:, None]
            attended = functional.scaled_dot_product_attention(
                queries[first : first + count].transpose(0, 1), keys.float(), values.float(), visible, enable_gqa=True
            )
            out[first : first + count] = attended.transpose(0, 1).flatten(1)
            first += count

    def pick(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        for row, draw in zip(logits, draws, strict=True):
            if draw.temperature > 0:
                scores = (row - row.max()) / torch.full_like(row, draw.temperature)
                noisy = scores + gumbel(draw.key, len(row), self.device)
                row.copy_(torch.where(scores >= _floor(scores, draw), noisy, -math.inf))
        peaks, tokens = logits.max(dim=1)
        return torch.where(peaks.isfinite(), tokens, -1).tolist()

    def summarise(self, logits: Tensor) -> list[Summary]:
        peaks = logits.amax(1)
        log_totals = (logits - peaks[:, None]).logsumexp(1)
        entropies = torch.special.entr(logits.softmax(1)).sum(1)
        return [Summary(*row) for row in torch.stack([peaks, log_totals, entropies], dim=1).tolist()]


def _floor(scores: Tensor, draw: Draw) -> float:
    """The lowest score that truncation keeps."""
    floor = -math.inf
    if 0 < draw.top_k < len(scores):
        floor = float(scores.topk(draw.top_k).values[-1])
    if draw.top_p < 1:
        kept = scores[scores >= floor].sort(descending=True).values
        mass = kept.double().exp().cumsum(0)
        floor = float(kept[(mass < draw.top_p * mass[-1]).sum()]) if len(kept) else floor
    return max(floor, draw.log_min_p)
