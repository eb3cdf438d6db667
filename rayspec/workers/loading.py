"""Loads a worker's models, and prepares their warm-ups."""

import functools

from rayspec.kernels.interface import Kernels
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.loading.build import load_decoder
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.speculation.proposers import proposer_class
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner
from rayspec.workers.dummy_runs import drafter_dummy_run, target_dummy_run
from rayspec.workers.length_readout import load_length_predictor
from rayspec.workers.model_runner import ModelRunner
from rayspec.workers.warm_up import WarmUp


def load_target(
    plan: ModelPlan, kernels: Kernels, blocks: int, vocabulary: Vocabulary, ranks: Ranks | None = None
) -> ModelRunner:
    """Load one rank of the target, with a KV cache of `blocks` blocks."""
    decoder = load_decoder(plan, kernels, blocks, ranks)
    sampler = Sampler(kernels, vocabulary)

    # Only rank 0 gives hidden states to a draft head or to a length predictor.
    if decoder.ranks.rank != 0:
        return ModelRunner(decoder, sampler)

    aux_hidden_states = None
    if plan.drafter is not None:
        drafter_class = proposer_class(plan.drafter.proposer)
        aux_hidden_states = drafter_class.capture_aux_layers(decoder, plan.drafter.spec)
    return ModelRunner(decoder, sampler, aux_hidden_states, load_length_predictor(plan, kernels))


def load_drafter(plan: ModelPlan, sampler: Sampler, blocks: int, vocabulary: Vocabulary) -> DraftModelProposer:
    """Load a draft model or a draft head, with a KV cache of `blocks` blocks."""
    assert plan.drafter is not None
    drafter_class = proposer_class(plan.drafter.proposer)
    return drafter_class.load(plan, sampler, blocks, vocabulary)


def target_warm_up(runner: ModelRunner) -> WarmUp:
    dummy_run = functools.partial(target_dummy_run, runner)
    return WarmUp(runner.model, dummy_run, runner.model.resize)


def drafter_warm_up(proposer: DraftModelProposer, max_sequences: int) -> WarmUp:
    """Prepare the warm-up of a drafter that drafts for at most `max_sequences` requests in one step."""
    runner = proposer.runner
    assert isinstance(runner, DraftRunner)
    dummy_run = functools.partial(drafter_dummy_run, runner, max_sequences)
    return WarmUp(runner.model, dummy_run, runner.resize)
