"""Loads one rank's slice of a checkpoint into the layout of a kernel back end."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Weight
from rayspec.models.checkpoint import Checkpoint
from rayspec.models.sharding import Shard
from rayspec.models.spec import ModelSpec


@dataclass(slots=True, frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    attention_out: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


@dataclass(slots=True, frozen=True)
class Weights:
    embedding: Weight
    layers: list[Layer]
    final_norm: Tensor
    head: Weight


@dataclass(slots=True)
class WeightLoader:
    checkpoint: Checkpoint
    spec: ModelSpec
    shard: Shard
    kernels: Kernels
    int8: bool = False
    _staging: Tensor = field(default_factory=lambda: torch.empty(0))

    def load(self) -> Weights:
        spec, vocabulary = self.spec, self.shard.vocabulary
        embedding = self._stacked(("model.embed_tokens", spec.vocab_size, vocabulary))
        head = embedding if spec.tied_embeddings else self._stacked(("lm_head", spec.vocab_size, vocabulary))
        layers = [self._layer(f"model.layers.{index}") for index in range(spec.layers)]
        weights = Weights(embedding, layers, self._norm("model.norm"), head)
        self.checkpoint.require_all_read(harmless=("rotary_emb.inv_freq", "lm_head.weight"))
        return weights

    def _layer(self, prefix: str) -> Layer:
        spec, shard, size = self.spec, self.shard, self.spec.head_size
        queries = spec.heads * size, range(shard.heads.start * size, shard.heads.stop * size)
        keys = spec.kv_heads * size, range(shard.kv_heads.start * size, shard.kv_heads.stop * size)
        inner = spec.intermediate_size, shard.intermediate
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=self._stacked(
                (f"{attention}.q_proj", *queries), (f"{attention}.k_proj", *keys), (f"{attention}.v_proj", *keys)
            ),
            attention_out=self._reducing(f"{attention}.o_proj", *queries),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self._stacked((f"{mlp}.gate_proj", *inner), (f"{mlp}.up_proj", *inner)),
            down=self._reducing(f"{mlp}.down_proj", *inner),
        )

    def _stacked(self, *projections: tuple[str, int, range]) -> Weight:
        """Projections of the hidden state, each given as (name, outputs, this rank's outputs), as one matrix."""
        read, hidden = self.checkpoint.read, self.spec.hidden_size
        matrices = [read(f"{name}.weight", (outputs, hidden), part) for name, outputs, part in projections]
        bias = None
        if f"{projections[0][0]}.bias" in self.checkpoint:
            bias = torch.cat([read(f"{name}.bias", (outputs,), part) for name, outputs, part in projections])
        return self._weight(self._joined(matrices), bias)

    def _joined(self, matrices: list[Tensor]) -> Tensor:
        """Reuses one buffer: faulting in fresh pages for each layer would double the loading time."""
        if len(matrices) == 1:
            return matrices[0]
        size = sum(matrix.numel() for matrix in matrices)
        if size > len(self._staging) or self._staging.dtype != matrices[0].dtype:
            self._staging = matrices[0].new_empty(size)
        return torch.cat(matrices, out=self._staging[:size].view(-1, matrices[0].shape[1]))

    def _reducing(self, name: str, inputs: int, part: range) -> Weight:
        """A projection back to the hidden state. The ranks' results are summed, so one adds the bias."""
        hidden, bias = self.spec.hidden_size, None
        if f"{name}.bias" in self.checkpoint:
            bias = self.checkpoint.read(f"{name}.bias", (hidden,))
        matrix = self.checkpoint.read(f"{name}.weight", (hidden, inputs), None, part)
        return self._weight(matrix, bias if part.start == 0 else None)

    def _weight(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        return self.kernels.weight(matrix.to(getattr(torch, self.spec.dtype)), bias, int8=self.int8)

    def _norm(self, name: str) -> Tensor:
        weight = self.checkpoint.read(f"{name}.weight", (self.spec.hidden_size,))
        return weight.to(self.kernels.device, torch.float32, copy=True)
