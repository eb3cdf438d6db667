"""`rayspec bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from rayspec.cli import options
from rayspec.errors import ConfigError

_DEFAULT_VARIANTS = ["plain: speculation.length=0", "speculative"]


def bench(
    prompts: Annotated[Path, typer.Argument(help='JSON Lines, each with a "prompt" or "messages".')],
    variants: Annotated[
        list[str] | None,
        typer.Option(
            "--variant",
            help="'NAME: key=value ...', 'NAME: URL' or 'NAME: transformers'. Default: plain against speculative.",
        ),
    ] = None,
    concurrency: Annotated[str, typer.Option(help="Requests at once; several as 1,4,16.")] = "1",
    rate: Annotated[float | None, typer.Option(min=1e-6, help="Or random arrivals, this many a second.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use this many prompts, spread over categories.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="The seed of every request.")] = 0,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Always generate --max-tokens.")] = False,
    repeats: Annotated[int, typer.Option(min=1, help="Passes over the prompts.")] = 1,
    together: Annotated[bool, typer.Option("--together", help="Load all variants at once and alternate.")] = False,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
    profile: Annotated[Path | None, typer.Option(help="Write the measured costs here, for `simulate`.")] = None,
    config: options.ConfigFile = None,
    target: options.Target = None,
    draft: options.Draft = None,
    overrides: options.Overrides = None,
    address: options.Address = None,
    trace: options.Trace = None,
) -> None:
    """Compare the speed of several configurations, or of OpenAI-compatible servers."""
    from rayspec.actors.client.trace import TRACE_FORMAT, write_trace
    from rayspec.config.sampling_params import SamplingParams
    from rayspec.files.access import require_replaceable
    from rayspec.tools.bench import report, runner
    from rayspec.tools.simulation.profile import PROFILE_FORMAT
    from rayspec.tools.variants import Transformers, Variant, parse_variants
    from rayspec.tools.workload import read_prompts

    for path, mark in (output, report.FORMAT), (trace, TRACE_FORMAT), (profile, PROFILE_FORMAT):
        if path:
            require_replaceable(path, mark)
    if rate and concurrency != "1":
        raise ConfigError("Give either --rate or --concurrency.")
    conversations = read_prompts(prompts, limit)
    plan = runner.Plan(
        variants=parse_variants(variants or _DEFAULT_VARIANTS, options.settings_from(config, target, draft, overrides)),
        prompts=conversations,
        concurrencies=[len(conversations)] if rate else options.counts("--concurrency", concurrency),
        params=SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed, ignore_eos=ignore_eos),
        repeats=repeats,
        together=together,
        address=address,
        rate=rate,
    )
    if max(plan.concurrencies) > len(plan.prompts):
        raise ConfigError(f"{len(plan.prompts)} prompts cannot fill --concurrency {concurrency}. Give more prompts.")
    if max(plan.concurrencies) > 1 and any(isinstance(variant, Transformers) for variant in plan.variants):
        raise ConfigError("transformers' assisted generation answers one request at a time. Use --concurrency 1.")
    if profile and len({variant.host for variant in plan.variants if isinstance(variant, Variant)}) != 1:
        raise ConfigError("A profile describes one engine. Give variants that differ only under `speculation`.")
    measurements = runner.run(plan)
    summary = report.summarise(plan, measurements)
    report.print_table(summary)
    if output:
        output.write_text(json.dumps(summary, indent=2) + "\n")
    if trace:
        write_trace(
            trace, {f"{measured.variant.name} x {measured.concurrency}": measured.timeline for measured in measurements}
        )
    if profile:
        profile.write_text(report.profile(measurements).model_dump_json(indent=2) + "\n")
