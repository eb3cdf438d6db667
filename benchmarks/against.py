"""Compares this checkout with an earlier commit. The two take turns, each in a process of its own.

Usage: python -m benchmarks.against COMMIT [many] [start] [one] [--turns N]
  many    tokens a second of 256 requests on a tiny model, which shows the engine's own overhead
  start   seconds until `rayspec serve`, with the default models already downloaded, is healthy
  one     tokens a second of one request on the default models
"""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np

from benchmarks.tiny_model import save_tiny_model
from rayspec.tools.figures import cpu_name

MANY = """
import statistics, sys, time
from rayspec import Engine, SamplingParams
with Engine(sys.argv[1], sys.argv[2], scheduler={"max_running": 256}, progress=False) as engine:
    rates = []
    for turn in range(4):
        prompts = [[10 + turn, 10 + n, *range(10, 40)] for n in range(256)]
        began = time.perf_counter()
        outputs = engine.generate(prompts, SamplingParams(max_tokens=256, ignore_eos=True, seed=turn))
        rates.append(sum(len(each.token_ids) for each in outputs) / (time.perf_counter() - began))
print(statistics.median(rates[1:]))
"""
ONE = """
import sys
from rayspec import Engine, SamplingParams
with Engine(target={"kv_cache_tokens": 4096}, progress=False) as engine:
    print(flush=True)
    for line in sys.stdin:
        stats = engine.chat([{"role": "user", "content": line}], SamplingParams(temperature=0, max_tokens=64))[0].stats
        print(stats.generated_tokens - 1, stats.total_seconds - stats.first_token_seconds, flush=True)
"""
PROMPTS = [
    "Describe the water cycle.",  # to warm up
    "Explain how a hash table works.",
    "Write quicksort in Python.",
    "Plan a weekend in Rome.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
    "Write an email that asks a colleague to move a meeting.",
    "Why did the Roman Republic fall?",
    "Write an SQL query for the five customers with the most orders, and explain it.",
    "Tell a short story about a lighthouse keeper.",
]
LIMIT_SECONDS = 900


def inside(tree):
    return {"cwd": tree, "env": os.environ | {"PYTHONPATH": str(tree)}}


def printed(tree, script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return float(subprocess.check_output(command, timeout=LIMIT_SECONDS, **inside(tree)))


def decoding_speeds(*trees):
    """Return each tree's tokens a second for one request.

    The engines stay loaded and answer each prompt in turn, since the machine's speed drifts within a minute.
    """
    pipes, totals = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, np.zeros((len(trees), 2))
    with contextlib.ExitStack() as stack:
        command = ["timeout", str(LIMIT_SECONDS), sys.executable, "-c", ONE]
        engines = [stack.enter_context(subprocess.Popen(command, **pipes, **inside(tree))) for tree in trees]
        for engine in engines:
            engine.stdout.readline()
        for number, prompt in enumerate(PROMPTS):
            for index, engine in list(enumerate(engines))[:: -1 if number % 2 else 1]:
                print(prompt, file=engine.stdin, flush=True)
                totals[index] += np.array(engine.stdout.readline().split(), float) * bool(number)
    return totals[:, 0] / totals[:, 1]


def seconds_to_start(tree):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began, command = time.perf_counter(), [sys.executable, "-m", "rayspec", "serve", "--port", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **inside(tree))
    try:
        while server.poll() is None and time.perf_counter() - began < LIMIT_SECONDS:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=10):
                return time.perf_counter() - began
            time.sleep(0.2)
        raise SystemExit(f"The server of {tree} did not start.")
    finally:
        server.terminate()
        server.wait(60)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("commit")
    parser.add_argument("measures", nargs="*", default=["many", "start", "one"])
    parser.add_argument("--turns", type=int, default=3)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier, tempfile.TemporaryDirectory() as folder:
        here, model = Path(__file__).parent.parent, save_tiny_model(folder)
        archive = subprocess.check_output(["git", "archive", asked.commit], cwd=here, timeout=60)
        subprocess.run(["tar", "x", "-C", earlier], input=archive, check=True, timeout=60)
        measures = {
            "many, plain": lambda *trees: [printed(tree, MANY, model, "none") for tree in trees],
            "many, with lookups": lambda *trees: [printed(tree, MANY, model, "ngram") for tree in trees],
            "start": lambda *trees: [*map(seconds_to_start, trees)],
            "one": decoding_speeds,
        }
        print(cpu_name())
        for name, measure in measures.items():
            if name.partition(",")[0] in asked.measures:
                turns = [measure(earlier, here) for _ in range(asked.turns)]
                before, now = map(statistics.median, zip(*turns, strict=True))
                ratios = ", ".join(f"{new / old:.2f}" for old, new in turns)
                print(
                    f"{name}: {now:.1f} against {before:.1f}, or {now / before:.2f} times (turns: {ratios})", flush=True
                )


if __name__ == "__main__":
    main()
