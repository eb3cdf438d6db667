"""A recurrent layer: Gated DeltaNet (arXiv 2412.06464)."""

from dataclasses import dataclass

from torch import Tensor

from rayspec.kernels.activation import SILU
from rayspec.kernels.interface import DeltaWeights
from rayspec.kernels.weight import FusedWeight, Weight
from rayspec.models.forward.context import ForwardContext


@dataclass(slots=True, frozen=True)
class GatedDeltaNet:
    """One rank's heads of a linear-attention layer."""

    layer_index: int
    in_proj_qkvz: FusedWeight  # This gives the queries, the keys, the values, and z, which gates the output.
    # This gives the inputs of the step sizes (b) and of the decays (a). It is a matrix of its own because quantised
    # checkpoints leave it unquantised.
    in_proj_ba: FusedWeight
    delta_weights: DeltaWeights
    head_norms: Tensor  # This is [value heads, value_size].
    out_proj: Weight

    def forward(self, context: ForwardContext, hidden_states: Tensor) -> Tensor:
        kernels = context.kernels
        value_dim = self.out_proj.inputs
        qkvz = context.project_fused("qkv", self.in_proj_qkvz, hidden_states)
        ba = context.project_fused("ba", self.in_proj_ba, hidden_states)

        state = context.model.caches.recurrent[self.layer_index]
        core_output = context.buffer("core_output", value_dim)
        kernels.delta_rule(qkvz, ba, self.delta_weights, state, context.prepared.hybrid_attn_metadata, core_output)

        z = qkvz[:, -value_dim:]
        gated_output = context.operand_buffer("attn_output", value_dim)
        kernels.norm_heads(core_output, self.head_norms, context.norm_epsilon)
        kernels.activate(z, core_output, SILU, gated_output)

        return context.linear(self.out_proj, gated_output, out=context.partial_buffer())
