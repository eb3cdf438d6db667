"""`rayspec generate`."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rayspec.cli import options

if TYPE_CHECKING:
    from rayspec.frontend.outputs import Output
    from rayspec.protocol import Stats


def generate(
    prompts: Annotated[list[str], typer.Argument(metavar="PROMPT...", help="One or more prompts.")],
    max_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Default: a random one, which is reported.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a prompt.")] = False,
    lora: Annotated[str | None, typer.Option(metavar="NAME", help="One of the adapters under `lora`.")] = None,
    config: options.ConfigFile = None,
    target: options.Target = None,
    draft: options.Draft = None,
    overrides: options.Overrides = None,
    address: options.Address = None,
    trace: options.Trace = None,
) -> None:
    """Answer prompts. A single answer is streamed."""
    from rayspec.config.sampling_params import SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed, lora=lora)
    settings = options.settings_from(config, target, draft, overrides, trace)
    inputs: list[Any] = list(prompts)
    if not raw:
        inputs = [[{"role": "user", "content": prompt}] for prompt in prompts]

    from rayspec.engine import Engine

    with Engine(address=address, **settings) as engine:
        outputs: Iterable[Output]
        if len(inputs) == 1 and not as_json:
            outputs = engine.stream(inputs[0], params)
        else:
            outputs = engine.generate(inputs, params)

        for output in outputs:
            if as_json:
                _print_json(output)
            else:
                _print_text(output, shows_seed=temperature > 0)


def _print_text(output: "Output", shows_seed: bool) -> None:
    """Print a piece of an answer. After the last piece, print a summary to standard error."""
    if output.stats is None:
        print(output.text, end="", flush=True)
        return
    print(output.text, flush=True)

    summary = _summary(output.stats)
    if shows_seed:
        summary += f", seed {output.seed}"
    print(summary, file=sys.stderr)


def _print_json(output: "Output") -> None:
    assert output.stats is not None
    names = ["text", "token_ids", "finish_reason", "seed", "fingerprint"]
    if output.lossy:
        names.append("lossy")
    fields = {name: getattr(output, name) for name in names}
    fields["stats"] = _as_dict(output.stats)
    print(json.dumps(fields), flush=True)


def _as_dict(stats: "Stats") -> dict[str, float]:
    derived = ("acceptance", "tokens_per_round", "tokens_per_second")
    return dataclasses.asdict(stats) | {name: getattr(stats, name) for name in derived}


def _summary(stats: "Stats") -> str:
    if stats.steps:
        return (
            f"{stats.generated_tokens} tokens, {stats.tokens_per_second:.1f} tokens a second; "
            f"lossy: the drafter wrote {stats.drafter_tokens} of them"
        )

    summary = (
        f"{stats.generated_tokens} tokens, {stats.tokens_per_second:.1f} tokens a second, "
        f"acceptance {stats.acceptance:.0%} ({stats.accepted_tokens} of {stats.drafted_tokens} drafted), "
        f"{stats.tokens_per_round:.2f} tokens a round, "
        f"draft {stats.draft_seconds:.1f} s, target {stats.target_seconds:.1f} s"
    )
    if stats.ahead_rounds:
        summary += f", {stats.ahead_hits / stats.ahead_rounds:.0%} of outcomes foreseen"
    return summary
