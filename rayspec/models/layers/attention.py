"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from rayspec.kernels.activation import SIGMOID
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters
from rayspec.kernels.weight import FusedWeight, Weight
from rayspec.models.forward.context import ForwardContext
from rayspec.models.specs.model_spec import Attention


@dataclass(slots=True, frozen=True)
class SelfAttention:
    """One rank's heads of an attention layer."""

    layer_index: int
    spec: Attention
    parameters: AttentionParameters
    qkv: FusedWeight  # This is q_proj, k_proj and v_proj as one matrix. A layer that shares KV has only q_proj.
    out: Weight  # This is o_proj.
    head_norms: Tensor | None = None  # This is [heads, head_size], for as many leading heads of qkv as have a norm.
    gate_proj: Weight | None = None  # The sigmoid of this projection multiplies the heads' outputs.

    def forward(self, context: ForwardContext, hidden_states: Tensor) -> Tensor:
        qkv = self.project_and_cache(context, hidden_states)
        return self.attend(context, hidden_states, qkv, self._attn_metadata(context))

    def project_and_cache(self, context: ForwardContext, hidden_states: Tensor) -> Tensor:
        """Write the rows' keys and values to the KV cache, and return their qkv after the norms and RoPE."""
        qkv = context.project_fused("qkv", self.qkv, hidden_states)
        if self.head_norms is not None:
            context.kernels.norm_heads(qkv, self.head_norms, context.norm_epsilon)

        cos_sin_cache = context.model.cos_sin_caches[self.spec.rope]
        kv_cache = context.model.caches.kv[self.layer_index]
        context.kernels.rope_and_store(qkv, cos_sin_cache, kv_cache, self._attn_metadata(context))
        return qkv

    def attend(
        self, context: ForwardContext, hidden_states: Tensor, qkv: Tensor, attn_metadata: AttentionMetadata
    ) -> Tensor:
        """Attend to the KV cache with the queries in `qkv`, and return this rank's part of o_proj's output."""
        kv_cache = context.model.caches.kv[self.layer_index]
        attn_output = context.operand_buffer("attn_output", self.out.inputs)
        context.kernels.attention(qkv, kv_cache, attn_metadata, self.parameters, attn_output)

        if self.gate_proj is not None:
            gate = context.project("gate", self.gate_proj, hidden_states)
            context.kernels.activate(gate, attn_output, SIGMOID, attn_output)

        return context.linear(self.out, attn_output, out=context.partial_buffer())

    def _attn_metadata(self, context: ForwardContext) -> AttentionMetadata:
        if self.spec.window:
            return context.prepared.hybrid_attn_metadata
        return context.prepared.attn_metadata
