"""Races OpenAI-compatible servers that have one model in one kind of weights. The servers take turns.

Usage: python benchmarks/peers.py PROMPTS.jsonl FOLDER --weights NAME --server 'NAME: URL' ... [--only MEASURE ...]

Our server must be named rayspec. A peer that is far behind the best peer in the first repeat is left out of the others.
Each measure's results go to FOLDER as it ends, and the table and the chart cover all that are there. So the measures
and the weights can be run one by one, each with the peers' best settings for it. A peer can take part with several
settings, as in 'llama.cpp, drafting: URL'. The chart then shows its best.
"""

import argparse
import bisect
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure
from transformers import AutoTokenizer

from rayspec import SamplingParams
from rayspec.config.settings import DEFAULT_TARGET
from rayspec.tools.bench import runner
from rayspec.tools.figures import cpu_name
from rayspec.tools.variants import parse_variants
from rayspec.tools.workload import read_prompts

OURS = "rayspec"
CHART_WEIGHTS = {"Q4_0": "4 bits (Q4_0)", "16-bit": "16 bits"}
CHART_MEASURES = ("one", "prompts", "many")
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string"},
        "difficulty": {"enum": ["easy", "medium", "hard"]},
        "steps": {"type": "array", "items": {"type": "string"}, "minItems": 3},
        "answer": {"type": "string"},
    },
    "required": ["topic", "difficulty", "steps", "answer"],
    "additionalProperties": False,
}
CLOSE_BEHIND = 0.9  # A peer goes on to the later repeats if it has this share of the best peer's rate.


def decoding(answers):
    num_tokens = sum(answer.stats.generated_tokens - 1 for answer in answers)
    return num_tokens / sum(answer.stats.total_seconds - answer.stats.first_token_seconds for answer in answers)


def prefill(answers):
    num_tokens = sum(answer.stats.prompt_tokens for answer in answers)
    return num_tokens / sum(answer.stats.first_token_seconds for answer in answers)


def throughput(answers):
    """The requests all start at once, and the time includes their prompts."""
    num_tokens = sum(answer.stats.generated_tokens for answer in answers)
    return num_tokens / max(answer.stats.total_seconds for answer in answers)


@dataclass
class Measure:
    title: str
    rate: Callable  # It gives the tokens a second of one repeat's answers.
    num_prompts: int
    max_tokens: int
    at_once: int = 1
    prompt_tokens: int | None = None
    reuses_prefixes: bool = False  # Each engine then prefills the prompts' common text only once.
    sampling: dict = field(default_factory=dict)  # Without these settings, decoding is greedy.


MEASURES = {
    "one": Measure("One request, decoding", decoding, num_prompts=8, max_tokens=64),
    "sampled": Measure(
        "One request at a temperature of 0.8", decoding, num_prompts=8, max_tokens=64, sampling={"temperature": 0.8}
    ),
    "schema": Measure(
        "One request with a JSON schema",
        decoding,
        num_prompts=8,
        max_tokens=64,
        sampling={"structured_outputs": {"json": SCHEMA}},
    ),
    "prompts": Measure("512-token prompts", prefill, num_prompts=2, max_tokens=1, prompt_tokens=512),
    "many": Measure("16 requests at once", throughput, num_prompts=16, max_tokens=64, at_once=16),
    "long": Measure(
        "Decoding after 4,000 tokens", decoding, num_prompts=8, max_tokens=64, prompt_tokens=4000, reuses_prefixes=True
    ),
    "long-prompt": Measure("A 4,000-token prompt", prefill, num_prompts=1, max_tokens=1, prompt_tokens=4000),
}


def lengthened(chat, others, tokens, tokenizer):
    """Put so much of the other prompts before this one that it has `tokens` tokens in the chat template."""
    text = "\n".join(each[-1]["content"] for each in others)

    def with_context(characters):
        return [{"role": "user", "content": f"{text[:characters]}\n\nAnswer only this:\n{chat[-1]['content']}"}]

    def length(characters):
        return len(tokenizer.apply_chat_template(with_context(characters), add_generation_prompt=True)["input_ids"])

    return with_context(bisect.bisect_left(range(len(text)), tokens, key=length))


def lengthened_prompts(prompts, path, tokens, tokenizer_name):
    """Lengthen some prompts of a file with the file's other prompts."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    others = [each for each in read_prompts(path, None) if each not in prompts]
    return [lengthened(each, others, tokens, tokenizer) for each in prompts]


def prompts_of(measure, path, tokenizer_name):
    prompts = read_prompts(path, measure.num_prompts)
    if not measure.prompt_tokens:
        return prompts
    return lengthened_prompts(prompts, path, measure.prompt_tokens, tokenizer_name)


def run_once(measure, prompts, servers):
    """Return each server's tokens a second."""
    plan = runner.Plan(
        variants=servers,
        prompts=prompts,
        concurrencies=[measure.at_once],
        params=SamplingParams(**{"temperature": 0, "seed": 0, "max_tokens": measure.max_tokens} | measure.sampling),
        repeats=1,
        together=True,
        address=None,
        reuses_prefixes=measure.reuses_prefixes,
    )
    return {measured.variant.name: measure.rate(measured.answers) for measured in runner.run(plan)}


def race(measure, prompts, servers, repeats):
    """Return each server's tokens a second, in each repeat that it took part in."""
    rates = {name: [rate] for name, rate in run_once(measure, prompts, servers).items()}
    least_rate = CLOSE_BEHIND * max(first for name, (first,) in rates.items() if name != OURS)
    finalists = [server for server in servers if server.name == OURS or rates[server.name][0] >= least_rate]

    for _ in range(repeats - 1):
        finalists.reverse()
        for name, rate in run_once(measure, prompts, finalists).items():
            rates[name].append(rate)
    return rates


def mean_rates(result):
    """Return each server's mean over the repeats, slowest first."""
    means = {name: sum(rates) / len(rates) for name, rates in result["rates"].items()}
    return dict(sorted(means.items(), key=lambda entry: entry[1]))


def best_of_each_engine(result):
    """Return each engine's mean with its best setting, slowest first."""
    best = {}
    for name, mean in reversed(mean_rates(result).items()):
        engine, _, _ = name.partition(",")
        best.setdefault(engine, mean)
    return dict(reversed(best.items()))


def print_result(result):
    means = mean_rates(result)
    best_peer = [name for name in means if name != OURS][-1]
    title = MEASURES[result["measure"]].title
    print(f"{result['weights']}: {title}, on {result['cpu']}. Tokens a second, and over {best_peer}'s (in each repeat)")
    for name, mean in reversed(means.items()):
        pairs = zip(result["rates"][name], result["rates"][best_peer], strict=False)
        ratios = ", ".join(f"{own / peers:.2f}" for own, peers in pairs)
        print(f"  {name:30}{mean:8.1f}{mean / means[best_peer]:7.2f} ({ratios})")


def draw_chart(results, path):
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    rows = figure.subfigures(len(CHART_WEIGHTS))
    for row, (weights, heading) in zip(rows, CHART_WEIGHTS.items(), strict=True):
        row.suptitle(heading, x=0.01, ha="left", fontweight="bold")
        for axes, measure in zip(row.subplots(1, len(CHART_MEASURES)), CHART_MEASURES, strict=True):
            means = {}
            if (weights, measure) in results:
                means = best_of_each_engine(results[weights, measure])
            colours = ["tab:blue" if name == OURS else "tab:gray" for name in means]
            axes.bar_label(axes.barh([*means], [*means.values()], color=colours), fmt="%.0f", padding=2)
            axes.set(title=MEASURES[measure].title, xlabel="tokens a second", xmargin=0.18)
            axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", required=True, help=f"The chart shows {' and '.join(CHART_WEIGHTS)}.")
    parser.add_argument("--server", action="append", required=True)
    parser.add_argument("--only", action="append", choices=MEASURES)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--tokenizer", default=DEFAULT_TARGET, help="It counts the tokens of lengthened prompts.")
    asked = parser.parse_args()

    asked.folder.mkdir(parents=True, exist_ok=True)
    for name in asked.only or MEASURES:
        prompts = prompts_of(MEASURES[name], asked.prompts, asked.tokenizer)
        rates = race(MEASURES[name], prompts, parse_variants(asked.server, {}), asked.repeats)
        result = {"weights": asked.weights, "measure": name, "cpu": cpu_name(), "rates": rates}
        (asked.folder / f"{asked.weights}-{name}.json").write_text(json.dumps(result))

    results = {}
    for path in sorted(asked.folder.glob("*.json")):
        result = json.loads(path.read_text())
        results[result["weights"], result["measure"]] = result
        print_result(result)
    draw_chart(results, asked.folder / "speed.png")


if __name__ == "__main__":
    main()
