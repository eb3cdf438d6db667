"""The one decoder, for every supported family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Weight
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.layers.activations import Activations
from rayspec.models.layers.layer import Layer
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.sharding import shards


@dataclass(slots=True, frozen=True)
class Weights:
    embedding: Weight
    layers: list[Layer]
    final_norm: Tensor
    head: Weight
    operand: torch.dtype  # see `Kernels.operand_dtype`


class Decoder(PagedModel):
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        vocab_size: int,
        ranks: Ranks,
        blocks: int,
        max_positions: int,
    ) -> None:
        """`vocab_size` is the number of rows that the ranks' embeddings have together."""
        parts = shards(spec, ranks.size, vocab_size)
        super().__init__(spec, kernels, parts[ranks.rank], blocks, max_positions)
        self.weights = weights
        self.recordable = ranks.in_kernels or kernels.asynchronous  # a CUDA graph can hold NCCL's collectives
        self.ranks = ranks
        self._taps: tuple[int, ...] = ()
        self._vocabulary_widths = [len(shard.vocabulary) for shard in parts]

    def capture_aux_layers(self, layers: tuple[int, ...]) -> None:
        """From now on, keep the residual stream as it enters these layers. One past the last is the final norm."""
        if layers != self._taps:
            self._taps = layers
            self._passes.clear()

    def aux_hidden_states(self, rows: int) -> Tensor:
        """The residual streams that `capture_aux_layers` asked for, from the last pass: [rows, taps * hidden]."""
        return self.workspace.buffer("taps", rows, len(self._taps) * self.spec.hidden_size)

    def final_states(self, rows: int) -> Tensor:
        """The first rows of the last pass's result."""
        return self.workspace.buffer("hidden", rows, self.spec.hidden_size)

    def logits(self, hidden: Tensor) -> Tensor | None:
        return self.ranks.gather_columns(self._own_logits(hidden), self._vocabulary_widths)

    def sample_shards(self, hidden: Tensor, draws: Tensor, out: Tensor) -> None:
        self.kernels.sample_shards(self._own_logits(hidden), self.shard.vocabulary.start, draws, self.ranks.stack, out)

    def _own_logits(self, hidden: Tensor) -> Tensor:
        spec, columns = self.spec, hidden.new_empty(len(hidden), self.weights.head.outputs)
        self.kernels.linear(self.weights.head, hidden, columns)
        if spec.logit_scale != 1 or spec.logit_cap:
            self.kernels.rescale(spec.logit_scale, spec.logit_cap, columns)
        return columns

    def _compute(self, prepared: Pass) -> None:
        flow = Activations(self, prepared, self.weights.operand)
        self._embed(prepared, flow.residual)
        self._run_layers(flow)

    def _embed(self, prepared: Pass, out: Tensor) -> None:
        self.kernels.embed(self.weights.embedding, prepared.tokens, self.shard.vocabulary.start, out)
        self.ranks.sum(out)
        if self.spec.embedding_scale != 1:
            self.kernels.rescale(self.spec.embedding_scale, 0, out)

    def _run_layers(self, flow: Activations) -> None:
        copies = self.aux_hidden_states(flow.rows).split(flow.width, dim=1) if self._taps else ()
        for index, layer in enumerate([*self.weights.layers, None]):
            flow.copies = [
                copy for capture_aux_layers, copy in zip(self._taps, copies, strict=True) if capture_aux_layers == index
            ]
            if layer:
                layer.run(flow)
        flow.normed(self.weights.final_norm, flow.prepared.hidden)
