"""Granite 3 and 4: Llama, with four constant factors."""

import dataclasses
from typing import Any

from rayspec.models.families.llama import Family, with_mixer
from rayspec.models.layers.layer import Part
from rayspec.models.specs.model_spec import LayerSpec, ModelSpec, Rope


class Granite(Family):
    @classmethod
    def describe(cls, config: Any, spec: ModelSpec) -> ModelSpec:
        return dataclasses.replace(
            super().describe(config, spec),
            embedding_scale=config.embedding_multiplier,
            residual_scale=config.residual_multiplier,
            logit_scale=1 / config.logits_scaling,
        )

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        return with_mixer(super().describe_layer(config, spec, index), scale=config.attention_multiplier)


class Granite4(Granite):
    """Those of Granite 4 that have neither Mamba layers nor experts."""

    @classmethod
    def runs(cls, config: Any) -> bool:
        return super().runs(config) and not config.num_local_experts and set(config.layer_types) == {"full_attention"}

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        mixer = super().describe_layer(config, spec, index).mixer
        layer = LayerSpec(mixer, config.shared_intermediate_size)
        return layer if config.position_embedding_type == "rope" else with_mixer(layer, rope=Rope())

    def feed_forward(self, prefix: str, index: int) -> Part:
        gate_up, down = (f"{prefix}.shared_mlp.{name}_linear" for name in ("input", "output"))
        return self.mlp(self.fused(gate_up, down, self.spec.stack[index].mlp_size))
