"""Gemma 2 and 3: a norm before and after each part of a layer, GELU, and soft caps."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayspec.kernels.activation import GELU
from rayspec.models.families.llama import Family, with_mixer
from rayspec.models.layers.activations import Activations
from rayspec.models.layers.layer import Layer, Part
from rayspec.models.specs.model_spec import LayerSpec, ModelSpec
from rayspec.models.specs.rope import rope_of


@dataclass(slots=True, frozen=True)
class SandwichLayer:
    mixer: Part
    mlp: Part
    norms: list[Tensor]  # before and after the mixer, and before and after the MLP

    def run(self, flow: Activations) -> None:
        for part, before, after in zip((self.mixer, self.mlp), self.norms[::2], self.norms[1::2], strict=True):
            flow.add(flow.summed(part.run(flow, flow.normed(before)), after))


class Gemma2(Family):
    norm_offset = 1

    @classmethod
    def runs(cls, config: Any) -> bool:
        two_way = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        return config.hidden_activation == "gelu_pytorch_tanh" and not two_way

    @classmethod
    def describe(cls, config: Any, spec: ModelSpec) -> ModelSpec:
        scale = float(torch.tensor(spec.hidden_size**0.5, dtype=getattr(torch, spec.dtype)))  # rounded, as in training
        cap = config.final_logit_softcapping or 0.0
        return dataclasses.replace(
            super().describe(config, spec), activation=GELU, embedding_scale=scale, logit_cap=cap
        )

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping or 0.0
        return with_mixer(super().describe_layer(config, spec, index), scale=scale, cap=cap)

    def layer(self, prefix: str, index: int) -> Layer:
        return self.sandwich(prefix, index)

    def sandwich(self, prefix: str, index: int) -> SandwichLayer:
        names = "input", "post_attention", "pre_feedforward", "post_feedforward"
        norms = [self.norm(f"{prefix}.{name}_layernorm") for name in names]
        return SandwichLayer(self.mixer(prefix, index), self.feed_forward(prefix, index), norms)


class Gemma3(Gemma2):
    normed_heads = "qk"

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        rope = rope_of(config, spec, spec.attention.head_size, config.layer_types[index])
        return with_mixer(spec.stack[index], rope=rope, scale=config.query_pre_attn_scalar**-0.5)
