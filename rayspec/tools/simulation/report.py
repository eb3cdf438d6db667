"""A simulation's results as rows, a table, an answer and a plot."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayspec.tools.estimates import half_width, latency_figures, percentile
from rayspec.tools.figures import print_rows, save_plot
from rayspec.tools.simulation.experiment import Outcome

FORMAT = "rayspec-simulation"

Row = dict[str, Any]

_COLUMNS = (
    ("variant", "variant", "{}"),
    ("replicas", "replicas", "{}"),
    ("target devices", "target_devices", "{}"),
    ("draft devices", "draft_devices", "{}"),
    ("tokens a second", "throughput", "{:.1f}"),
    ("a device", "throughput_per_device", "{:.1f}"),
    ("first token P99 s", "first_token_p99", "{:.2f}"),
    ("a token P99 s", "token_p99", "{:.3f}"),
    ("short P99 s", "short_p99", "{:.1f}"),
    ("±", "short_p99_interval", "{:.1f}"),
    ("long P99 s", "long_p99", "{:.1f}"),
    ("±", "long_p99_interval", "{:.1f}"),
    ("longest pause s", "longest_pause", "{:.1f}"),
    ("peak swap GB", "peak_swap_gb", "{:.1f}"),
    ("draft busy", "draft_busy", "{:.0%}"),
    ("target busy", "target_busy", "{:.0%}"),
)


@dataclass(slots=True, frozen=True)
class Goal:
    """The P99 latencies to reach, in seconds: to the first token, and for each later token."""

    first_token: float
    token: float

    def met_by(self, row: Row) -> bool:
        return bool(row["first_token_p99"] <= self.first_token and row["token_p99"] <= self.token)


def row_of(variant: str, ranks: int, outcomes: list[Outcome]) -> Row:
    """Summarise a variant as means over the seeds, each with the half width of its 95% confidence interval.

    The longest pause and the peak of swap space, which is one replica's, are the largest of any seed.
    """
    sites = outcomes[0].sites
    targets = ranks * len(sites)
    drafters = sum(site.has_dedicated_drafter for site in sites) + len(outcomes[0].pool)
    row: Row = {"variant": variant, "replicas": len(sites), "target_devices": targets, "draft_devices": drafters}
    row["replicas_per_drafter"] = None
    if outcomes[0].pool:
        row["replicas_per_drafter"] = sum(site.pool is not None for site in sites) / drafters

    figures_by_seed = [_figures(outcome, targets + drafters) for outcome in outcomes]
    for key in figures_by_seed[0]:
        values = [figures[key] for figures in figures_by_seed]
        is_peak = key in ("longest_pause", "peak_swap_gb")
        row[key] = max(values) if is_peak else statistics.fmean(values)
        row[f"{key}_interval"] = half_width(values)
    return row


def print_table(rows: list[Row], source: str, goal: Goal) -> None:
    print_rows(_COLUMNS, rows)
    print(f"Simulated: {source}.")

    limits = f"a P99 of {goal.first_token:g} s to the first token and {goal.token:g} s a token"
    sufficient = [row for row in rows if goal.met_by(row)]
    if sufficient:
        best = min(sufficient, key=lambda row: (_devices(row), row["token_p99"]))
        devices = f"{best['target_devices']} target and {best['draft_devices']} draft"
        print(f"Fewest devices for {limits}: {devices} ({best['variant']}).")
    else:
        print(f"No row reaches {limits}. Try more --replicas, or change --first-token or --per-token.")

    shared_pools = [row for row in rows if (row["replicas_per_drafter"] or 0) > 1]
    for replicas in dict.fromkeys(row["replicas"] for row in shared_pools):
        print(_pool_advice([row for row in rows if row["replicas"] == replicas], goal))


def _pool_advice(rows: list[Row], goal: Goal) -> str:
    """Recommend the most efficient pool for one number of replicas. A pool that reaches the goal comes first."""

    def merit(row: Row) -> tuple[bool, float]:
        return goal.met_by(row), row["throughput_per_device"]

    pool = max((row for row in rows if row["replicas_per_drafter"]), key=merit)
    size = f"draft.replicas={pool['draft_devices']}, or 1 for {pool['replicas_per_drafter']:.3g}"
    advice = f"Best pool for {pool['replicas']} replicas: {size} ({pool['variant']})."

    rival = max((row for row in rows if not row["draft_devices"]), key=merit, default=None)
    if rival is None:
        return advice
    ratio = pool["throughput_per_device"] / rival["throughput_per_device"]
    return f"{advice} For each device it is {ratio:.2f} times as fast as {rival['variant']}."


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    by_variant = defaultdict(list)
    for row in rows:
        by_variant[row["variant"]].append(row)
    panels = {
        "first_token_p99": "First token",
        "token_p99": "A token",
        "short_p99": "Short requests",
        "long_p99": "Long requests",
    }
    for axes, (key, title) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for number, (name, variant_rows) in enumerate(by_variant.items()):
            values = [row[key] for row in variant_rows]
            errors = [row[f"{key}_interval"] or 0 for row in variant_rows]
            if len(rows) == len(by_variant):
                axes.bar([number], values, yerr=errors, label=name)
                axes.set(xticks=[])
            else:
                axes.errorbar([_devices(row) for row in variant_rows], values, errors, marker="o", label=name)
                axes.set(xlabel="devices", yscale="log")
        axes.set(title=f"{title}, P99", ylabel="seconds")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle("Simulated")
    save_plot(figure, path, FORMAT)


def _devices(row: Row) -> int:
    return int(row["target_devices"] + row["draft_devices"])


def _figures(outcome: Outcome, devices: int) -> dict[str, float]:
    timings = outcome.timings
    totals = [site.executor.scheduler.totals for site in outcome.sites]
    seconds = max(timing.finished for timing in timings)
    throughput = sum(timing.output for timing in timings) / seconds

    first_token_seconds = [timing.first_token - timing.submitted for timing in timings]
    token_seconds = [(timing.finished - timing.first_token) / max(1, timing.output - 1) for timing in timings]
    latencies = [(timing.output, timing.finished - timing.submitted) for timing in timings]
    num_drafters = len(outcome.pool) or len(totals)
    return {
        "throughput": throughput,
        "throughput_per_device": throughput / devices,
        "first_token_p99": percentile(first_token_seconds, 99),
        "token_p99": percentile(token_seconds, 99),
        **latency_figures(latencies),
        "longest_pause": max(timing.longest_pause for timing in timings),
        "peak_swap_gb": max(total.peak_swap_bytes for total in totals) / 1e9,
        "draft_busy": sum(total.draft_seconds for total in totals) / num_drafters / seconds,
        "target_busy": statistics.fmean(total.verify_seconds for total in totals) / seconds,
    }
