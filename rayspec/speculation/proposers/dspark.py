"""Drafts with DSpark: DFlash's one pass, in which each token is then made to follow the one before it.

A low-rank Markov head adds a bias for the previous draft token, and a confidence head estimates each token's chance of
being accepted. That is the score by which the target chooses what to verify, after it has been calibrated.
"""

import torch
from torch import Tensor

from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.models.weights.loader import Projection, WeightLoader
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.dflash import DFlashProposer, DFlashRunner


class DSparkRunner(DFlashRunner):
    def __init__(self, tensors: Checkpoint, plan: ModelPlan, sampler: Sampler, blocks: int) -> None:
        spec, block = plan.spec, plan.spec.block
        assert block is not None
        loader, rank = WeightLoader.whole(tensors, spec, sampler.kernels), block.markov_rank
        names = [f"markov_head.markov_w{number}" for number in (1, 2) if rank]
        self._markov = [
            loader.weight(Projection(name, spec.vocab_size, rank, range(plan.vocab_size))) for name in names
        ]
        width = block.confidence_inputs
        self._confidence = loader.weight(Projection("confidence_head.proj", 1, width)) if width else None
        super().__init__(tensors, plan, sampler, blocks)

    def _condition(self, states: Tensor, before: Tensor, logits: Tensor) -> Tensor | None:
        kernels, previous = self.model.kernels, states.new_empty(len(states), self.block.markov_rank)
        if self._markov:
            kernels.embed(self._markov[0], before.int(), 0, previous)
            kernels.linear(self._markov[1], previous, bias := torch.empty_like(logits))
            logits += bias
        if not self._confidence:
            return None
        both = torch.cat([states, previous], dim=1)[:, : self._confidence.inputs].contiguous()
        kernels.linear(self._confidence, both, odds := states.new_empty(len(states), 1))
        return odds[:, 0].sigmoid().nan_to_num(0)


class DSparkProposer(DFlashProposer):
    runner_class = DSparkRunner
