"""Llama, Mistral and Qwen2. Every other family overrides what it does differently."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayspec.kernels.interface import AttentionParameters
from rayspec.kernels.weight import Weight
from rayspec.models.decoder import DecoderWeights
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.layers.feed_forward import ExpertWeights, Mlp
from rayspec.models.layers.layer import DecoderLayer, PreNormLayer, Sublayer
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import Attention, LayerSpec, ModelSpec
from rayspec.models.specs.rope import get_rope
from rayspec.models.specs.sharding import head_channels
from rayspec.models.specs.tensor_names import DECODER_PREFIXES, LM_HEAD_WEIGHT
from rayspec.models.weights.checkpoint import ExpertView, Tensors
from rayspec.models.weights.loader import WeightLoader
from rayspec.models.weights.projection import Projection


@dataclass(slots=True, frozen=True)
class MlpProjections:
    """Where a checkpoint has the matrices of one MLP or expert, and this rank's part of each."""

    gate: Projection
    up: Projection
    down: Projection


class Family:
    """Maps a config onto a `ModelSpec`, and then a checkpoint's tensors onto layers.

    The class methods read the config, in the driver. An instance loads one rank's weights, in a worker.
    """

    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # The family runs these `layer_types`.
    norm_offset = 0  # This is added to each stored weight of a norm.
    normed_heads: tuple[str, ...] = ()  # These projections, among "q", "k" and "v", have a norm on each head.

    @classmethod
    def supports(cls, config: HfConfig) -> bool:
        """Return whether the family runs this config of its `model_type`. Any other config is left to transformers."""
        return config.hidden_act == "silu"

    @classmethod
    def describe(cls, config: HfConfig, spec: ModelSpec) -> ModelSpec:
        """Complete a spec that has only what all configs say in the same way. Its layers have no RoPE yet."""
        stack = tuple(cls.describe_layer(config, spec, layer_index) for layer_index in range(spec.layers))
        return dataclasses.replace(spec, stack=stack)

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        rope = get_rope(config, spec, spec.attention.head_size)
        return replace_attention(spec.stack[layer_index], rope=rope)

    def __init__(self, loader: WeightLoader) -> None:
        self.loader = loader
        self.spec = loader.spec
        self.shard = loader.shard
        # A checkpoint may have tensors that begin or end with these names, and that the family does not read.
        self.unused_tensors = [LM_HEAD_WEIGHT]

    def load(self) -> DecoderWeights:
        """Load this rank's weights, and refuse a checkpoint that has weights which the family does not use."""
        embed_tokens, lm_head = self.loader.embedding_and_lm_head()
        layers = [self.load_layer(f"model.layers.{index}", index) for index in range(self.spec.layers)]
        norm = self.load_norm("model.norm")

        for prefix in DECODER_PREFIXES:
            self.loader.checkpoint.require_all_read(harmless=tuple(self.unused_tensors), under=prefix)
        return DecoderWeights(embed_tokens, layers, norm, lm_head, self.loader.operand_dtype)

    def load_layer(self, prefix: str, layer_index: int) -> DecoderLayer:
        return PreNormLayer(
            input_layernorm=self.load_norm(f"{prefix}.input_layernorm"),
            post_attention_layernorm=self.load_norm(f"{prefix}.post_attention_layernorm"),
            mixer=self.load_mixer(prefix, layer_index),
            mlp=self.load_feed_forward(prefix, layer_index),
        )

    def load_norm(self, name: str, size: int | None = None) -> Tensor:
        """Load an RMS norm's weight, whose size is the hidden size unless it is given."""
        weight = self.loader.vector(f"{name}.weight", size or self.spec.hidden_size)
        return weight + self.norm_offset

    def load_mixer(self, prefix: str, layer_index: int) -> Sublayer:
        """Load the attention, or the recurrent sublayer, of the layer with this prefix."""
        return self.load_attention(f"{prefix}.self_attn", layer_index)

    def load_attention(self, prefix: str, layer_index: int, input_size: int | None = None) -> SelfAttention:
        """Load a `self_attn` module, whose input size is the hidden size unless it is given."""
        attention = self.spec.attention_layers[layer_index]
        hidden_size = self.spec.hidden_size
        input_size = input_size or hidden_size

        qkv_projections = self.query_projections(prefix, attention, input_size)
        if not attention.shares_kv:
            qkv_projections += self.key_value_projections(prefix, attention, input_size)

        local_channels = head_channels(self.shard.heads(attention).heads, attention.head_size)
        o_proj = Projection(
            f"{prefix}.o_proj", hidden_size, attention.heads * attention.head_size, columns=local_channels
        )

        parameters = AttentionParameters(scale=attention.scale, cap=attention.cap)
        if attention.window:
            parameters = dataclasses.replace(parameters, window=attention.window)

        return SelfAttention(
            layer_index=layer_index,
            spec=attention,
            parameters=parameters,
            head_norms=self._load_head_norms(prefix, attention),
            qkv=self.loader.fused_weight(*qkv_projections),
            out=self.loader.weight(o_proj),
        )

    def query_projections(self, prefix: str, attention: Attention, input_size: int) -> list[Projection]:
        """Say where the checkpoint has this rank's queries."""
        output_size = attention.heads * attention.head_size
        rows = head_channels(self.shard.heads(attention).heads, attention.head_size)
        return [Projection(f"{prefix}.q_proj", output_size, input_size, rows=rows)]

    def key_value_projections(self, prefix: str, attention: Attention, input_size: int) -> list[Projection]:
        """Say where the checkpoint has this rank's keys, and then its values."""
        output_size = attention.kv_heads * attention.head_size
        rows = head_channels(self.shard.heads(attention).kv_heads, attention.head_size)

        k_proj = Projection(f"{prefix}.k_proj", output_size, input_size, rows=rows)
        if attention.keys_are_values:
            return [k_proj, k_proj]
        return [k_proj, Projection(f"{prefix}.v_proj", output_size, input_size, rows=rows)]

    def load_head_norm(self, prefix: str, projection: str, head_size: int) -> Tensor:
        """Load the norm that every head of the projection "q", "k" or "v" has."""
        return self.load_norm(f"{prefix}.{projection}_norm", head_size)

    def _load_head_norms(self, prefix: str, attention: Attention) -> Tensor | None:
        """Return a norm's weight for each of the leading heads of qkv that has a norm: [heads, head_size]."""
        local = self.shard.heads(attention)
        num_heads = {"q": len(local.heads)}
        if not attention.shares_kv:
            num_heads["k"] = len(local.kv_heads)
            num_heads["v"] = len(local.kv_heads)

        norms = []
        for projection in self.normed_heads:
            if projection in num_heads:
                weight = self.load_head_norm(prefix, projection, attention.head_size)
                norms.append(weight.expand(num_heads[projection], -1))

        if not norms:
            return None
        return torch.cat(norms)

    def load_feed_forward(self, prefix: str, layer_index: int) -> Sublayer:
        """Load the MLP, or the mixture of experts, of the layer with this prefix."""
        intermediate_size = self.spec.stack[layer_index].mlp_size
        return self.load_mlp(self.mlp_projections(f"{prefix}.mlp", intermediate_size))

    def load_mlp(self, projections: MlpProjections) -> Mlp:
        gate_up = self.loader.fused_weight(projections.gate, projections.up)
        down = self.loader.weight(projections.down)
        return Mlp(gate_up, down)

    def load_router(self, name: str, num_outputs: int) -> Weight:
        """Load the small matrix of a router or a gate, which `target.quantize` leaves as it is."""
        return self.loader.weight(Projection(name, num_outputs, self.spec.hidden_size, least_bits=16))

    def load_experts(self, prefix: str) -> ExpertWeights:
        """Load an `experts` module. A checkpoint can have tensors for each expert, or tensors that hold them all."""
        assert self.spec.experts is not None
        num_experts = self.spec.experts.count
        intermediate_size = self.spec.experts.intermediate_size
        is_stacked = f"{prefix}.down_proj" in self.loader.checkpoint

        experts = []
        for expert_index in range(num_experts):
            if is_stacked:
                view = ExpertView(self.loader.checkpoint, expert_index, num_experts)
                projections = self.fused_mlp_projections(
                    f"{prefix}.gate_up_proj", f"{prefix}.down_proj", intermediate_size, tensors=view
                )
            else:
                projections = self.mlp_projections(f"{prefix}.{expert_index}", intermediate_size)
            experts.append(projections)
        return self.load_expert_weights(experts)

    def load_expert_weights(self, experts: list[MlpProjections]) -> ExpertWeights:
        """Load every expert's gate and up as one matrix, and every expert's down as another."""
        gate_up_proj = self.loader.expert_weights([[expert.gate, expert.up] for expert in experts])
        (down_proj,) = self.loader.expert_weights([[expert.down] for expert in experts])
        return ExpertWeights(gate_up_proj, down_proj)

    def mlp_projections(self, prefix: str, intermediate_size: int) -> MlpProjections:
        """Describe an MLP that is stored as gate_proj, up_proj and down_proj."""
        hidden_size = self.spec.hidden_size
        channels = self.shard.partition(intermediate_size)
        return MlpProjections(
            gate=Projection(f"{prefix}.gate_proj", intermediate_size, hidden_size, rows=channels),
            up=Projection(f"{prefix}.up_proj", intermediate_size, hidden_size, rows=channels),
            down=Projection(f"{prefix}.down_proj", hidden_size, intermediate_size, columns=channels),
        )

    def fused_mlp_projections(
        self, gate_up_name: str, down_name: str, intermediate_size: int, tensors: Tensors | None = None
    ) -> MlpProjections:
        """Describe an MLP whose gate and up are stored as one matrix, with all the gate's rows first."""
        hidden_size = self.spec.hidden_size
        channels = self.shard.partition(intermediate_size)
        up_rows = range(intermediate_size + channels.start, intermediate_size + channels.stop)
        return MlpProjections(
            gate=Projection(gate_up_name, 2 * intermediate_size, hidden_size, rows=channels, tensors=tensors),
            up=Projection(gate_up_name, 2 * intermediate_size, hidden_size, rows=up_rows, tensors=tensors),
            down=Projection(down_name, hidden_size, intermediate_size, columns=channels, tensors=tensors),
        )


def replace_attention(layer: LayerSpec, **changes: Any) -> LayerSpec:
    """Return a layer whose `Attention` has these fields changed."""
    return dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, **changes))
