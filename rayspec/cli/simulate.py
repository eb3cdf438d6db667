"""`rayspec simulate`."""

import dataclasses
import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from rayspec.cli import options
from rayspec.errors import ConfigError

_DEFAULT_VARIANTS = [
    "plain: draft.model=none",
    "colocated: draft.placement=colocated",
    "dedicated: draft.placement=dedicated",
]
# This variant is a default too, if the settings have several replicas or a pool.
_POOL_VARIANT = "pool: draft.placement=pool"


def simulate(
    traffic: Annotated[Path, typer.Argument(help="A CSV file of arrival times, prompt lengths and answer lengths.")],
    profile: Annotated[Path | None, typer.Option(help="Costs measured by `rayspec bench --profile`.")] = None,
    gpu: Annotated[str | None, typer.Option(help="Or estimate them for a GPU, such as L40 or H100.")] = None,
    acceptance: Annotated[float | None, typer.Option(min=0.01, max=0.99, help="With --gpu. Default: 0.75.")] = None,
    variants: Annotated[
        list[str] | None, typer.Option("--variant", help="'NAME: key=value ...'. Can be repeated.")
    ] = None,
    replicas: Annotated[str | None, typer.Option(help="Counts to try, as 1,2,4. Default: the setting.")] = None,
    speed: Annotated[float, typer.Option(min=1e-6, help="Play the trace this many times as fast.")] = 1.0,
    concurrency: Annotated[int | None, typer.Option(min=1, help="A closed loop, in place of the times.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use the first requests only.")] = None,
    correlation: Annotated[float, typer.Option(min=0, max=1, help="Of predicted and true log lengths.")] = 0.0,
    seeds: Annotated[int, typer.Option(min=1, help="Runs to average; two or more give intervals.")] = 1,
    first_token: Annotated[float, typer.Option(help="The P99 to reach for the first token, in seconds.")] = 5.0,
    per_token: Annotated[float, typer.Option(help="The P99 to reach for a token, in seconds.")] = 0.1,
    plot: Annotated[Path | None, typer.Option(help="Draw latency against devices here, as PNG or SVG.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write the rows here as JSON.")] = None,
    config: options.ConfigFile = None,
    target: options.Target = None,
    draft: options.Draft = None,
    overrides: options.Overrides = None,
    trace: options.Trace = None,
) -> None:
    """Find how many draft and target devices some traffic needs, without running a model."""
    from rayspec.actors.client.trace import TRACE_FORMAT, write_trace
    from rayspec.config.settings import build_config
    from rayspec.files.access import require_replaceable
    from rayspec.tools.figures import require_plot_path
    from rayspec.tools.simulation import hardware, report
    from rayspec.tools.simulation.experiment import Load, run_experiment, sizes_of
    from rayspec.tools.simulation.profile import read_profile
    from rayspec.tools.simulation.traffic import read_traffic
    from rayspec.tools.variants import engine_variants

    has_one_source_of_costs = bool(profile) != bool(gpu)
    if not has_one_source_of_costs or (profile and acceptance) or (concurrency and speed != 1):
        raise ConfigError("Give either --profile, or --gpu with its --acceptance; and either --speed or --concurrency.")
    for path, mark in (output, report.FORMAT), (trace, TRACE_FORMAT):
        if path:
            require_replaceable(path, mark)
    if plot:
        require_plot_path(plot, report.FORMAT)

    arrivals = [dataclasses.replace(arrival, time=arrival.time / speed) for arrival in read_traffic(traffic, limit)]
    load = Load(arrivals, concurrency, correlation)
    hardware_for: hardware.HardwareFor
    if profile:
        hardware_for = partial(hardware.measured, read_profile(profile))
    else:
        hardware_for = partial(hardware.estimated, str(gpu), acceptance or 0.75)

    # The settings are checked with the largest number of replicas.
    overrides = list(overrides or [])
    counts = None
    if replicas:
        counts = options.counts("--replicas", replicas)
        overrides += [f"replicas={max(counts)}", "autoscaling=null"]
    settings = options.settings_from(config, target, draft, overrides)
    chosen = engine_variants(variants or _DEFAULT_VARIANTS, settings)
    if not variants:
        common = build_config(settings)
        if common.has_draft_model and (common.replicas > 1 or common.draft.pooled):
            chosen += engine_variants([_POOL_VARIANT], settings)

    rows = []
    timelines: dict[str, Any] = {}
    for variant in chosen:
        for name, sized in sizes_of(variant, counts):
            print(f"Simulating {name} x {sized.replicas}", file=sys.stderr)
            machine = hardware_for(sized)
            outcomes = []
            for seed in range(seeds):
                is_traced = trace is not None and seed == 0
                outcomes.append(run_experiment(sized, machine, load, seed, is_traced))
            rows.append(report.row_of(name, machine.profile.ranks, outcomes))
            for site in outcomes[0].sites:
                timelines[f"{name} x {sized.replicas}, replica {site.replica.id}"] = site.executor.timeline or []

    report.print_table(rows, machine.profile.source, report.Goal(first_token, per_token))
    if output:
        output.write_text(json.dumps({"format": report.FORMAT, "version": 1, "results": rows}, indent=2) + "\n")
    if plot:
        report.plot(rows, plot)
    if trace:
        write_trace(trace, timelines)
