"""`rayspec bench`."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from rayspec.cli import options
from rayspec.errors import ConfigError

_DEFAULT_VARIANTS = ["plain: speculation.policy=constant speculation.length=0", "speculative"]


def bench(
    prompts: Annotated[Path, typer.Argument(help='JSON Lines, each with a "prompt" or "messages".')],
    variants: Annotated[
        list[str] | None,
        typer.Option(
            "--variant",
            help="'NAME: key=value ...' or 'NAME: URL'. Can be repeated. Default: plain against speculative.",
        ),
    ] = None,
    concurrency: Annotated[str, typer.Option(help="Requests at once; several as 1,4,16.")] = "1",
    limit: Annotated[int | None, typer.Option(min=1, help="Use this many prompts, spread over categories.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="The seed of every request.")] = 0,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Always generate --max-tokens.")] = False,
    repeats: Annotated[int, typer.Option(min=1, help="Passes over the prompts.")] = 1,
    together: Annotated[bool, typer.Option("--together", help="Load all variants at once and alternate.")] = False,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
    config: options.ConfigFile = None,
    target: options.Target = None,
    draft: options.Draft = None,
    overrides: options.Overrides = None,
    address: options.Address = None,
) -> None:
    """Compare the speed of several configurations, or of OpenAI-compatible servers."""
    from rayspec.bench import report, runner
    from rayspec.bench.variants import parse_variants
    from rayspec.bench.workload import read_prompts
    from rayspec.params import SamplingParams

    if not re.fullmatch(r"[1-9]\d*(, *[1-9]\d*)*", concurrency):
        raise ConfigError(f"Cannot read --concurrency {concurrency}. Give positive numbers, like 4 or 1,4,16.")
    if output:
        _check_output(output)
    plan = runner.Plan(
        variants=parse_variants(variants or _DEFAULT_VARIANTS, options.settings_from(config, target, draft, overrides)),
        prompts=read_prompts(prompts, limit),
        concurrencies=list(dict.fromkeys(map(int, concurrency.split(",")))),
        params=SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed, ignore_eos=ignore_eos),
        repeats=repeats,
        together=together,
        address=address,
    )
    if max(plan.concurrencies) > len(plan.prompts):
        raise ConfigError(f"{len(plan.prompts)} prompts cannot fill --concurrency {concurrency}. Give more prompts.")
    summary = report.summarise(plan, runner.run(plan))
    report.print_table(summary)
    if output:
        output.write_text(json.dumps(summary, indent=2) + "\n")


def _check_output(path: Path) -> None:
    """Before the run, so that its results are not lost and no other file is."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}. Give a file in a folder that exists.")
    if path.is_file() and path.stat().st_size and b'"rayspec-bench"' not in path.read_bytes()[:100]:
        raise ConfigError(f"{path} exists and is not a benchmark's output. Choose another name.")
