"""SmolLM3: Llama, with no RoPE in some layers."""

from rayspec.models.families.llama import Family
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import LayerSpec, ModelSpec


class SmolLM3(Family):
    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        uses_rope = config.no_rope_layers[layer_index]  # Despite its name, this list has 1 for a layer with RoPE.
        if not uses_rope:
            return spec.stack[layer_index]
        return super().describe_layer(config, spec, layer_index)
