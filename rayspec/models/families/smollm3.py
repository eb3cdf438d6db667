"""SmolLM3: Llama, with no RoPE in some layers."""

from typing import Any

from rayspec.models.families.llama import Family
from rayspec.models.specs.model_spec import LayerSpec, ModelSpec


class SmolLM3(Family):
    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        rotates = config.no_rope_layers[index]  # despite its name
        return super().describe_layer(config, spec, index) if rotates else spec.stack[index]
