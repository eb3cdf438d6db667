"""The host's time for one round of 256 requests of 2,000 tokens each, with 10,000 more waiting.

The scheduler, the codec and the worker are the real ones. The models are stand-ins, whose time is left out.
Usage: python benchmarks/host.py
"""

import contextlib
import gc
import statistics
import time
from collections import Counter

import numpy as np
import torch

from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.forward.workspace import Workspace
from rayspec.protocol import EngineRequest, Sampling, decode, encode
from rayspec.scheduler.executors import build_executor
from rayspec.scheduler.limits import Limits
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.speculation.proposers import PROPOSERS
from rayspec.tools.figures import cpu_name
from rayspec.tools.simulation.profile import Costs, DraftRates, Profile
from rayspec.tools.simulation.workers import END, DeviceClock, simulated_workers

RUNNING = 256
WAITING = 10_000
CONTEXT = 2000
ROUNDS = 400
PARTS = ("scheduler", "codec", "worker")  # the worker prepares the target's inputs, accepts and commits
LIMITS = Limits(60_000, 4096, 4096, RUNNING, prompt_chunk=8192, proposer=PROPOSERS["draft_model"])
PROFILE = Profile(  # about an 8B target and a 1B drafter on one large GPU
    source="assumed",
    on_cpu=False,
    ranks=1,
    dedicated=False,
    target=Costs(floor=7e-3, row=3e-5, context_token=5e-8, head_share=0.07, overhead=3e-4),
    draft=Costs(floor=1.5e-3, row=4e-6, context_token=1e-8, head_share=0.2, overhead=3e-4),
    guesses=DraftRates.assumed(0.75),
)


class Stopwatch:
    """Adds up seconds by part. The time of an inner part is taken from the outer one."""

    def __init__(self):
        self.seconds = Counter()
        self._open = [None]

    @contextlib.contextmanager
    def part(self, name):
        self._open.append(name)
        began = time.perf_counter()
        yield
        spent = time.perf_counter() - began
        self.seconds[self._open.pop()] += spent
        self.seconds[self._open[-1]] -= spent

    def stand_in(self, model, method, inputs_of):
        """Leave a stand-in's time out, but fill in the pass's inputs as a real model does."""
        run = getattr(model, method)
        workspace = Workspace(ReferenceKernels(torch.device("cpu")))

        def timed(*arguments):
            if inputs := inputs_of(*arguments):
                workspace.grow(len(inputs.token_ids), inputs.block_tables.size)
                workspace.fill(inputs, len(inputs.token_ids))
            with self.part("models"):
                return run(*arguments)

        setattr(model, method, timed)


def time_rounds(speculation):
    """The seconds of each part in each round. Requests end and are replaced throughout."""
    random = np.random.default_rng(0)
    clock = DeviceClock()
    watch = Stopwatch()
    costs = PROFILE.target.pass_cost(), PROFILE.draft.pass_cost()
    executor = build_executor(LIMITS, speculation, costs, lambda: clock.now)
    scheduler = executor.scheduler
    worker = simulated_workers(PROFILE, LIMITS, False, clock, random).target
    watch.stand_in(worker.target, "run", lambda _, work: work.inputs)
    watch.stand_in(worker.drafter.runner, "prefill", lambda _, slots, inputs, drafting: inputs)
    watch.stand_in(worker.drafter.runner, "draft", lambda burst: None if burst.first else burst.inputs)
    worker._propose = watch.part("proposers")(worker._propose)
    worker.drafter.release = watch.part("proposers")(worker.drafter.release)
    stem = random.integers(10, 50_000, 2 * CONTEXT).tolist()
    steps = []
    rounds = []
    while len(rounds) < ROUNDS:
        while len(scheduler.requests) < RUNNING + WAITING:
            length = int(random.integers(200, 1200))  # so that a running request has about `CONTEXT` tokens
            prompt = [int(random.integers(10, 1 << 30)), *stem[: CONTEXT - length // 2]]
            sampling = Sampling(length, len(prompt), stop_token_ids=[END])
            name = random.bytes(16).hex()  # also its salt, since the stand-in gives all requests the same answer
            executor.add(EngineRequest(name, prompt, sampling, 1200, predicted=300, cache_salt=name))
        if not scheduler.table.requests:
            gc.freeze()  # as the coordinator and the worker do
        watch.seconds.clear()
        with watch.part("scheduler"):
            pending, *steps = steps + executor.next_steps()
        with watch.part("codec"):
            step = decode(encode(pending.message))
        with watch.part("worker"):
            output = worker.step(step)
        with watch.part("codec"):
            output = decode(encode(output))
        with watch.part("scheduler"):
            executor.complete(pending, output)
        scheduler.outputs.take()
        if rounds or pending.num_decoding == RUNNING:
            rounds.append(watch.seconds.copy())
    return rounds


def main():
    print(cpu_name())
    for name, settings in {
        "plain": Speculation(length=0),
        "3 draft tokens": Speculation(length=3),
        "auto, with lookups": Speculation("auto", lookups=("ngram", "suffix")),
    }.items():
        rounds = time_rounds(settings)
        totals = [1e3 * sum(each[part] for part in PARTS) for each in rounds]
        parts = ", ".join(f"{part} {1e3 * statistics.median(each[part] for each in rounds):.2f}" for part in PARTS)
        print(f"{name}: median {statistics.median(totals):.2f} ms ({parts}), mean {statistics.fmean(totals):.2f} ms")
        print(f"  and {1e3 * statistics.median(each['proposers'] for each in rounds):.2f} ms in the proposers")


if __name__ == "__main__":
    main()
