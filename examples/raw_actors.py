"""A speculative loop of your own. Usage: python raw_actors.py [TARGET [DRAFT]]"""

import sys

import ray

from rayspec import ModelActors, SamplingParams

with ModelActors(*sys.argv[1:3]) as actors:
    sequence = actors.sequence("def fib(n):", SamplingParams(temperature=0.7, seed=1, max_tokens=48))
    length = 4
    accepted = 0
    while not sequence.finished:
        drafts = actors.draft.propose.remote([sequence], length)
        (tokens,) = ray.get(actors.target.verify.remote([sequence], drafts), timeout=600)
        sequence.extend(tokens)
        accepted += len(tokens) - 1
        length = len(tokens) + 1  # any rule gives the same answer
    print(actors.decode(sequence.output))
    print(f"{len(sequence.output)} tokens, {accepted} draft tokens accepted")
