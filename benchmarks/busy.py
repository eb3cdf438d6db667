"""The share of the time that a worker whose step takes 10 ms is busy, through the real actors, at 256 running.

The worker runs its real step with a stand-in for the model, and sleeps out the 10 ms as if waiting for a GPU.
Usage: python -m benchmarks.busy
"""

import itertools
import statistics
import tempfile
import time

import ray

from benchmarks.tiny_model import save_tiny_model
from rayspec import Engine, SamplingParams
from rayspec.actors.router.actor import Router
from rayspec.tools.figures import cpu_name
from rayspec.workers.target import Sampled

RUNNING = 256
TOKENS = 600
STEP_SECONDS = 0.010


def slow_down(actor):
    """Runs in the worker's process. Records when each step of a full batch began and ended."""
    worker = actor._worker
    step = actor._worker.step
    actor.steps = []
    worker.target.run = lambda _, work: Sampled(10 + work.rows.positions % 300)
    worker.target.predict_lengths = lambda *_: None  # the stand-in has no hidden states

    def slow_step(message):
        began = time.perf_counter()
        output = step(message)
        time.sleep(max(0, began + STEP_SECONDS - time.perf_counter()))
        actor.steps += [(began, time.perf_counter())] * (len(message.slots) == RUNNING)
        return output

    worker.step = slow_step


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(save_tiny_model(folder), "none", scheduler={"max_running": RUNNING}, progress=False) as engine,
    ):
        (worker,), _ = engine._connection.ask(Router.workers)
        ray.get(worker.__ray_call__.remote(slow_down), timeout=60)
        prompts = [[10 + n, *range(10, 42)] for n in range(RUNNING)]
        engine.generate(prompts, SamplingParams(max_tokens=TOKENS, ignore_eos=True, temperature=0))
        steps = ray.get(worker.__ray_call__.remote(lambda actor: actor.steps), timeout=60)
    busy = sum(ended - began for began, ended in steps)
    gap = statistics.median(after[0] - before[1] for before, after in itertools.pairwise(steps))
    print(f"{cpu_name()}\n{len(steps)} steps of {1e3 * busy / len(steps):.2f} ms, a median {1e3 * gap:.2f} ms apart")
    print(f"busy {busy / (steps[-1][1] - steps[0][0]):.1%} of the time")


if __name__ == "__main__":
    main()
