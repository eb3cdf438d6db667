"""Qwen3 and Qwen3-MoE: Llama, with norms on the queries and the keys."""

import dataclasses

from rayspec.models.families.llama import Family
from rayspec.models.layers.feed_forward import MoE
from rayspec.models.layers.layer import Sublayer
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import Experts, LayerSpec, ModelSpec


class Qwen3(Family):
    normed_heads = ("q", "k")


class Qwen3Moe(Qwen3):
    @classmethod
    def describe(cls, config: HfConfig, spec: ModelSpec) -> ModelSpec:
        experts = Experts(
            config.num_experts,
            config.num_experts_per_tok,
            config.moe_intermediate_size,
            normalise=config.norm_topk_prob,
        )
        return dataclasses.replace(super().describe(config, spec), experts=experts)

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        layer = super().describe_layer(config, spec, layer_index)
        if layer_index in config.mlp_only_layers or (layer_index + 1) % config.decoder_sparse_step != 0:
            return layer
        return LayerSpec(layer.mixer, mlp_size=0, sparse=True)

    def load_feed_forward(self, prefix: str, layer_index: int) -> Sublayer:
        experts = self.spec.experts
        if experts is None or not self.spec.stack[layer_index].sparse:
            return super().load_feed_forward(prefix, layer_index)

        router = self.load_router(f"{prefix}.mlp.gate", experts.count)
        return MoE(experts, router, self.load_experts(f"{prefix}.mlp.experts"))
