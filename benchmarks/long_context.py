"""What a long context costs. For the CPU.

Usage: python benchmarks/long_context.py divergence PROMPTS.jsonl MODEL
       python benchmarks/long_context.py growth PROMPTS.jsonl MODEL

`divergence` compares the next token's distribution under each quantised KV cache with that under a float16 cache.
`growth` lengthens one prompt step by step, and prints the time and the memory at each length.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import psutil
import torch

from rayspec import Engine, SamplingParams
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.loading.build import load_decoder
from rayspec.models.loading.description import describe
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import ForwardBatch, Segment, blocks_for
from rayspec.tools.figures import cpu_name
from rayspec.tools.workload import read_prompts

DIVERGENCE_TOKENS = 4000
COMPARED_TOKENS = 512  # The divergence is the mean over this many of the last positions.
GROWTH_LENGTHS = (2000, 4000, 8000, 12000, 16000)


def text_tokens(path, model, length):
    """Return so many tokens of the prompts, one after another. The text repeats if it is too short."""
    text = "\n".join(prompt[-1]["content"] for prompt in read_prompts(path, None))
    tokens = describe(model).source.load_tokenizer().encode(text)
    return np.resize(tokens, length).tolist()


def divergence(path, model):
    tokens = text_tokens(path, model, DIVERGENCE_TOKENS)
    num_blocks = blocks_for(len(tokens))
    inputs = ForwardBatch.of([Segment(tokens, 0, [*range(num_blocks)])])
    spec = describe(model).spec
    kernels = NativeKernels(torch.get_num_threads())
    torch.set_num_threads(1)

    def logprobs_and_bytes(quantized_kv):
        own_spec = dataclasses.replace(spec, quantized_kv=quantized_kv)
        plan = ModelPlan(own_spec, "cpu", kernels.threads, spec.vocab_size, len(tokens))
        decoder = load_decoder(plan, kernels, num_blocks)
        hidden_states = decoder.states_at(inputs, np.arange(len(tokens) - COMPARED_TOKENS, len(tokens)))
        return decoder.logits(hidden_states).double().log_softmax(1), plan.kv_bytes_per_token(0)

    base, base_bytes = logprobs_and_bytes(None)
    for quantized_kv in "int16", "int8":
        logprobs, num_bytes = logprobs_and_bytes(quantized_kv)
        mean = (base.exp() * (base - logprobs)).sum(1).mean()
        print(f"{quantized_kv}: KL divergence {mean:.6f}, and {num_bytes / base_bytes:.2f} of the bytes", flush=True)


def worker_gigabytes():
    """Return the memory of the engine's largest process, which is its worker."""
    return max(child.memory_full_info().uss for child in psutil.Process().children(recursive=True)) / 1e9


def growth(path, model):
    tokens = text_tokens(path, model, max(GROWTH_LENGTHS))
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    with Engine(model, "none", progress=False) as engine:
        engine.generate([tokens[:300]], params)
        print(f"{cpu_name()}\nAt the start, the worker has {worker_gigabytes():.2f} GB.")
        for length in GROWTH_LENGTHS:
            stats = engine.generate([tokens[:length]], params)[0].stats
            prefill = stats.first_token_seconds / (length - stats.cached_tokens)
            print(
                f"From {stats.cached_tokens} to {length} tokens: {1e3 * prefill:.1f} ms a token to prefill, then "
                f"{1e3 / stats.tokens_per_second:.0f} ms a token to decode, with {worker_gigabytes():.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    measure, prompts, model = sys.argv[1:]
    {"divergence": divergence, "growth": growth}[measure](Path(prompts), model)
