"""Generate, chat and stream. Usage: python python_api.py [TARGET [DRAFT]]"""

import sys

from rayspec import Engine, SamplingParams

with Engine(*sys.argv[1:3]) as engine:
    params = SamplingParams(temperature=0.7, seed=1, max_tokens=48)

    for output in engine.generate(["def fib(n):", "Once upon a time"], params):
        print(repr(output.text), f"({output.stats.tokens_per_round:.1f} tokens a round)")

    question = [{"role": "user", "content": "Why is the sky blue?"}]
    for piece in engine.stream(question, params):
        print(piece.text, end="", flush=True)
    print()
