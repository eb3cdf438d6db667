"""Drafts with an EAGLE-3 head (arXiv 2503.01840), which reads three of the target's layers."""

from typing import Self

from torch import Tensor

from rayspec.models.heads.eagle import EagleDecoder
from rayspec.models.heads.length import LengthHead
from rayspec.models.loading.build import load_length_head
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.protocol import Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.draft_runner import spread
from rayspec.speculation.proposers.head import HeadProposer, HeadRunner


class Eagle3Runner(HeadRunner):
    def __init__(self, head: EagleDecoder, sampler: Sampler, vocab_size: int, length_head: LengthHead | None) -> None:
        super().__init__(head, sampler, length_head)
        self._ids, self._vocab_size = head.target_ids, vocab_size
        self._width = max(vocab_size, int(head.target_ids.max()) + 1)

    def _logits(self, hidden: Tensor) -> Tensor:
        return spread(super()._logits(hidden), self._ids, self._width)[:, : self._vocab_size].contiguous()


class Eagle3Proposer(HeadProposer):
    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        spec, kernels = plan.spec, sampler.kernels
        assert spec.eagle is not None
        head = EagleDecoder(Checkpoint.of(spec), spec, spec.eagle, kernels, plan.int8, blocks, plan.max_positions)
        return cls(
            Eagle3Runner(head, sampler, plan.vocab_size, load_length_head(plan, kernels)), blocks, plan.max_positions
        )
