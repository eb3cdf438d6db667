"""Where a round's time goes, and how near plain decoding comes to streaming the weights. For the CPU.

Usage: python benchmarks/rounds.py PROMPTS.jsonl [TARGET]
"""

import ctypes
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from rayspec import Engine, SamplingParams
from rayspec.actors.router.actor import Router
from rayspec.config.settings import build_config
from rayspec.kernels.cpu.arena import Arena
from rayspec.tools.figures import cpu_name
from rayspec.tools.workload import read_prompts

PATTERNS = list(itertools.product([1, 4, 8], [0, 8, 32]))  # streams a thread, and lines fetched ahead


class Stream:
    """As many bytes as the target's weights, on huge pages as they are, read in the fastest of several ways."""

    def __init__(self, plan):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(__file__).with_name("stream.c")
            library = f"{folder}/stream.so"
            subprocess.run(["cc", "-O2", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True, timeout=60)
            self._read = ctypes.CDLL(library).stream
        self._read.argtypes = [ctypes.c_int64] * 5
        self._memory = Arena().zeros((plan.weight_bytes(),), torch.uint8).fill_(1)
        self._threads = plan.threads
        self._best = min(PATTERNS, key=lambda pattern: statistics.median(self._time(pattern) for _ in range(3)))

    def seconds(self):
        return statistics.fmean(self._time(self._best) for _ in range(8))

    def _time(self, pattern):
        began = time.perf_counter()
        self._read(self._memory.data_ptr(), len(self._memory) // 64, self._threads, *pattern)
        return time.perf_counter() - began


def count_rounds(timeline, parts):
    """Add each round's seconds to `parts`. A round runs from the end of one verification to the end of the next."""
    ends = [index for index, step in enumerate(timeline) if step.name == "verify"]
    for before, last in itertools.pairwise(ends):
        steps = timeline[before + 1 : last + 1]
        seconds = steps[-1].began + steps[-1].seconds - timeline[before].began - timeline[before].seconds
        parts.update({"rounds": 1, "between steps": seconds - sum(step.seconds for step in steps)})
        for step in steps:
            parts.update(
                {f"{step.actor} kernels": step.kernel_seconds, "workers' Python": step.seconds - step.kernel_seconds}
            )


def main():
    parts = {"plain": Counter(), "default": Counter()}
    streams = []
    tokens = []
    sent = []
    with Engine(target={"model": next(iter(sys.argv[2:]), None), "kv_cache_tokens": 4096}) as engine:
        connection = engine._connection
        stream = Stream(connection.handle.topology.target)
        for prompt in read_prompts(Path(sys.argv[1]), 8):
            streams.append(stream.seconds())
            for name, length, most in ("plain", 0, 24), ("default", None, 64):
                connection.ask(Router.retune, build_config({"speculation": {"length": length, "suffix": False}}))
                connection.ask(Router.timelines)
                stats = engine.chat(prompt, SamplingParams(temperature=0, max_tokens=most))[0].stats
                count_rounds(connection.ask(Router.timelines)[0], parts[name])
                if length == 0:
                    *_, last = engine.stream(prompt, SamplingParams(temperature=0, max_tokens=most))
                    tokens.append(1 / stats.tokens_per_second)
                    sent.append(1 / last.stats.tokens_per_second)
    streaming = statistics.fmean(streams)
    plain = statistics.fmean(tokens)
    print(f"{cpu_name()}\nstream {1e3 * streaming:.1f} ms, plain {1e3 * plain:.1f} ms a token: {streaming / plain:.1%}")
    print(f"with each token sent as it comes: {streaming / statistics.fmean(sent):.1%}")
    for name, seconds in parts.items():
        rounds = seconds.pop("rounds")
        outside = (seconds["between steps"] + seconds["workers' Python"]) / seconds.total()
        each = ", ".join(f"{part} {1e3 * total / rounds:.1f}" for part, total in sorted(seconds.items()))
        print(f"{name}, ms a round: {each}; {outside:.1%} outside the kernels")


if __name__ == "__main__":
    main()
