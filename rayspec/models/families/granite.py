"""Granite 3 and 4: Llama, with constant factors on the embedding, the attention, the residuals and the logits."""

import dataclasses

from rayspec.models.families.llama import Family, replace_attention
from rayspec.models.layers.layer import Sublayer
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import LayerSpec, ModelSpec, Rope


class Granite(Family):
    @classmethod
    def describe(cls, config: HfConfig, spec: ModelSpec) -> ModelSpec:
        return dataclasses.replace(
            super().describe(config, spec),
            embedding_scale=config.embedding_multiplier,
            residual_scale=config.residual_multiplier,
            logit_scale=1 / config.logits_scaling,
        )

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        layer = super().describe_layer(config, spec, layer_index)
        return replace_attention(layer, scale=config.attention_multiplier)


class Granite4(Granite):
    """The Granite 4 models that have neither Mamba layers nor experts."""

    @classmethod
    def supports(cls, config: HfConfig) -> bool:
        if not super().supports(config) or config.num_local_experts:
            return False
        return set(config.layer_types) == {"full_attention"}

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        layer = super().describe_layer(config, spec, layer_index)
        if config.position_embedding_type != "rope":
            layer = replace_attention(layer, rope=Rope())
        return LayerSpec(layer.mixer, mlp_size=config.shared_intermediate_size)

    def load_feed_forward(self, prefix: str, layer_index: int) -> Sublayer:
        projections = self.fused_mlp_projections(
            gate_up_name=f"{prefix}.shared_mlp.input_linear",
            down_name=f"{prefix}.shared_mlp.output_linear",
            intermediate_size=self.spec.stack[layer_index].mlp_size,
        )
        return self.load_mlp(projections)
