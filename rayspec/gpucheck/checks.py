"""Checks kernels against the reference kernels, graphs against eager passes, and speculative against plain decoding."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from rayspec.gpucheck.models import random_decoder, shaped
from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.parity import Trial, disagreements
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.spec import Experts, ModelSpec, Quantization
from rayspec.protocol import BLOCK_SIZE, EngineRequest, ForwardBatch, PassCost, Sampling, Segment, Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.scheduler.executors import build_executor
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.totals import Totals
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner
from rayspec.workers.in_process import LocalWorkers
from rayspec.workers.model_runner import ModelRunner
from rayspec.workers.worker import Worker

_BLOCKS = 256


def run(device: torch.device) -> Iterator[tuple[str, str | None]]:
    """Run the checks, and yield each one's name and its problem, if any.

    Only a GPU tries bfloat16, since Triton's interpreter miscomputes it.
    """
    on_gpu = device.type == "cuda"
    trials = [Trial(torch.float16, context=2200 if on_gpu else 300)]
    trials.append(
        Trial(torch.bfloat16, ("plain",), 16, 2, 128, 5000)
        if on_gpu
        else Trial(torch.float32, ("plain",), context=40, experts=False)
    )
    for trial in trials:
        for name, problem in disagreements(TritonKernels(device), trial).items():
            yield f"{name} matches its reference in {trial.dtype}", problem
    if not on_gpu:
        kernels = TritonKernels(device)
        kernels.one_tile = kernels.invariant = False
        yield (
            "linear matches its reference in every tile shape",
            disagreements(kernels, Trial(torch.float16, context=40, experts=False))["linear"],
        )
    dense = (
        shaped("bfloat16", 3, 1024, 2048, 16, 2, 128, 5000) if on_gpu else shaped("float16", 1, 32, 48, 3, 1, 16, 60)
    )
    experts = Experts(4, 2, 128 if on_gpu else 32, True, frozenset([0]))
    sparse = dataclasses.replace(
        dense,
        dtype="float16",
        experts=experts,
        quantization=Quantization("awq", 128),
        head_norms=True,
        windows=(9,) * dense.layers,
    )
    for name, spec in ("dense", dense), ("4-bit MoE", sparse):
        yield f"{name}: graphs equal eager passes, near the reference", _outcome(partial(_graphs, spec, device))
    for name, spec in [("dense", dense), ("4-bit MoE", sparse)][: 1 + on_gpu]:
        yield f"{name}: speculative equals plain", _outcome(partial(_speculation, spec, device, 300 if on_gpu else 14))


def _outcome(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:  # the other checks should still run
        return f"{type(error).__name__}: {error}"


def _graphs(spec: ModelSpec, device: torch.device) -> str | None:
    eager, results = TritonKernels(device), []
    eager.graphs = False
    for kernels in TritonKernels(device), eager, ReferenceKernels(device):
        model = random_decoder(spec, kernels, _BLOCKS)
        passes = [
            [Segment([3, 4, 5, 6], 0, [2]), Segment([7], 0, [1])],
            [Segment([8, 9], 4, [2]), Segment([1] * 4, 1, [1])],
        ]
        results.append(torch.cat([model.forward(ForwardBatch.of(segments)).clone() for segments in passes]))
    if not torch.equal(results[0], results[1]):
        return "padding or replaying changed a hidden state"
    gap = float((results[0] - results[2]).abs().median())
    return None if gap < 0.03 else f"hidden states differ from the reference kernels' by {gap:.3f}"


def _speculation(spec: ModelSpec, device: torch.device, length: int) -> str | None:
    """Check that speculative decoding equals plain.

    The model drafts for itself, so every draft token must be accepted.
    """
    kernels = TritonKernels(device)
    sampler = Sampler(kernels, Vocabulary("", ()))
    target, drafter = (random_decoder(spec, kernels, _BLOCKS) for _ in range(2))

    def generate(
        draft_length: int, at_once: int, chunk: int, tree: bool = False
    ) -> tuple[list[tuple[str, object]], Totals]:
        worker = Worker(_BLOCKS, _BLOCKS * BLOCK_SIZE, lambda: (time.time(), 0.0))
        worker.target = ModelRunner(target, sampler)
        worker.drafter = DraftModelProposer(DraftRunner(drafter, sampler), _BLOCKS, 4096)
        limits, costs = Limits(_BLOCKS, 4096, 4096, at_once, chunk), (PassCost(1, 1, 1, 0), PassCost(1, 1, 1, 0))
        executor = build_executor(limits, Speculation(length=draft_length, tree=tree), costs, time.monotonic)
        for seed, (size, temperature) in enumerate([(length, 0.8), (3, 0.0)]):
            prompt = [(7 * index + seed) % spec.vocab_size for index in range(size)]
            sampling = Sampling(seed, size, temperature, logprobs=0)
            executor.add(EngineRequest(str(seed), prompt, sampling, length // 2 - seed))
        outputs = sorted(LocalWorkers(worker, worker).run_all(executor), key=lambda output: output.request_id)
        return [(out.request_id, each) for out in outputs for each in out.logprobs or []], executor.scheduler.totals

    (plain, _), (speculative, totals) = generate(0, 1, 4096), generate(3, 2, length // 2 + 2)
    accepted, drafted = sum(totals.accepted_by_position), totals.drafted_tokens
    if speculative != plain or not plain:
        return "tokens or logprobs differ"
    if generate(7, 2, 4096, tree=True)[0] != plain:
        return "tokens or logprobs differ with trees"
    return (
        None if accepted == drafted > 0 else f"a model drafting for itself had {accepted} of {drafted} tokens accepted"
    )
