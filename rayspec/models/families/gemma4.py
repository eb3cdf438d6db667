"""Gemma 4. Its sizes differ in what they add to Gemma 3: shared KV, an embedding for each layer, or experts."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.activation import GELU
from rayspec.kernels.weight import Weight
from rayspec.models.families.gemma import Gemma2, GemmaLayer
from rayspec.models.families.llama import replace_attention
from rayspec.models.forward.context import ForwardContext
from rayspec.models.layers.feed_forward import MoE
from rayspec.models.layers.layer import DecoderLayer
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import Experts, LayerSpec, ModelSpec
from rayspec.models.specs.rope import get_rope
from rayspec.models.weights.projection import Projection


def _per_layer_inputs(context: ForwardContext) -> Tensor:
    """Return the buffer that has every layer's further input, side by side: [rows, layers * layer_input_size]."""
    spec = context.model.spec
    return context.buffer("per_layer_inputs", spec.layers * spec.layer_input_size)


@dataclass(slots=True, frozen=True)
class PerLayerInputs:
    """Makes a small further input for every layer, from the token and from its embedding. It runs before layer 0."""

    embed_tokens_per_layer: Weight
    per_layer_model_projection: Weight
    per_layer_projection_norm: Tensor  # This is [layers, layer_input_size].

    def forward(self, context: ForwardContext) -> None:
        inputs = _per_layer_inputs(context)
        context.linear(self.per_layer_model_projection, context.current_residual(), out=inputs)
        context.scale_in_place(inputs, context.hidden_size**-0.5)
        context.kernels.norm_heads(inputs, self.per_layer_projection_norm, context.norm_epsilon)

        embeddings = context.buffer("per_layer_embeddings", inputs.shape[1])
        context.embed(self.embed_tokens_per_layer, out=embeddings)
        context.scale_in_place(embeddings, context.model.spec.layer_input_size**0.5)

        context.add_in_place(inputs, embeddings)
        context.scale_in_place(inputs, 0.5**0.5)


@dataclass(slots=True, frozen=True)
class PerLayerInputGate:
    """Adds one layer's further input to the residual stream. Every rank has the whole of these weights."""

    layer_index: int
    per_layer_input_gate: Weight
    per_layer_projection: Weight
    post_per_layer_input_norm: Tensor

    def forward(self, context: ForwardContext) -> None:
        input_size = self.per_layer_input_gate.outputs
        start = self.layer_index * input_size
        layer_input = _per_layer_inputs(context)[:, start : start + input_size]

        gate = context.project("gate", self.per_layer_input_gate, context.current_residual())
        activated = context.operand_buffer("activated", input_size)
        context.kernels.activate(gate, layer_input, GELU, activated)

        update = context.project("update", self.per_layer_projection, activated)
        normed = context.buffer("reduced", context.hidden_size)
        context.rms_norm(update, self.post_per_layer_input_norm, out=normed)
        context.add_to_residual(normed)


@dataclass(slots=True, frozen=True)
class GemmaMoELayer:
    """A Gemma layer with experts beside its MLP. Each of the two has its own norms, so the ranks sum them apart."""

    dense: GemmaLayer
    post_feedforward_layernorm_1: Tensor  # This norm follows the MLP.
    pre_feedforward_layernorm_2: Tensor  # This norm comes before the experts.
    post_feedforward_layernorm_2: Tensor  # This norm follows the experts.
    router_norm: Tensor
    moe: MoE

    def forward(self, context: ForwardContext) -> None:
        self.dense.forward_attention(context)

        hidden_states = context.norm_residual(self.dense.pre_feedforward_layernorm)
        mlp_output = self.dense.mlp.forward(context, hidden_states)
        mlp_output = context.all_reduce_and_norm(mlp_output, self.post_feedforward_layernorm_1, "mlp_output")

        router_input = context.norm_residual(self.router_norm, out=context.buffer("router_input", context.hidden_size))
        hidden_states = context.norm_residual(self.pre_feedforward_layernorm_2)
        moe_output = self.moe.forward(context, hidden_states, router_input)
        moe_output = context.all_reduce_and_norm(moe_output, self.post_feedforward_layernorm_2)

        output = context.buffer("feed_forward_output", context.hidden_size)
        final_norm = self.dense.post_feedforward_layernorm
        context.kernels.add_and_norm(mlp_output, moe_output, final_norm, context.norm_epsilon, output)
        context.add_to_residual(output)


@dataclass(slots=True, frozen=True)
class Gemma4Layer:
    """Runs the stages that this size of Gemma 4 has in a layer, and then scales the residual stream."""

    stages: list[DecoderLayer]
    layer_scalar: float

    def forward(self, context: ForwardContext) -> None:
        for stage in self.stages:
            stage.forward(context)
        if self.layer_scalar != 1:
            context.scale_in_place(context.current_residual(), self.layer_scalar)


class Gemma4(Gemma2):
    norm_offset = 0
    normed_heads = ("q", "k", "v")

    @classmethod
    def describe(cls, config: HfConfig, spec: ModelSpec) -> ModelSpec:
        experts = None
        if getattr(config, "enable_moe_block", False):
            experts = Experts(config.num_experts, config.top_k_experts, config.moe_intermediate_size)

        layer_input_size = getattr(config, "hidden_size_per_layer_input", 0) or 0
        spec = dataclasses.replace(spec, experts=experts, layer_input_size=layer_input_size)
        return super().describe(config, spec)

    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        layer_type = config.layer_types[layer_index]

        # Each of the last layers reads the KV of the last layer of its own type that has a cache.
        num_cached_layers = spec.layers - config.num_kv_shared_layers
        kv_source = None
        if layer_index >= num_cached_layers:
            kv_source = max(index for index in range(num_cached_layers) if config.layer_types[index] == layer_type)

        layer = replace_attention(
            spec.stack[layer_index],
            rope=get_rope(config, spec, config.per_layer_config[layer_index].head_dim, layer_type=layer_type),
            scale=1.0,
            keys_are_values=config.attention_k_eq_v and layer_type == "full_attention",
            source=kv_source,
        )

        mlp_size = layer.mlp_size
        if config.use_double_wide_mlp and kv_source is not None:
            mlp_size *= 2
        return LayerSpec(layer.mixer, mlp_size, sparse=spec.experts is not None)

    def load_layer(self, prefix: str, layer_index: int) -> DecoderLayer:
        dense = self.load_gemma_layer(prefix, layer_index)
        stages: list[DecoderLayer] = []
        if self.spec.experts is None:
            stages.append(dense)
        else:
            stages.append(self._load_moe_layer(prefix, dense, self.spec.experts))

        if self.spec.layer_input_size:
            stages.append(self._load_input_gate(prefix, layer_index))
            if layer_index == 0:
                stages.insert(0, self._load_per_layer_inputs())

        # The published checkpoints have these tensors in the layers that share KV too.
        if self.spec.attention_layers[layer_index].shares_kv:
            self.unused_tensors += [f"{prefix}.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm")]

        layer_scalar = self.loader.vector(f"{prefix}.layer_scalar", 1)
        return Gemma4Layer(stages, float(layer_scalar))

    def load_head_norm(self, prefix: str, projection: str, head_size: int) -> Tensor:
        if projection == "v":
            return torch.ones(head_size, device=self.loader.kernels.device)  # The values' norm has no weight.
        return super().load_head_norm(prefix, projection, head_size)

    def _load_moe_layer(self, prefix: str, dense: GemmaLayer, experts: Experts) -> GemmaMoELayer:
        hidden_size = self.spec.hidden_size
        moe = MoE(
            spec=experts,
            router=self.load_router(f"{prefix}.router.proj", experts.count),
            per_expert_scale=self.loader.vector(f"{prefix}.router.per_expert_scale", experts.count),
            experts=self.load_experts(f"{prefix}.experts"),
        )
        return GemmaMoELayer(
            dense=dense,
            post_feedforward_layernorm_1=self.load_norm(f"{prefix}.post_feedforward_layernorm_1"),
            pre_feedforward_layernorm_2=self.load_norm(f"{prefix}.pre_feedforward_layernorm_2"),
            post_feedforward_layernorm_2=self.load_norm(f"{prefix}.post_feedforward_layernorm_2"),
            router_norm=self.loader.vector(f"{prefix}.router.scale", hidden_size) * hidden_size**-0.5,
            moe=moe,
        )

    def _load_input_gate(self, prefix: str, layer_index: int) -> PerLayerInputGate:
        hidden_size = self.spec.hidden_size
        input_size = self.spec.layer_input_size
        gate = Projection(f"{prefix}.per_layer_input_gate", input_size, hidden_size)
        projection = Projection(f"{prefix}.per_layer_projection", hidden_size, input_size)
        return PerLayerInputGate(
            layer_index=layer_index,
            per_layer_input_gate=self.loader.weight(gate),
            per_layer_projection=self.loader.weight(projection),
            post_per_layer_input_norm=self.load_norm(f"{prefix}.post_per_layer_input_norm"),
        )

    def _load_per_layer_inputs(self) -> PerLayerInputs:
        total_size = self.spec.layers * self.spec.layer_input_size
        projection = Projection("model.per_layer_model_projection", total_size, self.spec.hidden_size)
        embedding = self.loader.vocab_parallel("model.embed_tokens_per_layer", total_size)
        norm = self.load_norm("model.per_layer_projection_norm", self.spec.layer_input_size)
        return PerLayerInputs(
            embed_tokens_per_layer=self.loader.embedding(embedding),
            per_layer_model_projection=self.loader.weight(projection),
            per_layer_projection_norm=norm.repeat(self.spec.layers, 1),
        )
