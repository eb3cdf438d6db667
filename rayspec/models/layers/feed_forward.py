"""The gated MLP, and the mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Weight
from rayspec.models.layers.activations import Activations
from rayspec.models.specs.model_spec import Experts


@dataclass(slots=True, frozen=True)
class Mlp:
    gate_up: Weight
    down: Weight

    def run(self, flow: Activations, x: Tensor) -> Tensor:
        gate, up = flow.project("gate_up", self.gate_up, x, flow.operand).chunk(2, dim=1)
        activated = flow.buffer("activated", self.down.inputs, flow.operand)
        flow.kernels.activate(gate, up, flow.model.spec.activation, activated)
        return flow.multiply(self.down, activated, flow.partial())


@dataclass(slots=True, frozen=True)
class MoE:
    spec: Experts
    router: Weight
    gate_up: Weight  # this and `down` hold every expert's rows
    down: Weight
    scales: Tensor | None = None  # of each expert's share
    shared: tuple[Mlp, Weight] | None = None  # an expert that every row takes, and its gate

    def run(self, flow: Activations, x: Tensor, routed_by: Tensor | None = None) -> Tensor:
        kernels, count, choices, inner = flow.kernels, self.spec.count, self.spec.choices, self.down.inputs
        chosen, shares = flow.buffer("chosen", choices, torch.int32), flow.buffer("shares", choices)
        scores = flow.project("router", self.router, x if routed_by is None else routed_by)
        kernels.route(scores, self.spec.normalise, self.scales, chosen, shares)
        shared, gates = None, None
        if self.shared:
            shared, gates = self.shared[0].run(flow, x), flow.project("shared gate", self.shared[1], x)
        gate_up, activated, parts = (
            flow.buffer(name, choices * width, flow.operand).view(-1, width)
            for name, width in (("gate_up", 2 * inner), ("activated", inner), ("parts", flow.width))
        )
        kernels.expert_linear(self.gate_up, count, x, chosen, gate_up)
        kernels.activate(gate_up[:, :inner], gate_up[:, inner:], flow.model.spec.activation, activated)
        kernels.expert_linear(self.down, count, activated, chosen, parts)
        kernels.mix(parts, shares, shared, gates, out := flow.partial("mixed"))
        return out
