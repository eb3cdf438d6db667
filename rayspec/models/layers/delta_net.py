"""A recurrent layer: Gated DeltaNet (arXiv 2412.06464)."""

from dataclasses import dataclass

from torch import Tensor

from rayspec.kernels.activation import SILU
from rayspec.kernels.interface import DeltaWeights, Weight
from rayspec.models.layers.activations import Activations


@dataclass(slots=True, frozen=True)
class GatedDeltaNet:
    index: int  # of its layer
    qkvz: Weight  # queries, keys, values, and the output's gate
    gates: Weight  # see `Kernels.delta_rule`; it is apart because quantised checkpoints leave it unquantised
    weights: DeltaWeights
    head_norms: Tensor  # [value heads, value_size]
    out: Weight

    def run(self, flow: Activations, x: Tensor) -> Tensor:
        kernels, width, state = flow.kernels, self.out.inputs, flow.model.caches.recurrent[self.index]
        qkvz, gates = flow.project("qkv", self.qkvz, x), flow.project("gates", self.gates, x)
        recalled, gated = flow.buffer("recalled", width), flow.buffer("attended", width, flow.operand)
        kernels.delta_rule(qkvz, gates, self.weights, state, flow.prepared.state_layout, recalled)
        kernels.norm_heads(recalled, self.head_norms, flow.epsilon)
        kernels.activate(qkvz[:, -width:], recalled, SILU, gated)
        return flow.multiply(self.out, gated, flow.partial())
