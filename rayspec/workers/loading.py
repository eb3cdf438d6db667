"""Loads a worker's models."""

from rayspec.kernels.interface import Kernels
from rayspec.models.collectives import Ranks
from rayspec.models.loading import load_decoder, load_length_head
from rayspec.models.plan import ModelPlan
from rayspec.protocol import Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers import proposer_class
from rayspec.speculation.proposers.proposer import Proposer
from rayspec.workers.model_runner import ModelRunner
from rayspec.workers.online_probe import OnlineProbe


def load_target(
    plan: ModelPlan, kernels: Kernels, blocks: int, vocabulary: Vocabulary, ranks: Ranks | None = None
) -> ModelRunner:
    decoder, sampler = load_decoder(plan, kernels, blocks, ranks), Sampler(kernels, vocabulary)
    if decoder.ranks.rank:
        return ModelRunner(decoder, sampler)
    drafter = plan.drafter
    tapped = proposer_class(drafter.proposer).tap(decoder, drafter.spec) if drafter else None
    probe = OnlineProbe(plan.spec.hidden_size) if plan.learns_lengths else None
    return ModelRunner(decoder, sampler, tapped, load_length_head(plan, kernels), probe)


def load_drafter(plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> Proposer:
    assert plan.drafter is not None
    return proposer_class(plan.drafter.proposer).load(plan, sampler, blocks, vocabulary)
