"""Checks whole models with random weights: an engine's start-up, and then its rounds."""

import contextlib
import dataclasses
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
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
_WINDOW_BLOCKS = 256
_STATE_SLOTS = 8
_LARGE_CHUNK = 2048


@dataclasses.dataclass(frozen=True)
class _Workload:
    prompt_length: int
    max_tokens: int


def checks(device: torch.device) -> Iterator[Check]:
    on_gpu = device.type == "cuda"
    workload = _Workload(prompt_length=14, max_tokens=6)
    ranks_seconds = 600
    if on_gpu:
        workload = _Workload(prompt_length=5000, max_tokens=40)
        ranks_seconds = 110

    for name, spec in small_models(device).items():
        yield f"{name}: a pass is near the reference kernels'", partial(_near_reference, spec, device)
        # The interpreter is too slow to run whole rounds of a model with experts.
        if on_gpu or not spec.experts:
            replica = _Replica(spec, device)
            yield f"{name}: it passes an engine's start-up check", replica.start
            yield f"{name}: speculative equals plain", partial(replica.compare, workload)

    # With no GPU at all, both ranks run in the interpreter.
    if torch.cuda.device_count() != 1:
        yield "two ranks pass an engine's start-up check", partial(_two_ranks, ranks_seconds)


def _near_reference(spec: ModelSpec, device: torch.device) -> str | None:
    inputs = ForwardBatch.of([Segment([3, 4, 5, 6], 0, [2]), Segment([7], 0, [1])])
    found = random_decoder(spec, kernels_on(device), blocks=4).forward(inputs)
    expected = random_decoder(spec, ReferenceKernels(device), blocks=4).forward(inputs)
    gap = float((found - expected).abs().median())
    if gap < 0.03:
        return None
    return f"hidden states differ by {gap:.3f}"


def _without_recurrence(spec: ModelSpec) -> ModelSpec:
    attention_layers = tuple(layer for layer in spec.stack if isinstance(layer.mixer, Attention))
    return dataclasses.replace(spec, stack=attention_layers)


class _Replica:
    """A target, with a copy of itself as a colocated drafter. The copy lacks only the target's recurrent layers."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec = spec
        self._kernels = kernels_on(device)
        self._hybrid_blocks = 0
        if spec.recurrent:
            self._hybrid_blocks = _STATE_SLOTS
        elif spec.window:
            self._hybrid_blocks = _WINDOW_BLOCKS

    def start(self) -> str | None:
        """Load both models, check their kernels, size their caches and capture their graphs, as an engine does."""
        spec = self._spec
        kernels = self._kernels
        sampler = Sampler(kernels, Vocabulary("", ()))
        target_model = random_decoder(spec, kernels, blocks=1)
        draft_model = random_decoder(_without_recurrence(spec), kernels, blocks=1)
        self._target = ModelRunner(target_model, sampler, None, OnlineProbe(spec.hidden_size))
        self._drafter = DraftModelProposer(DraftRunner(draft_model, sampler), _BLOCKS, spec.max_positions)

        target = target_warm_up(self._target)
        drafter = drafter_warm_up(self._drafter, 16)
        target.check()
        drafter.check()
        if kernels.device.type == "cuda":
            _, total_bytes = torch.cuda.mem_get_info()
            if not 0 < spare_bytes([target, drafter]) < total_bytes:
                return "the memory that is left was measured wrongly"

        target.resize(_BLOCKS, self._hybrid_blocks)
        drafter.resize(_BLOCKS)
        target.capture()
        drafter.capture()
        return None

    def compare(self, workload: _Workload) -> str | None:
        """Generate one request at a time without drafts, and then in a batch with chains and with trees."""
        small_chunk = workload.prompt_length // 2 + 2
        tree_speculation = Speculation(length=7, tree=not self._spec.recurrent)
        with mock.patch.object(self._kernels.stream, "capture", side_effect=RuntimeError("a graph was captured late")):
            plain, _ = self._generate(workload, Speculation(length=0), max_running=1, chunk=_LARGE_CHUNK)
            with_chains, totals = self._generate(workload, Speculation(length=3), max_running=3, chunk=small_chunk)
            with_trees, _ = self._generate(workload, tree_speculation, max_running=3, chunk=_LARGE_CHUNK)

        if with_chains != plain:
            return "tokens or logprobs differ with chains"
        if with_trees != plain or not plain:
            return "tokens or logprobs differ with trees"

        # A drafter that is a whole copy of the target must have every token accepted.
        num_accepted = sum(totals.accepted_by_position)
        num_drafted = totals.drafted_tokens
        if num_drafted and (num_accepted == num_drafted or self._spec.recurrent):
            return None
        return f"a model drafting for itself had {num_accepted} of {num_drafted} accepted"

    def _generate(
        self, workload: _Workload, speculation: Speculation, max_running: int, chunk: int
    ) -> tuple[list[Any], Totals]:
        """Run three requests. Returns each request's id with each of its logprobs or tokens, and the totals."""
        spec = self._spec
        self._drafter.start_cache(_BLOCKS, _BLOCKS)
        worker = _WatchedWorker(_BLOCKS, _BLOCKS * BLOCK_SIZE, lambda: (time.time(), 0.0))
        worker.target = self._target
        worker.drafter = self._drafter

        limits = Limits(_BLOCKS, spec.max_positions, spec.max_positions, max_running, chunk)
        limits = dataclasses.replace(limits, hybrid_blocks=self._hybrid_blocks, window=spec.window)
        cost = PassCost(1, 1, 1, 0)
        executor = build_executor(limits, speculation, (cost, cost), time.monotonic)

        sampled = Sampling(1, workload.prompt_length, temperature=0.8, top_k=20, top_p=0.9)
        greedy = Sampling(2, prompt_length=3)
        penalised = dataclasses.replace(sampled, prompt_length=4, presence_penalty=1, logprobs=2)
        for number, sampling in enumerate([sampled, greedy, penalised]):
            prompt = [(7 * index + number) % spec.vocab_size for index in range(sampling.prompt_length)]
            executor.add(EngineRequest(str(number), prompt, sampling, workload.max_tokens - 2 * number))

        outputs = LocalWorkers(worker, worker).run_all(executor)
        answers = []
        for output in sorted(outputs, key=lambda output: output.request_id):
            answers += [(output.request_id, result) for result in output.logprobs or output.token_ids]
        return answers, executor.scheduler.totals


class _WatchedWorker(Worker):
    """Raises an error if a round of chains waits for the device more than once."""

    def step(self, step: Any) -> Any:
        assert isinstance(self.target, ModelRunner)
        stream = self.target.model.kernels.stream
        with mock.patch.object(stream, "wait", wraps=stream.wait) as wait, _synchronizing_lines() as lines:
            output = super().step(step)

        if output.draft_error:
            raise RuntimeError(output.draft_error)
        num_hidden_waits = sum("stream.py" not in line for line in lines)
        if not step.budget.tree and wait.call_count + num_hidden_waits > 1:
            raise RuntimeError(f"a round waited {wait.call_count} times, and also at {lines}")
        return output


@contextlib.contextmanager
def _synchronizing_lines() -> Iterator[list[str]]:
    """Yield a list that, once the block has ended, names the source lines at which torch waited for the GPU."""
    lines: list[str] = []
    on_gpu = torch.cuda.is_available()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if on_gpu:
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            if on_gpu:
                torch.cuda.set_sync_debug_mode("default")

    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            lines.append(f"{Path(warning.filename).name}:{warning.lineno}")


def _two_ranks(seconds: float) -> str | None:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-m", "rayspec.gpucheck.rank", f"file://{folder}/store"]
        processes = [subprocess.Popen([*command, str(rank)], stderr=errors) for rank in (0, 1)]
        deadline = time.monotonic() + seconds
        try:
            has_failed = any(process.wait(deadline - time.monotonic()) for process in processes)
        finally:
            for process in processes:
                process.kill()
                process.wait(60)

        if not has_failed:
            return None
        errors.seek(0)
        last_words = " ".join(errors.read().split())[-400:]
        return last_words or "a rank died"
