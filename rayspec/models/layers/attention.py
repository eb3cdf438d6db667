"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from rayspec.kernels.activation import SIGMOID
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, Weight
from rayspec.models.layers.activations import Activations
from rayspec.models.specs.model_spec import Attention


@dataclass(slots=True, frozen=True)
class SelfAttention:
    index: int  # of its layer
    spec: Attention
    reach: AttentionParameters
    qkv: Weight
    head_norms: Tensor | None  # [the leading heads of qkv, head_size]
    gate: Weight | None
    out: Weight

    def run(self, flow: Activations, x: Tensor) -> Tensor:
        return self.attend(flow, x, self.store(flow, x), self._layout(flow))

    def attend(self, flow: Activations, x: Tensor, qkv: Tensor, layout: AttentionMetadata) -> Tensor:
        kernels, attended = flow.kernels, flow.buffer("attended", self.out.inputs, flow.operand)
        kernels.attention(qkv, flow.model.caches.kv[self.index], layout, self.reach, attended)
        if self.gate:
            kernels.activate(flow.project("gate", self.gate, x), attended, SIGMOID, attended)
        return flow.multiply(self.out, attended, flow.partial())

    def store(self, flow: Activations, x: Tensor) -> Tensor:
        """Write the rows' keys and values to the cache, and return the rotated qkv."""
        qkv, cache = flow.project("qkv", self.qkv, x), flow.model.caches.kv[self.index]
        if self.head_norms is not None:
            flow.kernels.norm_heads(qkv, self.head_norms, flow.epsilon)
        flow.kernels.rope_and_store(qkv, flow.model.rotations[self.spec.rope], cache, self._layout(flow))
        return qkv

    def _layout(self, flow: Activations) -> AttentionMetadata:
        return flow.prepared.state_layout if self.spec.window else flow.prepared.layout
