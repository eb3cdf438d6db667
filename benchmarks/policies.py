"""Compares `auto` with constant draft lengths at 1, 4 and 16 requests, after short prompts and a shared long prompt.

Usage: python -m benchmarks.policies PROMPTS.jsonl [KEY=VALUE ...]
"""

import sys
import time
import uuid
from collections import Counter
from pathlib import Path

from benchmarks.peers import lengthened_prompts
from rayspec import Engine, SamplingParams
from rayspec.config.parsing import parse_overrides
from rayspec.config.settings import DEFAULT_TARGET, build_config
from rayspec.tools.bench.subjects import EngineSubject
from rayspec.tools.figures import cpu_name
from rayspec.tools.workload import read_prompts

# These are the constant draft lengths to try, by the number of requests at once. The length 0 is plain decoding.
LENGTHS = {1: (0, 2, 3, 4), 4: (0, 1, 2), 16: (0, 1, 2)}
LONG_PROMPT_TOKENS = 4000
MAX_TOKENS = 48
REPEATS = 2


def tune(engine, length):
    """Set a constant draft length, or `auto`. There is no suffix history, since the answers repeat."""
    speculation = {"suffix": False}
    if length != "auto":
        speculation |= {"policy": "constant", "length": length}
    EngineSubject(engine).retune(build_config({"speculation": speculation}))


def compare(engine, prompts, at_once, shares_prefixes):
    """Return each variant's tokens a second, prompts included. The variants' order is reversed after each turn."""
    turns = [prompts[start : start + at_once] for start in range(0, max(8, at_once), at_once)]
    variants = [*LENGTHS[at_once], "auto"]
    tokens = Counter()
    seconds = Counter()
    for turn in turns * REPEATS:
        for length in variants:
            tune(engine, length)
            salt = "" if shares_prefixes else uuid.uuid4().hex
            began = time.perf_counter()
            outputs = engine.chat(turn, SamplingParams(temperature=0, max_tokens=MAX_TOKENS, cache_salt=salt))
            seconds[length] += time.perf_counter() - began
            tokens[length] += sum(len(output.token_ids) for output in outputs)
        variants.reverse()
    return {length: tokens[length] / seconds[length] for length in tokens}


def report(engine, name, prompts, shares_prefixes):
    for at_once, lengths in LENGTHS.items():
        rates = compare(engine, prompts, at_once, shares_prefixes)
        ratio = rates["auto"] / max(rates[length] for length in lengths)
        each = ", ".join(f"{length}: {rate:.1f}" for length, rate in rates.items())
        print(f"{name} prompts, {at_once} at once: {each}. auto has {ratio:.2f} of the best.", flush=True)


def main(path, *settings):
    short_prompts = read_prompts(Path(path), max(LENGTHS))
    long_prompts = lengthened_prompts(short_prompts, Path(path), LONG_PROMPT_TOKENS, DEFAULT_TARGET)
    print(cpu_name())
    with Engine(progress=False, **parse_overrides(list(settings))) as engine:
        report(engine, "Short", short_prompts, shares_prefixes=False)

        # Both models prefill the long prompts once, so that no variant pays for the others.
        tune(engine, length=1)
        for prompt in long_prompts:
            engine.chat(prompt, SamplingParams(max_tokens=4))
        report(engine, "Long", long_prompts, shares_prefixes=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
