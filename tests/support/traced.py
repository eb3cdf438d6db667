"""Starts and serves a published model's ranks on meta tensors, and records what the GPU would be asked to do.

A meta tensor has no values, so any read of one by the host, other than through the stream, raises an error.
"""

import dataclasses
import functools
import itertools
import math
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from rayspec.gpucheck.models import random_decoder
from rayspec.kernels.audit import Audit
from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.stream import Stream
from rayspec.models.distributed import collectives
from rayspec.models.distributed.collectives import DeviceRanks
from rayspec.models.loading.description import describe
from rayspec.protocol import BLOCK_SIZE, EngineRequest, LogitsProcessorSpec, Sampling, Vocabulary
from rayspec.sampling.sampler import Sampler
from rayspec.scheduler.limits import Limits
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner
from rayspec.workers.in_process import LocalWorkers
from rayspec.workers.loading import drafter_warm_up, target_warm_up
from rayspec.workers.model_runner import ModelRunner
from rayspec.workers.online_probe import OnlineProbe
from rayspec.workers.worker import Worker
from tests.support.fake_models import PLAIN, executor_for

META = torch.device("meta")
MODELS = Path(__file__).parents[2] / "examples/models"
PAIRS = {"qwen3-32b": "qwen3-1.7b", "llama-3.3-70b-awq": "llama-3.2-1b"}
BLOCKS = 4096
RANKS = 4


@dataclasses.dataclass(frozen=True)
class Variant:
    """What Triton compiles one binary for."""

    name: str
    specialisation: str
    launch: tuple = dataclasses.field(compare=False, repr=False)
    programs: int = dataclasses.field(compare=False, repr=False)


@functools.cache
def binder(kernel, architecture):
    backend = make_backend(GPUTarget("cuda", architecture, 32))
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


class TracingStream(Stream):
    """Its `events` are (what, detail, whether it is in a graph)."""

    def __init__(self):
        super().__init__(META)
        self.events = []
        self.capturing = False

    def note(self, what, detail=None):
        assert not (self.capturing and what in ("upload", "fetch", "wait", "message")), f"a graph cannot {what}"
        self.events.append((what, detail, self.capturing))

    def upload(self, values):
        self.note("upload")
        return super().upload(values)

    def fetch(self, tensor):
        self.note("fetch", tensor.nbytes)
        return torch.ones(tensor.shape, dtype=tensor.dtype).numpy()

    def wait(self):
        self.note("wait")

    def capture(self, steps):
        self.note("capture")
        first = len(self.events)
        self.capturing = True
        steps()
        recorded = self.events[first:]
        self.events[first:] = []
        self.capturing = False
        return lambda: self.events.extend(recorded)

    def take(self):
        events = self.events
        self.events = []
        return events


class TracingKernels(TritonKernels):
    def __init__(self, architecture, stream=None):
        super().__init__(META)
        self.has_wgmma = architecture == 90
        self.stream = stream or TracingStream()
        self.architecture = architecture

    def _launch(self, kernel, grid, *arguments, **options):
        assert all(0 < size < limit for size, limit in zip(grid, (2**31, 2**16, 2**16), strict=False))
        _, kinds, rest = binder(kernel, self.architecture)[1](*arguments, **options)
        self.stream.note(
            "launch", Variant(kernel.__name__, repr((kinds, rest)), (kernel, arguments, options), math.prod(grid))
        )


class BlockingCopies(TorchDispatchMode):
    """Counts as a wait each copy to the device that torch would wait for, as when a host tensor is an index."""

    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        given, made = ([e for e in tree_leaves(some) if isinstance(e, torch.Tensor)] for some in (arguments, result))
        crosses = any(each.is_cpu and each.dim() for each in given) and any(each.is_meta for each in made)
        if crosses and not (options or {}).get("non_blocking"):
            self.stream.note("wait", function)
        return result


def fake_dist(stream, rank, messages):
    """torch.distributed for one rank. Rank 0 must run first, and the others then get its `messages`."""

    def exchange(name):
        def note(*tensors, **_):
            stream.note("collective", (name, tensors[0].shape, tensors[0].dtype))

        return note

    def broadcast(box, **_):
        stream.note("message")
        box[0] = (messages.append(box[0]) or box[0]) if rank == 0 else messages.popleft()

    names = "all_gather_single", "all_to_all_single", "gather", "broadcast"
    return SimpleNamespace(
        **{name: exchange(name) for name in names},
        broadcast_object_list=broadcast,
        all_gather_object=lambda *_: stream.note("collective", "verdicts"),
    )


def shortened(name):
    """Further layers repeat the second one's calls."""
    spec = describe(str(MODELS / name)).spec
    return dataclasses.replace(spec, stack=spec.stack[:2], max_positions=8192)


def requests(vocab_size):
    """Batches with every kind of sampling, and passes from one row to more than the largest graph."""
    kinds = [
        {},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 1.0, "repetition_penalty": 1.05, "presence_penalty": 1.5},
        {"logprobs": 3, "prompt_logprobs": 1},
        {"min_tokens": 5, "logits_processors": LogitsProcessorSpec({5: 1.0}, [1, 2, 5], held_back=[2]).pack()},
    ]
    sizes = [[3], [700, 41], [4000, *range(1, 40)], [77] * 3, [1001], [6] * 7]
    for kind, lengths in zip(kinds, sizes, strict=True):
        prompts = (np.random.default_rng(seed).integers(vocab_size, size=n).tolist() for seed, n in enumerate(lengths))
        yield [EngineRequest(str(n), each, Sampling(n, len(each), **kind), 9) for n, each in enumerate(prompts)]


def serve(runner, drafter, vocab_size):
    """Returns each step and its events."""
    stream = runner.model.kernels.stream
    rounds = []
    speculations = itertools.cycle([{"length": 4}, {"length": 3}, {"policy": "auto"}])
    plans = [*zip(requests(vocab_size), speculations, strict=False)]
    for batch, speculation in *plans, (plans[1][0], {"length": 9, "tree": True}):
        executor = executor_for(Limits(BLOCKS, 8192, 8192, 64, 3000, proposer=PLAIN), **speculation)
        worker = Worker(BLOCKS, BLOCKS * BLOCK_SIZE, lambda: (0.0, 0.0))
        worker.target = runner
        worker.drafter = drafter
        run = worker.step
        drafter.start_cache(BLOCKS, BLOCKS)

        def step(message, run=run):
            with BlockingCopies(stream):
                output = run(message)
            assert not output.draft_error, output.draft_error
            rounds.append((message, stream.take()))
            return output

        worker.step = step
        for request in batch:
            executor.add(request)
        LocalWorkers(worker, worker).run_all(executor)
    return rounds


@functools.cache
def trace(name, architecture, rank=0):
    """The events of one rank's check, of its warm-up, and of each step. Rank 0 has a colocated drafter."""
    spec = shortened(name)
    kernels = TracingKernels(architecture)
    stream = kernels.stream
    messages = deque(trace(name, architecture).messages if rank else ())
    with (
        mock.patch.object(collectives, "dist", fake_dist(stream, rank, messages)),
        mock.patch.object(Audit, "_compare"),
        mock.patch.object(Audit, "_for_reference"),
    ):
        sampler = Sampler(kernels, Vocabulary("", ()))
        ranks = DeviceRanks(rank, RANKS, kernels=kernels)
        runner = ModelRunner(random_decoder(spec, kernels, 1, ranks), sampler, None, OnlineProbe(spec.hidden_size))
        warm_ups = [target_warm_up(runner)]
        if rank == 0:
            draft = random_decoder(shortened(PAIRS[name]), TracingKernels(architecture, stream), 1)
            drafter = DraftModelProposer(DraftRunner(draft, Sampler(draft.kernels, Vocabulary("", ()))), 1, 8192)
            warm_ups.append(drafter_warm_up(drafter, 128))
        for each in warm_ups:
            each.check()
        checked = stream.take()
        for each in warm_ups:
            each.resize(BLOCKS)
            each.capture()
        warmed = stream.take()
        rounds = serve(runner, drafter, spec.vocab_size) if rank == 0 else []
        while rank and messages:
            runner.follow()
            rounds.append((None, stream.take()))
    served = [event for _, events in rounds for event in events]
    return SimpleNamespace(checked=checked, warmed=warmed, rounds=rounds, served=served, messages=messages)


def variants(events):
    return {detail for what, detail, _ in events if what == "launch"}
