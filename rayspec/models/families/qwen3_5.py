"""Qwen3.5 and its successors: recurrent layers, with gated attention in some layers."""

import dataclasses

import torch

from rayspec.errors import ModelError
from rayspec.kernels.interface import DeltaWeights
from rayspec.models.families.llama import Family, replace_attention
from rayspec.models.layers.delta_net import GatedDeltaNet
from rayspec.models.layers.feed_forward import MoE, SharedExpert
from rayspec.models.layers.layer import Sublayer
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import Attention, DeltaNet, Experts, LayerSpec, ModelSpec
from rayspec.models.specs.rope import get_rope
from rayspec.models.specs.sharding import head_channels
from rayspec.models.weights.projection import Projection
from rayspec.protocol import CONVOLUTION_WIDTH

# q_proj has each head's query and then that head's gate. These are the indices of the two halves.
_QUERY_HALF = 0
_GATE_HALF = 1


class Qwen35(Family):
    layer_types = (*Family.layer_types, "linear_attention")
    norm_offset = 1
    normed_heads = ("q", "k")

    @classmethod
    def describe(cls, config: HfConfig, spec: ModelSpec) -> ModelSpec:
        spec = dataclasses.replace(spec, mtp_layers=getattr(config, "mtp_num_hidden_layers", 0))
        return super().describe(config, spec)

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        layer = spec.stack[layer_index]
        if config.layer_types[layer_index] != "linear_attention":
            rope = get_rope(config, spec, config.head_dim, partial_rotary=True)
            return replace_attention(layer, rope=rope, gated=True)

        conv_width = config.linear_conv_kernel_dim
        if conv_width != CONVOLUTION_WIDTH:
            raise ModelError(f"{spec.source} has a convolution {conv_width} wide. Only {CONVOLUTION_WIDTH} can run.")

        delta_net = DeltaNet(
            heads=config.linear_num_value_heads,
            kv_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
        )
        return LayerSpec(delta_net, layer.mlp_size)

    def load_mixer(self, prefix: str, layer_index: int) -> Sublayer:
        mixer = self.spec.stack[layer_index].mixer
        if isinstance(mixer, DeltaNet):
            return self._load_delta_net(f"{prefix}.linear_attn", layer_index, mixer)

        gate_proj = self.loader.weight(*self._q_proj_halves(f"{prefix}.self_attn", mixer, _GATE_HALF))
        attention = self.load_attention(f"{prefix}.self_attn", layer_index)
        return dataclasses.replace(attention, gate_proj=gate_proj)

    def query_projections(self, prefix: str, attention: Attention, input_size: int) -> list[Projection]:
        return self._q_proj_halves(prefix, attention, _QUERY_HALF)

    def _q_proj_halves(self, prefix: str, attention: Attention, half: int) -> list[Projection]:
        """Describe either the query or the gate of each of this rank's heads."""
        head_size = attention.head_size
        output_size = 2 * attention.heads * head_size

        projections = []
        for head in self.shard.heads(attention).heads:
            start = (2 * head + half) * head_size
            rows = range(start, start + head_size)
            projections.append(Projection(f"{prefix}.q_proj", output_size, self.spec.hidden_size, rows=rows))
        return projections

    def _load_delta_net(self, prefix: str, layer_index: int, delta_net: DeltaNet) -> GatedDeltaNet:
        hidden_size = self.spec.hidden_size
        key_dim = delta_net.kv_heads * delta_net.key_size
        value_dim = delta_net.heads * delta_net.value_size
        conv_dim = 2 * key_dim + value_dim

        # in_proj_qkv and conv1d have all the queries, then all the keys, and then all the values.
        value_heads, key_heads = self.shard.heads(delta_net)
        qkv_channels = [
            head_channels(key_heads, delta_net.key_size),
            head_channels(key_heads, delta_net.key_size, offset=key_dim),
            head_channels(value_heads, delta_net.value_size, offset=2 * key_dim),
        ]
        value_channels = head_channels(value_heads, delta_net.value_size)

        qkv = [Projection(f"{prefix}.in_proj_qkv", conv_dim, hidden_size, rows=rows) for rows in qkv_channels]
        z = Projection(f"{prefix}.in_proj_z", value_dim, hidden_size, rows=value_channels)
        b = Projection(f"{prefix}.in_proj_b", delta_net.heads, hidden_size, rows=value_heads, least_bits=16)
        a = Projection(f"{prefix}.in_proj_a", delta_net.heads, hidden_size, rows=value_heads, least_bits=16)
        out_proj = Projection(f"{prefix}.out_proj", hidden_size, value_dim, columns=value_channels)

        conv_weight = self._load_conv_weight(f"{prefix}.conv1d.weight", conv_dim, qkv_channels)
        a_log = self.loader.vector(f"{prefix}.A_log", delta_net.heads, value_heads)
        dt_bias = self.loader.vector(f"{prefix}.dt_bias", delta_net.heads, value_heads)
        decay_rates = -a_log.double().exp().float()  # This is done in float64, so that no maths library changes a bit.
        norm = self.loader.vector(f"{prefix}.norm.weight", delta_net.value_size)

        return GatedDeltaNet(
            layer_index=layer_index,
            in_proj_qkvz=self.loader.fused_weight(*qkv, z),
            in_proj_ba=self.loader.fused_weight(b, a),
            delta_weights=DeltaWeights(conv_weight, decay_rates, dt_bias),
            head_norms=norm.repeat(len(value_heads), 1),
            out_proj=self.loader.weight(out_proj),
        )

    def _load_conv_weight(self, name: str, conv_dim: int, channel_ranges: list[range]) -> torch.Tensor:
        """Load these channels of a depthwise convolution, as float32 [CONVOLUTION_WIDTH, channels]."""
        shape = (conv_dim, 1, CONVOLUTION_WIDTH)
        pieces = [self.loader.checkpoint.read(name, shape, channels) for channels in channel_ranges]
        by_channel = torch.cat(pieces)[:, 0]
        return by_channel.T.to(self.loader.kernels.device, torch.float32).contiguous()


class Qwen35Moe(Qwen35):
    """Every layer has experts, and one shared expert, whose size is the layer's `mlp_size`."""

    @classmethod
    def describe(cls, config: HfConfig, spec: ModelSpec) -> ModelSpec:
        experts = Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
        return dataclasses.replace(super().describe(config, spec), experts=experts)

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        layer = super().describe_layer(config, spec, layer_index)
        return LayerSpec(layer.mixer, mlp_size=config.shared_expert_intermediate_size, sparse=True)

    def load_feed_forward(self, prefix: str, layer_index: int) -> Sublayer:
        experts = self.spec.experts
        assert experts is not None

        shared_size = self.spec.stack[layer_index].mlp_size
        shared_expert = SharedExpert(
            mlp=self.load_mlp(self.mlp_projections(f"{prefix}.mlp.shared_expert", shared_size)),
            gate=self.load_router(f"{prefix}.mlp.shared_expert_gate", 1),
        )
        router = self.load_router(f"{prefix}.mlp.gate", experts.count)
        return MoE(experts, router, self.load_experts(f"{prefix}.mlp.experts"), shared_expert=shared_expert)
