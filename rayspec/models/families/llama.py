"""Llama, Mistral and Qwen2. Every other family overrides what it does differently."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from rayspec.kernels.interface import AttentionParameters, Weight
from rayspec.models.decoder import Weights
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.layers.feed_forward import Mlp
from rayspec.models.layers.layer import Layer, Part, PreNormLayer
from rayspec.models.specs.leftovers import DECODER_PARTS
from rayspec.models.specs.model_spec import Attention, LayerSpec, ModelSpec
from rayspec.models.specs.rope import rope_of
from rayspec.models.specs.sharding import scaled
from rayspec.models.weights.checkpoint import OneExpert
from rayspec.models.weights.loader import Projection, WeightLoader


class Family:
    """Maps a config onto a `ModelSpec`, and then a checkpoint's tensors onto layers."""

    mixers: tuple[str, ...] = ("full_attention", "sliding_attention")  # the `layer_types` that it runs
    norm_offset = 0  # a norm's weight is stored less this
    normed_heads = ""  # which of q, k and v have a norm for each head

    @classmethod
    def runs(cls, config: Any) -> bool:
        """Whether it runs a config of its `model_type`. Any other is left to transformers."""
        return config.hidden_act == "silu"

    @classmethod
    def describe(cls, config: Any, spec: ModelSpec) -> ModelSpec:
        """Complete a spec that has what all configs say in the same way, and layers without RoPE."""
        stack = tuple(cls.describe_layer(config, spec, index) for index in range(spec.layers))
        return dataclasses.replace(spec, stack=stack)

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        return with_mixer(spec.stack[index], rope=rope_of(config, spec, spec.attention.head_size))

    def __init__(self, loader: WeightLoader) -> None:
        self.loader, self.spec, self.shard = loader, loader.spec, loader.shard
        self.harmless = ["lm_head.weight"]  # see `Checkpoint.require_all_read`

    def load(self) -> Weights:
        embedding, head = self.loader.embedding_and_head()
        layers = [self.layer(f"model.layers.{index}", index) for index in range(self.spec.layers)]
        weights = Weights(embedding, layers, self.norm("model.norm"), head, self.loader.operand)
        for part in DECODER_PARTS:
            self.loader.checkpoint.require_all_read(tuple(self.harmless), under=part)
        return weights

    def layer(self, prefix: str, index: int) -> Layer:
        first, second = (self.norm(f"{prefix}.{name}_layernorm") for name in ("input", "post_attention"))
        return PreNormLayer(first, self.mixer(prefix, index), second, self.feed_forward(prefix, index))

    def norm(self, name: str, width: int | None = None) -> Tensor:
        return self.loader.vector(f"{name}.weight", width or self.spec.hidden_size) + self.norm_offset

    def mixer(self, prefix: str, index: int) -> Part:
        return self.attention(f"{prefix}.self_attn", index)

    def attention(self, prefix: str, index: int, inputs: int | None = None) -> SelfAttention:
        spec, hidden = self.spec.stack[index].mixer, self.spec.hidden_size
        assert isinstance(spec, Attention)
        (heads, kv_heads), size = self.shard.heads(spec), spec.head_size
        counts = {"q": len(heads)} | dict.fromkeys("kv" if spec.source is None else "", len(kv_heads))
        norms = [
            self.head_norm(prefix, name, size).expand(n, -1) for name, n in counts.items() if name in self.normed_heads
        ]
        return SelfAttention(
            index,
            spec,
            AttentionParameters(spec.window or AttentionParameters().window, 0, spec.scale, spec.cap),
            self.loader.weight(*self.qkv(prefix, spec, inputs or hidden)[: None if spec.source is None else 1]),
            torch.cat(norms) if norms else None,
            None,
            self.loader.weight(Projection(f"{prefix}.o_proj", hidden, spec.heads * size, columns=scaled(heads, size))),
        )

    def head_norm(self, prefix: str, name: str, size: int) -> Tensor:
        return self.norm(f"{prefix}.{name}_norm", size)

    def qkv(self, prefix: str, spec: Attention, inputs: int) -> list[Projection]:
        (heads, kv_heads), size = self.shard.heads(spec), spec.head_size
        names = "kk" if spec.keys_are_values else "kv"
        both = [
            Projection(f"{prefix}.{name}_proj", spec.kv_heads * size, inputs, scaled(kv_heads, size)) for name in names
        ]
        return [Projection(f"{prefix}.q_proj", spec.heads * size, inputs, scaled(heads, size)), *both]

    def feed_forward(self, prefix: str, index: int) -> Part:
        return self.mlp(self.separate(f"{prefix}.mlp", self.spec.stack[index].mlp_size))

    def mlp(self, projections: list[Projection]) -> Mlp:
        return Mlp(self.loader.weight(*projections[:2]), self.loader.weight(projections[2]))

    def experts(self, prefix: str) -> tuple[Weight, Weight]:
        """Load the experts' gate_up and down, which a checkpoint can hold one by one or all together."""
        assert self.spec.experts is not None
        count, size = self.spec.experts.count, self.spec.experts.intermediate_size
        if f"{prefix}.down_proj" in self.loader.checkpoint:
            fused = self.fused(f"{prefix}.gate_up_proj", f"{prefix}.down_proj", size)
            views = [OneExpert(self.loader.checkpoint, index, count) for index in range(count)]
            return self.stack([[dataclasses.replace(each, tensors=view) for each in fused] for view in views])
        return self.stack([self.separate(f"{prefix}.{index}", size) for index in range(count)])

    def stack(self, experts: list[list[Projection]]) -> tuple[Weight, Weight]:
        """Load every expert's gate and up as one matrix, and every expert's down as another."""
        gate_up = self.loader.stacked([projections[:2] for projections in experts])
        return gate_up, self.loader.stacked([projections[2:] for projections in experts])

    def separate(self, prefix: str, size: int) -> list[Projection]:
        """An MLP's gate, up and down, from three stored matrices."""
        hidden, part = self.spec.hidden_size, self.shard.part(size)
        widening = [Projection(f"{prefix}.{name}_proj", size, hidden, part) for name in ("gate", "up")]
        return [*widening, Projection(f"{prefix}.down_proj", hidden, size, columns=part)]

    def fused(self, gate_up: str, down: str, size: int) -> list[Projection]:
        """An MLP's gate, up and down, where the first two are stored as one matrix."""
        hidden, part = self.spec.hidden_size, self.shard.part(size)
        widening = [Projection(gate_up, 2 * size, hidden, scaled(part, 1, first)) for first in (0, size)]
        return [*widening, Projection(down, hidden, size, columns=part)]


def with_mixer(layer: LayerSpec, **changes: Any) -> LayerSpec:
    return dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, **changes))
