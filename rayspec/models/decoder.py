"""The one decoder, for every supported family."""

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Reach, Weight
from rayspec.models.collectives import Ranks
from rayspec.models.paged import PagedModel, Pass
from rayspec.models.sharding import Shard
from rayspec.models.spec import Experts, ModelSpec
from rayspec.models.weights import Layer, Weights


class Decoder(PagedModel):
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        shards: list[Shard],
        ranks: Ranks,
        blocks: int,
        max_positions: int,
    ) -> None:
        super().__init__(spec, kernels, len(shards[ranks.rank].kv_heads), blocks, max_positions)
        self.weights = weights
        self.recordable = ranks.in_kernels or kernels.asynchronous  # a CUDA graph can hold NCCL's collectives
        self.ranks = ranks
        self._operand = kernels.operand_dtype(weights.layers[0].down)
        self._taps: tuple[int, ...] = ()
        self._shard = shards[ranks.rank]
        self._vocabulary_widths = [len(shard.vocabulary) for shard in shards]
        self._reaches = [Reach(window) if window else Reach() for window in spec.windows or [None] * spec.layers]

    def tap(self, layers: tuple[int, ...]) -> None:
        """From now on, keep the residual stream as it enters these layers."""
        if layers != self._taps:
            self._taps = layers
            self._passes.clear()

    def tapped(self, rows: int) -> Tensor:
        """The residual streams that `tap` asked for, from the last pass: [rows, taps * hidden]."""
        return self.workspace.buffer("taps", rows, len(self._taps) * self.spec.hidden_size)

    def logits(self, hidden: Tensor) -> Tensor | None:
        return self.ranks.gather_columns(self._own_logits(hidden), self._vocabulary_widths)

    def sample_shards(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        self.kernels.sample_shards(self._own_logits(hidden), self._shard.vocabulary.start, draws, self.ranks.stack, out)

    def _own_logits(self, hidden: Tensor) -> Tensor:
        self.kernels.linear(
            self.weights.head, hidden, columns := hidden.new_empty(len(hidden), self.weights.head.outputs)
        )
        return columns

    def _compute(self, prepared: Pass) -> None:
        kernels, epsilon, buffer = self.kernels, self.spec.norm_epsilon, self.workspace.buffer
        shape = len(prepared.hidden), self.spec.hidden_size
        residual, normed = buffer("residual", *shape), buffer("normed", *shape, self._operand)
        partial, update = buffer("update", *shape, self._operand if self.ranks.size > 1 else torch.float32), None
        kernels.embed(self.weights.embedding, prepared.tokens, self._shard.vocabulary.start, residual)
        self.ranks.sum(residual)
        for index, layer in enumerate(self.weights.layers):
            kernels.add_and_norm(residual, update, layer.attention_norm, epsilon, normed)
            for place in (place for place, tap in enumerate(self._taps) if tap == index):
                kernels.copy(residual, self.tapped(len(residual)).chunk(len(self._taps), dim=1)[place])
            self._attend(index, prepared, normed, partial)
            kernels.add_and_norm(residual, self.ranks.summands(partial), layer.mlp_norm, epsilon, normed)
            self._feed_forward(layer, normed, partial)
            update = self.ranks.summands(partial)
        kernels.add_and_norm(residual, update, self.weights.final_norm, epsilon, prepared.hidden)

    def _attend(self, index: int, prepared: Pass, x: Tensor, out: Tensor) -> None:
        kernels, layer, cache = self.kernels, self.weights.layers[index], self._caches[index]
        qkv = self._project("qkv", layer.qkv, x)
        if layer.head_norms is not None:
            kernels.norm_heads(qkv, layer.head_norms, self.spec.norm_epsilon)
        kernels.rope_and_store(qkv, self._rotations, cache, prepared.layout)
        attended = self.workspace.buffer("attended", len(x), layer.attention_out.inputs, self._operand)
        kernels.attention(qkv, cache, prepared.layout, self._reaches[index], attended)
        kernels.linear(layer.attention_out, attended, out)

    def _feed_forward(self, layer: Layer, x: Tensor, out: Tensor) -> None:
        if layer.router and self.spec.experts:
            self._consult_experts(self.spec.experts, layer, self._project("router", layer.router, x), x, out)
        else:
            activated = self.workspace.buffer("activated", len(x), layer.down.inputs, self._operand)
            self.kernels.gated_silu(self._project("gate_up", layer.gate_up, x, self._operand), activated)
            self.kernels.linear(layer.down, activated, out)

    def _consult_experts(self, experts: Experts, layer: Layer, scores: Tensor, x: Tensor, out: Tensor) -> None:
        kernels, buffer, rows, choices = self.kernels, self.workspace.buffer, len(x), experts.choices
        chosen, shares = buffer("chosen", rows, choices, torch.int32), buffer("shares", rows, choices)
        widths = {"gate_up": 2 * layer.down.inputs, "activated": layer.down.inputs, "parts": out.shape[1]}
        gate_up, activated, parts = (
            buffer(name, rows, choices * n, self._operand).view(-1, n) for name, n in widths.items()
        )
        kernels.route(scores, experts.normalise, chosen, shares)
        kernels.expert_linear(layer.gate_up, experts.count, x, chosen, gate_up)
        kernels.gated_silu(gate_up, activated)
        kernels.expert_linear(layer.down, experts.count, activated, chosen, parts)
        kernels.mix(parts, shares, out)

    def _project(self, name: str, weight: Weight, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        self.kernels.linear(weight, x, out := self.workspace.buffer(name, len(x), weight.outputs, dtype))
        return out
