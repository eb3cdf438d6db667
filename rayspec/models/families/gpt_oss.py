"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

import dataclasses

from rayspec.kernels.activation import Activation
from rayspec.models.families.llama import Family, MlpProjections
from rayspec.models.layers.feed_forward import MoE
from rayspec.models.layers.layer import Sublayer
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import Experts, LayerSpec, ModelSpec
from rayspec.models.weights.checkpoint import ExpertView
from rayspec.models.weights.projection import Projection


class GptOss(Family):
    @classmethod
    def describe(cls, config: HfConfig, spec: ModelSpec) -> ModelSpec:
        return dataclasses.replace(
            super().describe(config, spec),
            experts=Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size),
            activation=Activation(slope=config.swiglu_alpha, shift=1, limit=config.swiglu_limit),
        )

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        layer = super().describe_layer(config, spec, layer_index)
        return LayerSpec(layer.mixer, mlp_size=0, sparse=True)

    def load_mixer(self, prefix: str, layer_index: int) -> Sublayer:
        attention = self.load_attention(f"{prefix}.self_attn", layer_index)
        local_heads = self.shard.heads(attention.spec).heads
        sinks = self.loader.vector(f"{prefix}.self_attn.sinks", attention.spec.heads, local_heads)
        parameters = dataclasses.replace(attention.parameters, sinks=sinks)
        return dataclasses.replace(attention, parameters=parameters)

    def load_feed_forward(self, prefix: str, layer_index: int) -> Sublayer:
        experts = self.spec.experts
        assert experts is not None
        router = self.load_router(f"{prefix}.mlp.router", experts.count)

        # A GGUF file has separate matrices for the gate and for up, which its source presents for each expert.
        if f"{prefix}.mlp.experts.0.down_proj.bias" in self.loader.checkpoint:
            return MoE(experts, router, self.load_experts(f"{prefix}.mlp.experts"))

        projections = []
        for expert_index in range(experts.count):
            view = ExpertView(self.loader.checkpoint, expert_index, experts.count, is_transposed=True)
            projections.append(self._expert_projections(f"{prefix}.mlp.experts", experts.intermediate_size, view))
        return MoE(experts, router, self.load_expert_weights(projections))

    def _expert_projections(self, prefix: str, intermediate_size: int, view: ExpertView) -> MlpProjections:
        """Describe one expert. Its gate_up_proj has the gate in its even rows, and up in its odd rows."""
        hidden_size = self.spec.hidden_size
        channels = self.shard.partition(intermediate_size)
        gate_rows = range(2 * channels.start, 2 * channels.stop, 2)
        up_rows = range(2 * channels.start + 1, 2 * channels.stop, 2)

        gate_up_name = f"{prefix}.gate_up_proj"
        return MlpProjections(
            gate=Projection(gate_up_name, 2 * intermediate_size, hidden_size, rows=gate_rows, tensors=view),
            up=Projection(gate_up_name, 2 * intermediate_size, hidden_size, rows=up_rows, tensors=view),
            down=Projection(f"{prefix}.down_proj", hidden_size, intermediate_size, columns=channels, tensors=view),
        )
