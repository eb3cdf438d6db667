"""The decoder: ragged segments in, logits out, over a paged KV cache."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, KVCache
from rayspec.models.collectives import Ranks
from rayspec.models.sharding import Shard
from rayspec.models.spec import ModelSpec
from rayspec.models.weights import Weights
from rayspec.models.workspace import Buffers, Workspace
from rayspec.protocol import Segment


class Decoder:
    cache: KVCache

    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels, shards: list[Shard], ranks: Ranks) -> None:
        self.spec = spec
        self.kernels = kernels
        self._weights = weights
        self._ranks = ranks
        self._shard = shards[ranks.rank]
        self._vocabulary_widths = [len(shard.vocabulary) for shard in shards]
        self._rotations = torch.empty(0)
        self._workspace = Workspace(spec, self._shard, kernels.device)
        self._passes: dict[int, tuple[Buffers, Callable[[], None]]] = {}  # by number of rows

    def allocate(self, blocks: int, max_positions: int) -> None:
        spec, dtype = self.spec, getattr(torch, self.spec.kv_dtype)
        self.cache = self.kernels.kv_cache(spec.layers, blocks, len(self._shard.kv_heads), spec.head_size, dtype)
        self._caches = [self.cache.layer(index) for index in range(spec.layers)]
        # Angles are rounded to float32 as in training. Their sines are taken in float64, where the last
        # bits, which vary with the maths library, do not survive the final rounding.
        angles = torch.outer(torch.arange(max_positions).float(), torch.tensor(spec.rope_frequencies)).double()
        rotations = torch.cat([angles.cos(), angles.sin()], dim=1) * spec.rope_scale
        self._rotations = rotations.to(self.kernels.device, torch.float32)
        self._passes.clear()

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        """Write the segments' KV and return their final hidden states [rows, hidden], valid until the next call."""
        rows = sum(len(segment.tokens) for segment in segments)
        if self._workspace.grow(rows, sum(len(segment.block_table) for segment in segments)):
            self._passes.clear()
        if rows not in self._passes:
            buffers = self._workspace.buffers(rows)
            steps = partial(self._run_layers, buffers)
            self._passes[rows] = buffers, self.kernels.record(steps) if self._ranks.size == 1 else steps
        buffers, run = self._passes[rows]
        self._workspace.fill(segments)
        run()
        return buffers.normed

    def logits(self, hidden: Tensor) -> Tensor | None:
        """[rows, vocabulary] on rank 0. Every rank must call it."""
        columns = torch.empty(len(hidden), self._weights.head.outputs, device=self.kernels.device)
        self.kernels.linear(self._weights.head, hidden, columns)
        return self._ranks.gather_columns(columns, self._vocabulary_widths)

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, destination in copies:
            for tensor in self.cache.keys, self.cache.values:
                tensor[:, destination] = tensor[:, source]

    def _run_layers(self, b: Buffers) -> None:
        kernels, epsilon = self.kernels, self.spec.norm_epsilon
        kernels.embed(self._weights.embedding, b.tokens, self._shard.vocabulary.start, b.residual)
        self._ranks.sum(b.residual)
        for index, (layer, cache) in enumerate(zip(self._weights.layers, self._caches, strict=True)):
            kernels.add_and_norm(b.residual, b.update if index else None, layer.attention_norm, epsilon, b.normed)
            kernels.linear(layer.qkv, b.normed, b.qkv)
            kernels.rope_and_store(b.qkv, self._rotations, cache, b.layout)
            kernels.attention(b.qkv, cache, b.layout, b.attended)
            kernels.linear(layer.attention_out, b.attended, b.update)
            self._ranks.sum(b.update)
            kernels.add_and_norm(b.residual, b.update, layer.mlp_norm, epsilon, b.normed)
            kernels.linear(layer.gate_up, b.normed, b.gate_up)
            kernels.gated_silu(b.gate_up, b.activated)
            kernels.linear(layer.down, b.activated, b.update)
            self._ranks.sum(b.update)
        kernels.add_and_norm(b.residual, b.update, self._weights.final_norm, epsilon, b.normed)
