"""The gated MLP, and the mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.weight import FusedWeight, Weight
from rayspec.models.forward.context import ForwardContext
from rayspec.models.specs.model_spec import Experts


@dataclass(slots=True, frozen=True)
class Mlp:
    """One rank's intermediate channels of a gated MLP."""

    gate_up: FusedWeight  # This is gate_proj and then up_proj, as one matrix.
    down: Weight

    def forward(self, context: ForwardContext, hidden_states: Tensor) -> Tensor:
        gate_up = context.project_fused("gate_up", self.gate_up, hidden_states, context.operand_dtype)
        gate, up = gate_up.chunk(2, dim=1)

        activated = context.operand_buffer("activated", self.down.inputs)
        context.kernels.activate(gate, up, context.model.spec.activation, activated)
        return context.linear(self.down, activated, out=context.partial_buffer())


@dataclass(slots=True, frozen=True)
class ExpertWeights:
    """A layer's experts. Each matrix holds the rows of every expert, one expert after another."""

    gate_up_proj: FusedWeight  # This is one weight, or else one for the gates and one for up.
    down_proj: Weight


@dataclass(slots=True, frozen=True)
class SharedExpert:
    """An expert that every token takes. Its output is multiplied by the sigmoid of its gate."""

    mlp: Mlp
    gate: Weight


@dataclass(slots=True, frozen=True)
class MoE:
    """A mixture of experts. Every rank has the whole router, and its own intermediate channels of every expert."""

    spec: Experts
    router: Weight
    experts: ExpertWeights
    per_expert_scale: Tensor | None = None  # Each expert's routing weight is multiplied by its entry here.
    shared_expert: SharedExpert | None = None

    def forward(self, context: ForwardContext, hidden_states: Tensor, router_input: Tensor | None = None) -> Tensor:
        """The router reads `hidden_states` too, unless it is given an input of its own."""
        if router_input is None:
            router_input = hidden_states

        topk_ids = context.buffer("topk_ids", self.spec.choices, torch.int32)
        topk_weights = context.buffer("topk_weights", self.spec.choices)
        router_logits = context.project("router_logits", self.router, router_input)
        context.kernels.route(router_logits, self.spec.normalise, self.per_expert_scale, topk_ids, topk_weights)

        shared_output = None
        shared_gate = None
        if self.shared_expert is not None:
            shared_output = self.shared_expert.mlp.forward(context, hidden_states)
            shared_gate = context.project("shared_gate", self.shared_expert.gate, hidden_states)

        expert_outputs = self._run_experts(context, hidden_states, topk_ids)
        output = context.partial_buffer("moe_output")
        context.kernels.mix(expert_outputs, topk_weights, shared_output, shared_gate, output)
        return output

    def _run_experts(self, context: ForwardContext, hidden_states: Tensor, topk_ids: Tensor) -> Tensor:
        """Run each row through each of its experts. Returns [rows * top_k, hidden_size]."""
        kernels = context.kernels
        num_experts = self.spec.count
        intermediate_size = self.experts.down_proj.inputs

        activated = self._buffer_per_choice(context, "activated", intermediate_size)
        expert_outputs = self._buffer_per_choice(context, "expert_outputs", context.hidden_size)

        projected: list[Tensor] = []
        part_size = 2 * intermediate_size // len(self.experts.gate_up_proj)
        for name, weight in zip(("gate_up", "up"), self.experts.gate_up_proj, strict=False):
            part = self._buffer_per_choice(context, name, part_size)
            kernels.expert_linear(weight, num_experts, hidden_states, topk_ids, part)
            projected += part.split(intermediate_size, dim=1)

        gate, up = projected
        kernels.activate(gate, up, context.model.spec.activation, activated)
        kernels.expert_linear(self.experts.down_proj, num_experts, activated, topk_ids, expert_outputs)
        return expert_outputs

    def _buffer_per_choice(self, context: ForwardContext, name: str, width: int) -> Tensor:
        """Return a buffer [rows * top_k, width]."""
        return context.operand_buffer(name, self.spec.choices * width).view(-1, width)
