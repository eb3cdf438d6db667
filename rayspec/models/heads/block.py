"""The body of a block drafter, DFlash (arXiv 2602.06036) or DSpark: a few Qwen3 layers that draft in one pass.

Every layer's keys and values for the context come straight from the target's features. A block is the request's last
token and then masks, whose rows follow the context in the cache, and are overwritten by the next round's.
"""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.models.decoder import Decoder, Weights
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.families.qwen3 import Qwen3
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.heads.head import carried, from_position_one, own_or_targets
from rayspec.models.layers.activations import Activations
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.layers.layer import Layer, Part
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.loader import WeightLoader
from rayspec.protocol import ForwardBatch


def _block_ends(model: PagedModel, rows: int) -> Tensor:
    return model.workspace.buffer("block ends", rows, 1, torch.int32)[:, 0]


@dataclass(slots=True, frozen=True)
class _BidirectionalAttention:
    """Non-causal attention within a block: every row attends, and counts its window, as if it were the last."""

    layer: SelfAttention

    def run(self, flow: Activations, x: Tensor) -> Tensor:
        layout = dataclasses.replace(flow.prepared.layout, positions=_block_ends(flow.model, flow.rows))
        return self.layer.attend(flow, x, self.layer.store(flow, x), layout)


class _Layers(Qwen3):
    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        self.of_context: list[SelfAttention] = []  # for each layer that has been loaded

    def mixer(self, prefix: str, index: int) -> Part:
        assert self.spec.block is not None
        layer = from_position_one(self.attention(f"{prefix}.self_attn", index))
        self.of_context.append(self.keys_and_values(f"{prefix}.self_attn", layer))
        return layer if self.spec.block.causal[index] else _BidirectionalAttention(layer)

    def keys_and_values(self, prefix: str, whole: SelfAttention) -> SelfAttention:
        """A layer's attention without its queries, which can only store."""
        matrix = self.loader.weight(*self.qkv(prefix, whole.spec, self.spec.hidden_size)[1:])
        norms = self.head_norm(prefix, "k", whole.spec.head_size).repeat(whole.spec.kv_heads, 1)
        return dataclasses.replace(whole, qkv=matrix, head_norms=norms)


class ContextWriter(PagedModel):
    """Writes the keys and values of the target's features to a `BlockDecoder`'s cache."""

    def __init__(self, family: _Layers, max_positions: int) -> None:
        super().__init__(family.spec, family.loader.kernels, family.shard, 1, max_positions)
        self._norm, self._operand = family.norm("hidden_norm"), family.loader.operand
        self._layers = family.of_context

    def logits(self, hidden: Tensor) -> None:
        """Do nothing, since it only writes the cache."""

    def _compute(self, prepared: Pass) -> None:
        flow = Activations(self, prepared, self._operand)
        normed = flow.buffer("normed", flow.width, self._operand)
        self.kernels.add_and_norm(carried(self, prepared), None, self._norm, flow.epsilon, normed)
        for layer in self._layers:
            layer.store(flow, normed)


class BlockDecoder(Decoder):
    def __init__(self, tensors: Tensors, plan: ModelPlan, kernels: Kernels, blocks: int) -> None:
        spec = plan.spec
        assert spec.block is not None
        self.block, positions = spec.block, plan.max_positions + spec.block.rows
        family = _Layers(loader := WeightLoader.whole(tensors, spec, kernels, plan.int8))
        embedding = own_or_targets(loader, "embed_tokens")
        head = own_or_targets(loader, "lm_head", range(plan.vocab_size))
        layers: list[Layer] = [family.layer(f"layers.{index}", index) for index in range(spec.layers)]
        weights = Weights(embedding, layers, family.norm("norm"), head, loader.operand)
        self.context = ContextWriter(family, positions)
        super().__init__(spec, weights, kernels, plan.vocab_size, Ranks(), blocks, positions)
        tensors.require_all_read(("fc.",))

    def resize(self, blocks: int, hybrid_blocks: int = 0) -> None:
        self.context.resize(1)
        super().resize(blocks, hybrid_blocks)
        self.context.caches = self.caches

    def prepare(self, inputs: ForwardBatch) -> Pass:
        prepared, ends = super().prepare(inputs), (inputs.starts + inputs.counts - 1).repeat(inputs.counts)
        _block_ends(self, len(prepared.tokens)).fill_(-1)[: len(ends)] = self.kernels.stream.upload(ends)
        return prepared
