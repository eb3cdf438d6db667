"""Phi-3 and Phi-4: Llama, with fused matrices, and RoPE on a part of each head."""

from typing import Any

from rayspec.models.families.llama import Family, with_mixer
from rayspec.models.layers.layer import Part
from rayspec.models.specs.model_spec import Attention, LayerSpec, ModelSpec
from rayspec.models.specs.rope import rope_of
from rayspec.models.specs.sharding import scaled
from rayspec.models.weights.loader import Projection


class Phi3(Family):
    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        return with_mixer(spec.stack[index], rope=rope_of(config, spec, spec.attention.head_size, partial=True))

    def qkv(self, prefix: str, spec: Attention, inputs: int) -> list[Projection]:
        (heads, kv_heads), size, outputs = self.shard.heads(spec), spec.head_size, spec.heads + 2 * spec.kv_heads
        parts = (heads, 0), (kv_heads, spec.heads), (kv_heads, spec.heads + spec.kv_heads)
        return [
            Projection(f"{prefix}.qkv_proj", outputs * size, inputs, scaled(own, size, n * size)) for own, n in parts
        ]

    def feed_forward(self, prefix: str, index: int) -> Part:
        return self.mlp(
            self.fused(f"{prefix}.mlp.gate_up_proj", f"{prefix}.mlp.down_proj", self.spec.stack[index].mlp_size)
        )
