"""Qwen3 and Qwen3-MoE."""

import dataclasses
from typing import Any

from rayspec.models.families.llama import Family
from rayspec.models.layers.feed_forward import MoE
from rayspec.models.layers.layer import Part
from rayspec.models.specs.model_spec import Experts, LayerSpec, ModelSpec
from rayspec.models.weights.loader import Projection


class Qwen3(Family):
    normed_heads = "qk"


class Qwen3Moe(Qwen3):
    @classmethod
    def describe(cls, config: Any, spec: ModelSpec) -> ModelSpec:
        experts = Experts(
            config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
        )
        return dataclasses.replace(super().describe(config, spec), experts=experts)

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        layer = super().describe_layer(config, spec, index)
        dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        return layer if dense else LayerSpec(layer.mixer, 0, sparse=True)

    def feed_forward(self, prefix: str, index: int) -> Part:
        if not (self.spec.stack[index].sparse and (experts := self.spec.experts)):
            return super().feed_forward(prefix, index)
        router = self.loader.weight(Projection(f"{prefix}.mlp.gate", experts.count, self.spec.hidden_size))
        return MoE(experts, router, *self.experts(f"{prefix}.mlp.experts"))
