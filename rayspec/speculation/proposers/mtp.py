"""Drafts with the multi-token prediction (MTP) head in the target's own checkpoint."""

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
    """Drafts with an MTP head. The head has one layer, which runs again for each further draft token."""

    @classmethod
    def load(cls, plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Self:
        head = MtpDecoder(plan, sampler.kernels, blocks)
        return cls(HeadRunner(head, sampler), blocks, plan.max_positions)

    @staticmethod
    def capture_aux_layers(target: Decoder, head: ModelSpec) -> Callable[[int], Tensor]:
        """Return the target's final hidden states, which are all that an MTP head reads."""
        return target.final_states
