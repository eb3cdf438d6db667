"""rayspec against the best of several peers, on each of four measures. The default models, greedy, taking turns.

Usage: python benchmarks/peers.py PROMPTS.jsonl FOLDER --peer 'NAME: URL' [--peer ...] [--only MEASURE ...]
A peer may also be 'NAME: transformers', as in `rayspec bench`. Each measure's results go to FOLDER as it ends, and the
table and the chart cover all that are there. So measures can be run one by one, each with the best peers for it.
"""

import argparse
import bisect
import json
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from rayspec import SamplingParams
from rayspec.config.settings import DEFAULT_TARGET
from rayspec.tools.bench import runner
from rayspec.tools.figures import cpu_name
from rayspec.tools.variants import Transformers, parse_variants
from rayspec.tools.workload import read_prompts

BFLOAT16 = "rayspec, bfloat16: target.activations=bfloat16"
FLOAT32 = "rayspec, float32"
PLAIN = (
    "rayspec, bfloat16, plain: target.activations=bfloat16 speculation.length=0",
    "rayspec, float32, plain: speculation.length=0",
)


def decoding(answers, _):
    return sum(a.stats.generated_tokens - 1 for a in answers) / sum(
        a.stats.total_seconds - a.stats.first_token_seconds for a in answers
    )


def prefill(answers, _):
    return sum(a.stats.prompt_tokens for a in answers) / sum(a.stats.first_token_seconds for a in answers)


def throughput(answers, at_once):
    turns = [answers[first : first + at_once] for first in range(0, len(answers), at_once)]
    return sum(a.stats.generated_tokens for a in answers) / sum(max(a.stats.total_seconds for a in t) for t in turns)


@dataclass
class Measure:
    title: str
    rate: object  # gives tokens a second
    ours: tuple  # rayspec's variants
    max_tokens: int
    at_once: int = 1
    prompt_tokens: int | None = None
    reuses_prefixes: bool = False  # so that each engine prefills the prompts' common text only once


MEASURES = {
    "one": Measure("One request, decoding", decoding, (BFLOAT16, FLOAT32, *PLAIN), 64),
    "prompts": Measure("512-token prompts", prefill, (BFLOAT16, FLOAT32), 1, prompt_tokens=512),
    "many": Measure("16 requests, prompts included", throughput, (BFLOAT16, FLOAT32), 64, at_once=16),
    "long": Measure(
        "Decoding after 4,000 tokens", decoding, (BFLOAT16, FLOAT32), 32, prompt_tokens=4000, reuses_prefixes=True
    ),
}


def lengthened(chat, others, tokens, tokenizer):
    """Put so much of the other prompts before this one that it has `tokens` tokens in the chat template."""
    text = "\n".join(each[-1]["content"] for each in others)

    def with_context(characters):
        return [{"role": "user", "content": f"{text[:characters]}\n\nAnswer only this:\n{chat[-1]['content']}"}]

    def length(characters):
        return len(tokenizer.apply_chat_template(with_context(characters), add_generation_prompt=True)["input_ids"])

    return with_context(bisect.bisect_left(range(len(text)), tokens, key=length))


def run(measure, path, peers, repeats):
    """Each variant's tokens a second over all repeats, and then in each of them."""
    prompts = read_prompts(path, max(8, measure.at_once))
    if measure.prompt_tokens:
        tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
        others = read_prompts(path, None)
        others = [each for each in others if each not in prompts]
        prompts = [lengthened(each, others, measure.prompt_tokens, tokenizer) for each in prompts]
    variants = parse_variants([*measure.ours, *peers], {"target.kv_cache_tokens": 6144})
    if measure.at_once > 1 or measure.reuses_prefixes:  # which `generate` cannot do
        variants = [each for each in variants if not isinstance(each, Transformers)]
    params = SamplingParams(temperature=0, seed=0, max_tokens=measure.max_tokens)
    plan = runner.Plan(
        variants,
        prompts,
        [measure.at_once],
        params,
        repeats,
        together=True,
        address=None,
        reuses_prefixes=measure.reuses_prefixes,
    )
    rates = {}
    for measured in runner.run(plan):
        passes = [measured.answers[n : n + len(prompts)] for n in range(0, len(measured.answers), len(prompts))]
        rates[measured.variant.name] = [measure.rate(each, measure.at_once) for each in (measured.answers, *passes)]
    return rates


def report(folder):
    results = [json.loads(path.read_text()) for name in MEASURES if (path := folder / f"{name}.json").exists()]
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    for number, result in enumerate(results, 1):
        rates = dict(sorted(result["rates"].items(), key=lambda each: each[1]))
        peer = [name for name in rates if not name.startswith("rayspec")][-1]
        print(f"{result['title']}, on {result['cpu']}: tokens a second, and over those of {peer} (in each repeat)")
        for name, found in reversed(rates.items()):
            overall, *repeats = (f"{ours / theirs:.2f}" for ours, theirs in zip(found, rates[peer], strict=True))
            print(f"  {name:30}{found[0]:8.1f}{overall:>7} ({', '.join(repeats)})")
        axes = figure.add_subplot(2, 2, number)
        colours = ["tab:blue" if name.startswith("rayspec") else "tab:gray" for name in rates]
        axes.bar_label(axes.barh([*rates], [each[0] for each in rates.values()], color=colours), fmt="%.1f", padding=2)
        axes.set(title=result["title"], xlabel="tokens a second", xmargin=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / "speed.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", action="append", required=True)
    parser.add_argument("--only", action="append", choices=MEASURES)
    parser.add_argument("--repeats", type=int, default=2)
    asked = parser.parse_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    for name in asked.only or MEASURES:
        rates = run(MEASURES[name], asked.prompts, asked.peer, asked.repeats)
        result = {"title": MEASURES[name].title, "cpu": cpu_name(), "rates": rates}
        (asked.folder / f"{name}.json").write_text(json.dumps(result))
    report(asked.folder)
