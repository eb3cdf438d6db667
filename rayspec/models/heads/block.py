"""The body of a block drafter, DFlash (arXiv 2602.06036) or DSpark: a few Qwen3 layers that draft in one pass.

Every layer's keys and values for the context come straight from the target's hidden states. A draft block is the
request's last token and then mask tokens. Its rows follow the context in the cache, and the next round's rows write
over them.
"""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.models.decoder import Decoder, DecoderWeights
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.families.qwen3 import Qwen3
from rayspec.models.forward.context import ForwardContext
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.forward.workspace import PADDING_POSITION
from rayspec.models.heads.head import carried, load_own_or_target_matrix, skip_position_zero
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.layers.layer import Sublayer
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.loader import WeightLoader
from rayspec.protocol import ForwardBatch


def _last_positions(model: PagedModel, num_rows: int) -> Tensor:
    """Return the buffer that has, for each row, the position of the last row of its draft block."""
    return model.workspace.buffer("last_positions", num_rows, 1, torch.int32)[:, 0]


@dataclass(slots=True, frozen=True)
class _BidirectionalAttention:
    """Non-causal attention within a draft block. Every row attends, and counts its window, as if it were the last."""

    attention: SelfAttention

    def forward(self, context: ForwardContext, hidden_states: Tensor) -> Tensor:
        qkv = self.attention.project_and_cache(context, hidden_states)
        last_positions = _last_positions(context.model, context.num_rows)
        attn_metadata = dataclasses.replace(context.prepared.attn_metadata, positions=last_positions)
        return self.attention.attend(context, hidden_states, qkv, attn_metadata)


class _BlockFamily(Qwen3):
    """Loads a block drafter's layers, and for each layer a second attention that only writes the context's KV."""

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        self.context_attentions: list[SelfAttention] = []

    def load_mixer(self, prefix: str, layer_index: int) -> Sublayer:
        assert self.spec.block is not None
        attention = skip_position_zero(self.load_attention(f"{prefix}.self_attn", layer_index))
        self.context_attentions.append(self._load_without_queries(f"{prefix}.self_attn", attention))

        if self.spec.block.causal[layer_index]:
            return attention
        return _BidirectionalAttention(attention)

    def _load_without_queries(self, prefix: str, attention: SelfAttention) -> SelfAttention:
        kv_proj = self.loader.fused_weight(*self.key_value_projections(prefix, attention.spec, self.spec.hidden_size))
        k_norm = self.load_head_norm(prefix, "k", attention.spec.head_size)
        return dataclasses.replace(attention, qkv=kv_proj, head_norms=k_norm.repeat(attention.spec.kv_heads, 1))


class ContextWriter(PagedModel):
    """Writes the keys and values of the target's hidden states to a `BlockDecoder`'s cache."""

    def __init__(self, family: _BlockFamily, max_positions: int) -> None:
        super().__init__(family.spec, family.loader.kernels, family.shard, blocks=1, max_positions=max_positions)
        self._hidden_norm = family.load_norm("hidden_norm")
        self._operand_dtype = family.loader.operand_dtype
        self._attentions = family.context_attentions

    def logits(self, hidden: Tensor) -> None:
        """Do nothing, since this model only writes the cache."""

    def _compute(self, prepared: Pass) -> None:
        context = ForwardContext(self, prepared, self._operand_dtype)
        hidden_states = context.operand_buffer("normed", context.hidden_size)
        context.rms_norm(carried(self, prepared), self._hidden_norm, out=hidden_states)
        for attention in self._attentions:
            attention.project_and_cache(context, hidden_states)


class BlockDecoder(Decoder):
    """Runs the draft blocks. Its `context` writes the KV of the tokens before each block, to the same cache."""

    def __init__(self, tensors: Tensors, plan: ModelPlan, kernels: Kernels, blocks: int) -> None:
        spec = plan.spec
        assert spec.block is not None
        self.block = spec.block
        max_positions = plan.max_positions + spec.block.rows  # A draft block can follow the last position.

        loader = WeightLoader.whole(tensors, spec, kernels, plan.int8)
        family = _BlockFamily(loader)
        embed_tokens = load_own_or_target_matrix(loader, "embed_tokens")
        lm_head = load_own_or_target_matrix(loader, "lm_head", rows=range(plan.vocab_size))
        layers = [family.load_layer(f"layers.{index}", index) for index in range(spec.layers)]
        weights = DecoderWeights(embed_tokens, layers, family.load_norm("norm"), lm_head, loader.operand_dtype)

        self.context = ContextWriter(family, max_positions)
        super().__init__(spec, weights, kernels, plan.vocab_size, Ranks(), blocks, max_positions)
        tensors.require_all_read(harmless=("fc.",))  # The `Projector` reads fc, beside the target.

    def resize(self, blocks: int, hybrid_blocks: int = 0) -> None:
        self.context.resize(1)  # This drops the writer's recorded passes, and its reference to the old caches.
        super().resize(blocks, hybrid_blocks)
        self.context.caches = self.caches

    def prepare(self, inputs: ForwardBatch) -> Pass:
        prepared = super().prepare(inputs)
        last_position_by_row = (inputs.starts + inputs.counts - 1).repeat(inputs.counts)

        last_positions = _last_positions(self, len(prepared.tokens))
        last_positions.fill_(PADDING_POSITION)
        last_positions[: len(last_position_by_row)] = self.kernels.stream.upload(last_position_by_row)
        return prepared
