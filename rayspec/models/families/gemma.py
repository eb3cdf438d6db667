"""Gemma 2 and 3: a norm before and after each sublayer, GELU, and soft caps."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.activation import GELU
from rayspec.models.families.llama import Family, replace_attention
from rayspec.models.forward.context import ForwardContext
from rayspec.models.layers.layer import DecoderLayer, Sublayer
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import LayerSpec, ModelSpec
from rayspec.models.specs.rope import get_rope


@dataclass(slots=True, frozen=True)
class GemmaLayer:
    """A decoder layer with a norm before and after each sublayer."""

    input_layernorm: Tensor
    post_attention_layernorm: Tensor
    pre_feedforward_layernorm: Tensor
    post_feedforward_layernorm: Tensor
    self_attn: Sublayer
    mlp: Sublayer

    def forward(self, context: ForwardContext) -> None:
        self.forward_attention(context)

        hidden_states = context.norm_residual(self.pre_feedforward_layernorm)
        hidden_states = self.mlp.forward(context, hidden_states)
        hidden_states = context.all_reduce_and_norm(hidden_states, self.post_feedforward_layernorm)
        context.add_to_residual(hidden_states)

    def forward_attention(self, context: ForwardContext) -> None:
        hidden_states = context.norm_residual(self.input_layernorm)
        hidden_states = self.self_attn.forward(context, hidden_states)
        hidden_states = context.all_reduce_and_norm(hidden_states, self.post_attention_layernorm)
        context.add_to_residual(hidden_states)


class Gemma2(Family):
    norm_offset = 1

    @classmethod
    def supports(cls, config: HfConfig) -> bool:
        is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        return config.hidden_activation == "gelu_pytorch_tanh" and not is_bidirectional

    @classmethod
    def describe(cls, config: HfConfig, spec: ModelSpec) -> ModelSpec:
        # The scale is rounded to the model's dtype, as it was in training.
        embedding_scale = torch.tensor(spec.hidden_size**0.5, dtype=getattr(torch, spec.dtype))
        return dataclasses.replace(
            super().describe(config, spec),
            activation=GELU,
            embedding_scale=float(embedding_scale),
            logit_cap=config.final_logit_softcapping or 0.0,
        )

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        return replace_attention(
            super().describe_layer(config, spec, layer_index),
            scale=config.query_pre_attn_scalar**-0.5,
            cap=config.attn_logit_softcapping or 0.0,
        )

    def load_layer(self, prefix: str, layer_index: int) -> DecoderLayer:
        return self.load_gemma_layer(prefix, layer_index)

    def load_gemma_layer(self, prefix: str, layer_index: int) -> GemmaLayer:
        return GemmaLayer(
            input_layernorm=self.load_norm(f"{prefix}.input_layernorm"),
            post_attention_layernorm=self.load_norm(f"{prefix}.post_attention_layernorm"),
            pre_feedforward_layernorm=self.load_norm(f"{prefix}.pre_feedforward_layernorm"),
            post_feedforward_layernorm=self.load_norm(f"{prefix}.post_feedforward_layernorm"),
            self_attn=self.load_mixer(prefix, layer_index),
            mlp=self.load_feed_forward(prefix, layer_index),
        )


class Gemma3(Gemma2):
    """Gemma 2 with norms on the queries and keys in place of the cap on attention, and a RoPE for each layer type."""

    normed_heads = ("q", "k")

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        rope = get_rope(config, spec, spec.attention.head_size, layer_type=config.layer_types[layer_index])
        return replace_attention(spec.stack[layer_index], rope=rope, scale=config.query_pre_attn_scalar**-0.5)
