"""Drafts with DSpark, which runs DFlash's one pass and then makes each token follow the token before it.

A low-rank Markov head adds a bias for the previous draft token, and a confidence head estimates each token's chance of
being accepted. That estimate is the token's score. Once calibrated, the score decides whether the token is verified.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.weight import Weight
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.models.weights.loader import WeightLoader
from rayspec.models.weights.projection import Projection
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.dflash import DFlashProposer, DFlashRunner


@dataclass(slots=True, frozen=True)
class _MarkovHead:
    """The two factors, each [vocabulary, rank], of a table of biases by previous token and next token."""

    embedding: Weight
    projection: Weight


class DSparkRunner(DFlashRunner):
    """Runs a DSpark head. A checkpoint may have the Markov head, the confidence head, or both."""

    def __init__(self, checkpoint: Checkpoint, plan: ModelPlan, sampler: Sampler, num_kv_blocks: int) -> None:
        spec = plan.spec
        block = spec.block
        assert block is not None
        loader = WeightLoader.whole(checkpoint, spec, sampler.kernels)

        self._markov_head: _MarkovHead | None = None
        if block.markov_rank:
            token_ids = range(plan.vocab_size)
            embedding = Projection("markov_head.markov_w1", spec.vocab_size, block.markov_rank, token_ids)
            projection = Projection("markov_head.markov_w2", spec.vocab_size, block.markov_rank, token_ids)
            self._markov_head = _MarkovHead(loader.weight(embedding), loader.weight(projection))

        self._confidence_head: Weight | None = None
        if block.confidence_inputs:
            self._confidence_head = loader.weight(Projection("confidence_head.proj", 1, block.confidence_inputs))

        super().__init__(checkpoint, plan, sampler, num_kv_blocks)

    def _condition_on_previous(self, hidden_states: Tensor, previous_tokens: Tensor, logits: Tensor) -> Tensor | None:
        kernels = self.model.kernels
        num_chains = len(hidden_states)

        previous_embeddings = hidden_states.new_empty(num_chains, self.block.markov_rank)
        if self._markov_head is not None:
            kernels.embed(self._markov_head.embedding, previous_tokens.int(), 0, previous_embeddings)
            bias = torch.empty_like(logits)
            kernels.linear(self._markov_head.projection, previous_embeddings, bias)
            logits += bias

        if self._confidence_head is None:
            return None

        # The confidence head reads the hidden state, and also the previous token's embedding if it is wide enough.
        features = torch.cat([hidden_states, previous_embeddings], dim=1)
        features = features[:, : self._confidence_head.inputs].contiguous()
        log_odds = hidden_states.new_empty(num_chains, 1)
        kernels.linear(self._confidence_head, features, log_odds)
        return log_odds[:, 0].sigmoid().nan_to_num(0)


class DSparkProposer(DFlashProposer):
    """Drafts a whole chain for each request in one pass of a DSpark head."""

    runner_class = DSparkRunner
