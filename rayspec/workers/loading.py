"""Loads a worker's models."""

import functools

from rayspec.kernels.interface import Kernels
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.loading.build import load_decoder, load_length_head
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers import proposer_class
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner
from rayspec.workers.model_runner import ModelRunner
from rayspec.workers.online_probe import OnlineProbe
from rayspec.workers.rehearsals import rehearse_drafter, rehearse_target
from rayspec.workers.warm_up import WarmUp


def load_target(
    plan: ModelPlan, kernels: Kernels, blocks: int, vocabulary: Vocabulary, ranks: Ranks | None = None
) -> ModelRunner:
    decoder, sampler = load_decoder(plan, kernels, blocks, ranks), Sampler(kernels, vocabulary)
    if decoder.ranks.rank:
        return ModelRunner(decoder, sampler)
    drafter = plan.drafter
    aux_hidden_states = proposer_class(drafter.proposer).capture_aux_layers(decoder, drafter.spec) if drafter else None
    probe = OnlineProbe(plan.spec.hidden_size) if plan.learns_lengths else None
    return ModelRunner(decoder, sampler, aux_hidden_states, probe or load_length_head(plan, kernels))


def load_drafter(plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> DraftModelProposer:
    assert plan.drafter is not None
    return proposer_class(plan.drafter.proposer).load(plan, sampler, blocks, vocabulary)


def target_warm_up(runner: ModelRunner) -> WarmUp:
    return WarmUp(runner.model, functools.partial(rehearse_target, runner), runner.model.resize)


def drafter_warm_up(proposer: DraftModelProposer, max_sequences: int) -> WarmUp:
    runner = proposer.runner
    assert isinstance(runner, DraftRunner)
    return WarmUp(runner.model, functools.partial(rehearse_drafter, runner, max_sequences), runner.resize)
