"""Gemma 4. Its sizes differ in what they add to Gemma 3: shared KV, an embedding for each layer, or experts."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayspec.kernels.activation import GELU
from rayspec.kernels.interface import Weight
from rayspec.models.families.gemma import Gemma2, SandwichLayer
from rayspec.models.families.llama import with_mixer
from rayspec.models.layers.activations import Activations
from rayspec.models.layers.feed_forward import MoE
from rayspec.models.layers.layer import Layer
from rayspec.models.specs.model_spec import Attention, Experts, LayerSpec, ModelSpec
from rayspec.models.specs.rope import rope_of
from rayspec.models.weights.loader import Projection


@dataclass(slots=True, frozen=True)
class LayerInputs:
    """Makes a small further input for every layer, from the token and from its embedding."""

    embedding: Weight
    projection: Weight
    norms: Tensor  # [layers, size]

    def run(self, flow: Activations) -> None:
        kernels, (layers, size) = flow.kernels, self.norms.shape
        inputs = flow.project("layer inputs", self.projection, flow.current())
        kernels.rescale(flow.width**-0.5, 0, inputs)
        kernels.norm_heads(inputs, self.norms, flow.epsilon)
        embedded = flow.buffer("layer embeddings", layers * size)
        kernels.embed(self.embedding, flow.prepared.tokens, flow.model.shard.vocabulary.start, embedded)
        flow.model.ranks.sum(embedded)
        kernels.rescale(size**0.5, 0, embedded)
        kernels.add_and_norm(inputs, embedded, None, flow.epsilon, inputs)
        kernels.rescale(0.5**0.5, 0, inputs)


@dataclass(slots=True, frozen=True)
class InputGate:
    """Adds a layer's own input to the residual stream. Every rank has the whole of it."""

    index: int
    gate: Weight
    out: Weight
    norm: Tensor

    def run(self, flow: Activations) -> None:
        size, gate = self.gate.outputs, flow.project("gate", self.gate, flow.current())
        inputs = flow.buffer("layer inputs", flow.model.spec.layers * size)[:, self.index * size :][:, :size]
        flow.kernels.activate(gate, inputs, GELU, activated := flow.buffer("activated", size, flow.operand))
        update = flow.project("update", self.out, activated)
        flow.kernels.add_and_norm(update, None, self.norm, flow.epsilon, normed := flow.buffer("summed", flow.width))
        flow.add(normed)


@dataclass(slots=True, frozen=True)
class LayerWithExperts:
    """A Gemma layer with experts beside its MLP. The two have norms of their own, so the ranks sum them apart."""

    dense: SandwichLayer
    experts: MoE
    norms: list[Tensor]  # after the MLP, before the router, and before and after the experts

    def run(self, flow: Activations) -> None:
        layer, (after_mlp, router, before, after) = self.dense, self.norms
        flow.add(flow.summed(layer.mixer.run(flow, flow.normed(layer.norms[0])), layer.norms[1]))
        dense = flow.summed(layer.mlp.run(flow, flow.normed(layer.norms[2])), after_mlp, "dense")
        routed_by = flow.normed(router, flow.buffer("routed by", flow.width))
        sparse = flow.summed(self.experts.run(flow, flow.normed(before), routed_by), after)
        flow.kernels.add_and_norm(dense, sparse, layer.norms[3], flow.epsilon, both := flow.buffer("both", flow.width))
        flow.add(both)


@dataclass(slots=True, frozen=True)
class ScaledLayers:
    """Runs several layers as one, and then scales the residual stream."""

    layers: list[Layer]
    scale: float

    def run(self, flow: Activations) -> None:
        for layer in self.layers:
            layer.run(flow)
        if self.scale != 1:
            flow.kernels.rescale(self.scale, 0, flow.current())


class Gemma4(Gemma2):
    norm_offset = 0
    normed_heads = "qkv"

    @classmethod
    def describe(cls, config: Any, spec: ModelSpec) -> ModelSpec:
        sparse = getattr(config, "enable_moe_block", False)
        size = getattr(config, "hidden_size_per_layer_input", 0) or 0
        experts = Experts(config.num_experts, config.top_k_experts, config.moe_intermediate_size) if sparse else None
        return super().describe(config, dataclasses.replace(spec, experts=experts, layer_input_size=size))

    @classmethod
    def describe_layer(cls, config: Any, spec: ModelSpec, index: int) -> LayerSpec:
        kind, own = config.layer_types[index], spec.layers - config.num_kv_shared_layers
        source = max(n for n in range(own) if config.layer_types[n] == kind) if index >= own else None
        layer = with_mixer(
            spec.stack[index],
            rope=rope_of(config, spec, config.per_layer_config[index].head_dim, kind),
            scale=1.0,
            keys_are_values=config.attention_k_eq_v and kind == "full_attention",
            source=source,
        )
        wide = config.use_double_wide_mlp and source is not None
        return LayerSpec(layer.mixer, layer.mlp_size * (2 if wide else 1), sparse=bool(spec.experts))

    def layer(self, prefix: str, index: int) -> Layer:
        spec, weight, size = self.spec, self.loader.weight, self.spec.layer_input_size
        dense, mixer = self.sandwich(prefix, index), spec.stack[index].mixer
        layers: list[Layer] = [self._with_experts(prefix, dense, spec.experts) if spec.experts else dense]
        if size:
            gate = weight(Projection(f"{prefix}.per_layer_input_gate", size, spec.hidden_size))
            out = weight(Projection(f"{prefix}.per_layer_projection", spec.hidden_size, size))
            layers.append(InputGate(index, gate, out, self.norm(f"{prefix}.post_per_layer_input_norm")))
        if size and not index:
            layers.insert(0, self._layer_inputs())
        if isinstance(mixer, Attention) and mixer.source is not None:  # published files have these, unused
            self.harmless += [f"{prefix}.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm")]
        return ScaledLayers(layers, float(self.loader.vector(f"{prefix}.layer_scalar", 1)))

    def head_norm(self, prefix: str, name: str, size: int) -> Tensor:
        return (
            torch.ones(size, device=self.loader.kernels.device)
            if name == "v"
            else super().head_norm(prefix, name, size)
        )

    def _with_experts(self, prefix: str, dense: SandwichLayer, experts: Experts) -> Layer:
        hidden, vector = self.spec.hidden_size, self.loader.vector
        router = self.loader.weight(Projection(f"{prefix}.router.proj", experts.count, hidden))
        scales = vector(f"{prefix}.router.per_expert_scale", experts.count)
        names = "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"
        norms = [self.norm(f"{prefix}.{name}") for name in names]
        norms.insert(1, vector(f"{prefix}.router.scale", hidden) * hidden**-0.5)
        return LayerWithExperts(dense, MoE(experts, router, *self.experts(f"{prefix}.experts"), scales), norms)

    def _layer_inputs(self) -> LayerInputs:
        spec, width = self.spec, self.spec.layers * self.spec.layer_input_size
        return LayerInputs(
            self.loader.embedding("model.embed_tokens_per_layer", width),
            self.loader.weight(Projection("model.per_layer_model_projection", width, spec.hidden_size)),
            self.norm("model.per_layer_projection_norm", spec.layer_input_size).repeat(spec.layers, 1),
        )
