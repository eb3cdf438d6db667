"""Checks whole models with random weights: an engine's start-up, and then its rounds."""

import dataclasses
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from rayspec.gpucheck.models import kernels_on, random_decoder, small_models
from rayspec.gpucheck.report import Check
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.specs.model_spec import Attention, ModelSpec
from rayspec.protocol import BLOCK_SIZE, EngineRequest, ForwardBatch, PassCost, Sampling, Segment, Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.scheduler.executors import build_executor
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.totals import Totals
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner
from rayspec.workers.in_process import LocalWorkers
from rayspec.workers.loading import drafter_warm_up, target_warm_up
from rayspec.workers.model_runner import ModelRunner
from rayspec.workers.online_probe import OnlineProbe
from rayspec.workers.warm_up import spare_bytes
from rayspec.workers.worker import Worker

_BLOCKS = 512
_PAGES = 256, 8  # for sliding windows, and for recurrent state
_RANKS_SECONDS = 110


def checks(device: torch.device) -> Iterator[Check]:
    on_gpu = device.type == "cuda"
    for name, spec in small_models(device).items():
        replica = _Replica(spec, device)
        yield f"{name}: a pass is near the reference kernels'", partial(_near_reference, spec, device)
        if on_gpu or not spec.experts:
            yield f"{name}: it passes an engine's start-up check", replica.start
            yield f"{name}: speculative equals plain", partial(replica.compare, *((5000, 40) if on_gpu else (14, 6)))
    if torch.cuda.device_count() != 1:
        yield "two ranks pass an engine's start-up check", partial(_two_ranks, _RANKS_SECONDS if on_gpu else 600)


def _near_reference(spec: ModelSpec, device: torch.device) -> str | None:
    inputs = ForwardBatch.of([Segment([3, 4, 5, 6], 0, [2]), Segment([7], 0, [1])])
    ours, theirs = (
        random_decoder(spec, each, 4).forward(inputs) for each in (kernels_on(device), ReferenceKernels(device))
    )
    gap = float((ours - theirs).abs().median())
    return None if gap < 0.03 else f"hidden states differ by {gap:.3f}"


def _without_recurrence(spec: ModelSpec) -> ModelSpec:
    return dataclasses.replace(spec, stack=tuple(each for each in spec.stack if isinstance(each.mixer, Attention)))


class _Replica:
    """A target, and a copy of it as a colocated drafter, which has every token accepted unless it lacks layers."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec, self._kernels = spec, kernels_on(device)

    def start(self) -> str | None:
        spec, kernels = self._spec, self._kernels
        sampler = Sampler(kernels, Vocabulary("", ()))
        self._target = ModelRunner(random_decoder(spec, kernels, 1), sampler, None, OnlineProbe(spec.hidden_size))
        runner = DraftRunner(random_decoder(_without_recurrence(spec), kernels, 1), sampler)
        self._pages = _PAGES[spec.recurrent] if spec.recurrent or spec.window else 0
        self._drafter = DraftModelProposer(runner, _BLOCKS, spec.max_positions)
        warm_ups = target_warm_up(self._target), drafter_warm_up(self._drafter, 16)
        for each in warm_ups:
            each.check()
        if kernels.device.type == "cuda" and not 0 < spare_bytes(warm_ups) < torch.cuda.mem_get_info()[1]:
            return "the memory that is left was measured wrongly"
        warm_ups[0].resize(_BLOCKS, self._pages)
        warm_ups[1].resize(_BLOCKS)
        for each in warm_ups:
            each.capture()
        return None

    def compare(self, prompt_length: int, count: int) -> str | None:
        generate = partial(self._generate, prompt_length, count)
        with mock.patch.object(self._kernels.stream, "capture", side_effect=RuntimeError("a graph was captured late")):
            plain, _ = generate(Speculation(length=0), 1, 2048)
            chains, totals = generate(Speculation(length=3), 3, prompt_length // 2 + 2)
            trees, _ = generate(Speculation(length=7, tree=not self._spec.recurrent), 3, 2048)
        if not plain or chains != plain or trees != plain:
            return f"tokens or logprobs differ with {'chains' if chains != plain else 'trees'}"
        accepted, drafted = sum(totals.accepted_by_position), totals.drafted_tokens
        if drafted and (accepted == drafted or self._spec.recurrent):
            return None
        return f"a model drafting for itself had {accepted} of {drafted} accepted"

    def _generate(
        self, prompt_length: int, count: int, speculation: Speculation, at_once: int, chunk: int
    ) -> tuple[list[Any], Totals]:
        worker = _Watched(_BLOCKS, _BLOCKS * BLOCK_SIZE, lambda: (time.time(), 0.0))
        positions = self._spec.max_positions
        self._drafter.start_cache(_BLOCKS, _BLOCKS)
        worker.target, worker.drafter = self._target, self._drafter
        limits, costs = Limits(_BLOCKS, positions, positions, at_once, chunk), (PassCost(1, 1, 1, 0),) * 2
        limits = dataclasses.replace(limits, hybrid_blocks=self._pages, window=self._spec.window)
        executor = build_executor(limits, speculation, costs, time.monotonic)
        usual = Sampling(1, prompt_length, 0.8, 20, 0.9)
        samplings = usual, Sampling(2, 3), dataclasses.replace(usual, prompt_length=4, presence_penalty=1, logprobs=2)
        for number, sampling in enumerate(samplings):
            prompt = [(7 * index + number) % self._spec.vocab_size for index in range(sampling.prompt_length)]
            executor.add(EngineRequest(str(number), prompt, sampling, count - 2 * number))
        outputs = sorted(LocalWorkers(worker, worker).run_all(executor), key=lambda output: output.request_id)
        answers = [(out.request_id, each) for out in outputs for each in out.logprobs or out.token_ids]
        return answers, executor.scheduler.totals


class _Watched(Worker):
    """Raises an error if a round of chains waits for the device more than once."""

    def step(self, step: Any) -> Any:
        assert isinstance(self.target, ModelRunner)
        stream, on_gpu = self.target.model.kernels.stream, torch.cuda.is_available()
        with mock.patch.object(stream, "wait", wraps=stream.wait) as wait, warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            if on_gpu:
                torch.cuda.set_sync_debug_mode("warn")
            try:
                output = super().step(step)
            finally:
                if on_gpu:
                    torch.cuda.set_sync_debug_mode("default")
        hidden = [
            f"{each.filename.rpartition('/')[2]}:{each.lineno}"
            for each in seen
            if "called a synchronizing" in str(each.message)
        ]
        if output.draft_error:
            raise RuntimeError(output.draft_error)
        if not step.budget.tree and wait.call_count + sum("stream.py" not in each for each in hidden) > 1:
            raise RuntimeError(f"a round waited {wait.call_count} times, and also at {hidden}")
        return output


def _two_ranks(seconds: float) -> str | None:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        command = sys.executable, "-m", "rayspec.gpucheck.rank", f"file://{folder}/store"
        ranks = [subprocess.Popen([*command, str(n)], stderr=errors) for n in (0, 1)]
        deadline = time.monotonic() + seconds
        try:
            failed = any(each.wait(deadline - time.monotonic()) for each in ranks)
        finally:
            for each in ranks:
                each.kill()
                each.wait(60)
        errors.seek(0)
        return " ".join(errors.read().split())[-400:] or "a rank died" if failed else None
