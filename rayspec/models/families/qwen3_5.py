"""Qwen3.5 and its successors: recurrent layers, with gated attention in some places."""

import dataclasses
from typing import Any

import torch

from rayspec.errors import ModelError
from rayspec.kernels.interface import DeltaWeights
from rayspec.models.families.llama import Family, with_mixer
from rayspec.models.layers.delta_net import GatedDeltaNet
from rayspec.models.layers.feed_forward import MoE
from rayspec.models.layers.layer import Part
from rayspec.models.specs.model_spec import Attention, DeltaNet, Experts, LayerSpec, ModelSpec
from rayspec.models.specs.rope import rope_of
from rayspec.models.specs.sharding import scaled
from rayspec.models.weights.loader import Projection
from rayspec.protocol import CONVOLUTION_WIDTH


class Qwen35(Family):
    norm_offset = 1
    normed_heads = "qk"
    mixers = (*Family.mixers, "linear_attention")

    @classmethod
    def describe(cls, config: Any, spec: ModelSpec) -> ModelSpec:
        return super().describe(
            config, dataclasses.replace(spec, mtp_layers=getattr(config, "mtp_num_hidden_layers", 0))
        )

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        layer = spec.stack[index]
        if config.layer_types[index] != "linear_attention":
            return with_mixer(layer, rope=rope_of(config, spec, config.head_dim, partial=True), gated=True)
        if (width := config.linear_conv_kernel_dim) != CONVOLUTION_WIDTH:
            raise ModelError(f"{spec.source} has a convolution {width} wide. Only {CONVOLUTION_WIDTH} can run.")
        heads = config.linear_num_value_heads, config.linear_num_key_heads
        return LayerSpec(DeltaNet(*heads, config.linear_key_head_dim, config.linear_value_head_dim), layer.mlp_size)

    def mixer(self, prefix: str, index: int) -> Part:
        if isinstance(spec := self.spec.stack[index].mixer, DeltaNet):
            return self._delta_net(f"{prefix}.linear_attn", index, spec)
        gate = self.loader.weight(*self._halves(f"{prefix}.self_attn", spec, 1))
        return dataclasses.replace(self.attention(f"{prefix}.self_attn", index), gate=gate)

    def qkv(self, prefix: str, spec: Attention, inputs: int) -> list[Projection]:
        return [*self._halves(prefix, spec, 0), *super().qkv(prefix, spec, inputs)[1:]]

    def _halves(self, prefix: str, spec: Attention, half: int) -> list[Projection]:
        """q_proj has each head's query and then its gate."""
        size, shape = spec.head_size, (2 * spec.heads * spec.head_size, self.spec.hidden_size)
        firsts = ((2 * head + half) * size for head in self.shard.heads(spec)[0])
        return [Projection(f"{prefix}.q_proj", *shape, range(first, first + size)) for first in firsts]

    def _delta_net(self, prefix: str, index: int, spec: DeltaNet) -> GatedDeltaNet:
        loader, hidden, (heads, key_heads) = self.loader, self.spec.hidden_size, self.shard.heads(spec)
        keys, values, own = spec.kv_heads * spec.key_size, spec.heads * spec.value_size, scaled(heads, spec.value_size)
        channels = [*(scaled(key_heads, spec.key_size, first) for first in (0, keys)), scaled(own, 1, 2 * keys)]
        qkv = [Projection(f"{prefix}.in_proj_qkv", 2 * keys + values, hidden, rows) for rows in channels]
        shape = 2 * keys + values, 1, CONVOLUTION_WIDTH
        aux_layers = torch.cat([loader.checkpoint.read(f"{prefix}.conv1d.weight", shape, rows) for rows in channels])[
            :, 0
        ]
        logs, biases = (loader.vector(f"{prefix}.{name}", spec.heads, heads) for name in ("A_log", "dt_bias"))
        rates = -logs.double().exp().float()  # in float64, so that no maths library changes a bit
        return GatedDeltaNet(
            index,
            loader.weight(*qkv, Projection(f"{prefix}.in_proj_z", values, hidden, own)),
            loader.weight(*(Projection(f"{prefix}.in_proj_{name}", spec.heads, hidden, heads) for name in "ba")),
            DeltaWeights(aux_layers.T.to(loader.kernels.device, torch.float32).contiguous(), rates, biases),
            loader.vector(f"{prefix}.norm.weight", spec.value_size).repeat(len(heads), 1),
            loader.weight(Projection(f"{prefix}.out_proj", hidden, values, columns=own)),
        )


class Qwen35Moe(Qwen35):
    @classmethod
    def describe(cls, config: Any, spec: ModelSpec) -> ModelSpec:
        experts = Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
        return dataclasses.replace(super().describe(config, spec), experts=experts)

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        mixer = super().describe_layer(config, spec, index).mixer
        return LayerSpec(mixer, config.shared_expert_intermediate_size, sparse=True)

    def feed_forward(self, prefix: str, index: int) -> Part:
        experts, hidden, prefix = self.spec.experts, self.spec.hidden_size, f"{prefix}.mlp"
        assert experts is not None
        mlp = self.mlp(self.separate(f"{prefix}.shared_expert", self.spec.stack[index].mlp_size))
        gate = self.loader.weight(Projection(f"{prefix}.shared_expert_gate", 1, hidden))
        router = self.loader.weight(Projection(f"{prefix}.gate", experts.count, hidden))
        return MoE(experts, router, *self.experts(f"{prefix}.experts"), shared=(mlp, gate))
