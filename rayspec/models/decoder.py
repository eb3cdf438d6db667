"""The one decoder, which runs every native family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.kernels.weight import Weight
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.forward.context import ForwardContext
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.layers.layer import DecoderLayer
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.sharding import shards


@dataclass(slots=True, frozen=True)
class DecoderWeights:
    """One rank's part of a model, as its `Family` has loaded it."""

    embed_tokens: Weight
    layers: list[DecoderLayer]
    norm: Tensor
    lm_head: Weight
    operand_dtype: torch.dtype  # The input of a matmul is kept in this type.


class Decoder(PagedModel):
    """An embedding, a stack of layers, a final norm and an output head."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: DecoderWeights,
        kernels: Kernels,
        vocab_size: int,
        ranks: Ranks,
        blocks: int,
        max_positions: int,
    ) -> None:
        """`vocab_size` is the number of rows that the ranks' embeddings have together."""
        all_shards = shards(spec, ranks.size, vocab_size)
        super().__init__(spec, kernels, all_shards[ranks.rank], blocks, max_positions)
        self.weights = weights
        self.ranks = ranks
        self.recordable = ranks.in_kernels or kernels.asynchronous  # A CUDA graph can hold NCCL's collectives.
        self._aux_layers: tuple[int, ...] = ()
        self._vocab_size_by_rank = [len(shard.vocabulary) for shard in all_shards]

    def capture_aux_layers(self, layers: tuple[int, ...]) -> None:
        """Have later passes keep the residual stream as it enters these layers.

        The index after the last layer's stands for the final norm.
        """
        if layers != self._aux_layers:
            self._aux_layers = layers
            self._passes.clear()

    def aux_hidden_states(self, rows: int) -> Tensor:
        """Return the last pass's auxiliary hidden states, side by side: [rows, auxiliary layers * hidden_size]."""
        return self.workspace.buffer("aux_hidden_states", rows, len(self._aux_layers) * self.spec.hidden_size)

    def final_states(self, rows: int) -> Tensor:
        """Return the first rows of the last pass's final hidden states."""
        return self._hidden_states_buffer(rows)

    def logits(self, hidden: Tensor) -> Tensor | None:
        return self.ranks.gather_columns(self._local_logits(hidden), self._vocab_size_by_rank)

    def sample_shards(self, hidden: Tensor, sampling_metadata: Tensor, out: Tensor) -> None:
        first_token_id = self.shard.vocabulary.start
        self.kernels.sample_shards(self._local_logits(hidden), first_token_id, sampling_metadata, self.ranks.stack, out)

    def _local_logits(self, hidden_states: Tensor) -> Tensor:
        """Compute the logits of this rank's part of the vocabulary."""
        lm_head = self.weights.lm_head
        logits = hidden_states.new_empty(len(hidden_states), lm_head.outputs)
        self.kernels.linear(lm_head, hidden_states, logits)

        if self.spec.logit_scale != 1 or self.spec.logit_cap:
            self.kernels.rescale(self.spec.logit_scale, self.spec.logit_cap, logits)
        return logits

    def _compute(self, prepared: Pass) -> None:
        context = ForwardContext(self, prepared, self.weights.operand_dtype)
        self._embed_tokens(context)
        self._run_layers(context)

    def _embed_tokens(self, context: ForwardContext) -> None:
        """Start the residual stream with the tokens' embeddings."""
        context.embed(self.weights.embed_tokens, out=context.residual)
        if self.spec.embedding_scale != 1:
            context.scale_in_place(context.residual, self.spec.embedding_scale)

    def _run_layers(self, context: ForwardContext) -> None:
        """Run every layer on the residual stream, and write its final norm to the pass's hidden states."""
        layers = self.weights.layers
        for layer_index, layer in enumerate(layers):
            context.capture_residual(self._aux_buffers(context, layer_index))
            layer.forward(context)

        context.capture_residual(self._aux_buffers(context, len(layers)))
        context.norm_residual(self.weights.norm, out=context.prepared.hidden_states)

    def _aux_buffers(self, context: ForwardContext, layer_index: int) -> list[Tensor]:
        """Return the parts of `aux_hidden_states` that get a layer's input. A layer can be named more than once."""
        if layer_index not in self._aux_layers:
            return []
        buffers = self.aux_hidden_states(context.num_rows).split(context.hidden_size, dim=1)
        return [buffer for index, buffer in zip(self._aux_layers, buffers, strict=True) if index == layer_index]
