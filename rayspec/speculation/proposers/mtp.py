"""Drafts with the target's own multi-token prediction head. Each further token runs its one layer again."""

from collections.abc import Callable
from typing import Self

from torch import Tensor

from rayspec.models.decoder import Decoder
from rayspec.models.heads.mtp import MtpDecoder
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers.head import HeadProposer, HeadRunner


class MtpProposer(HeadProposer):
    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        return cls(HeadRunner(MtpDecoder(plan, sampler.kernels, blocks), sampler), blocks, plan.max_positions)

    @staticmethod
    def capture_aux_layers(target: Decoder, head: ModelSpec) -> Callable[[int], Tensor]:
        return target.final_states
