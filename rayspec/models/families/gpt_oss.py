"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

import dataclasses
from typing import Any

from rayspec.kernels.activation import Activation
from rayspec.models.families.llama import Family
from rayspec.models.layers.feed_forward import MoE
from rayspec.models.layers.layer import Part
from rayspec.models.specs.model_spec import Experts, LayerSpec, ModelSpec
from rayspec.models.weights.checkpoint import OneExpert
from rayspec.models.weights.loader import Projection


class GptOss(Family):
    @classmethod
    def describe(cls, config: Any, spec: ModelSpec) -> ModelSpec:
        return dataclasses.replace(
            super().describe(config, spec),
            experts=Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size),
            activation=Activation(config.swiglu_alpha, shift=1, limit=config.swiglu_limit),
        )

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        return LayerSpec(super().describe_layer(config, spec, index).mixer, 0, sparse=True)

    def mixer(self, prefix: str, index: int) -> Part:
        layer = self.attention(f"{prefix}.self_attn", index)
        sinks = self.loader.vector(f"{prefix}.self_attn.sinks", layer.spec.heads, self.shard.heads(layer.spec)[0])
        return dataclasses.replace(layer, reach=dataclasses.replace(layer.reach, sinks=sinks))

    def feed_forward(self, prefix: str, index: int) -> Part:
        experts = self.spec.experts
        assert experts is not None
        hidden, size = self.spec.hidden_size, experts.intermediate_size
        part = self.shard.part(size)
        alternate = [range(2 * part.start + first, 2 * part.stop, 2) for first in (0, 1)]  # the rows of gate and up
        each = []
        for expert in range(experts.count):
            own = OneExpert(self.loader.checkpoint, expert, experts.count, transposed=True)
            widening = [
                Projection(f"{prefix}.mlp.experts.gate_up_proj", 2 * size, hidden, rows, None, own)
                for rows in alternate
            ]
            each.append([*widening, Projection(f"{prefix}.mlp.experts.down_proj", hidden, size, None, part, own)])
        router = self.loader.weight(Projection(f"{prefix}.mlp.router", experts.count, hidden))
        return MoE(experts, router, *self.stack(each))
