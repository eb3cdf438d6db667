"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from rayspec.kernels.activation import SIGMOID
from rayspec.kernels.interface import KVCache, Reach, Weight
from rayspec.models.layers.activations import Activations
from rayspec.models.spec import Attention


@dataclass(slots=True, frozen=True)
class SelfAttention:
    index: int  # of its layer
    spec: Attention
    reach: Reach
    qkv: Weight
    head_norms: Tensor | None  # [the leading heads of qkv, head_size]
    gate: Weight | None
    out: Weight

    def run(self, flow: Activations, x: Tensor) -> Tensor:
        kernels, (qkv, cache) = flow.kernels, self.store(flow, x)
        layout = flow.prepared.state_layout if self.spec.window else flow.prepared.layout
        kernels.attention(
            qkv, cache, layout, self.reach, attended := flow.buffer("attended", self.out.inputs, flow.operand)
        )
        if self.gate:
            kernels.activate(flow.project("gate", self.gate, x), attended, SIGMOID, attended)
        kernels.linear(self.out, attended, out := flow.partial())
        return out

    def store(self, flow: Activations, x: Tensor) -> tuple[Tensor, KVCache]:
        """Write the rows' keys and values to the cache. Returns the rotated qkv, and the cache."""
        qkv, cache = flow.project("qkv", self.qkv, x), flow.model.caches.kv[self.index]
        if self.head_norms is not None:
            flow.kernels.norm_heads(qkv, self.head_norms, flow.epsilon)
        layout = flow.prepared.state_layout if self.spec.window else flow.prepared.layout
        flow.kernels.rope_and_store(qkv, flow.model.rotations[self.spec.rope], cache, layout)
        return qkv, cache
