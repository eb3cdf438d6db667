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
    targets, drafters = ranks * len(sites), sum(site.has_dedicated_drafter for site in sites) + len(outcomes[0].pool)
    row: Row = {"variant": variant, "replicas": len(sites), "target_devices": targets, "draft_devices": drafters}
    row["replicas_per_drafter"] = sum(bool(site.pool) for site in sites) / drafters if outcomes[0].pool else None
    figures = [_figures(outcome, targets + drafters) for outcome in outcomes]
    for key in figures[0]:
        values = [each[key] for each in figures]
        row |= {key: statistics.fmean(values), f"{key}_interval": half_width(values)}
    return row | {key: max(each[key] for each in figures) for key in ("longest_pause", "peak_swap_gb")}


def print_table(rows: list[Row], source: str, goal: Goal) -> None:
    print_rows(_COLUMNS, rows)
    print(f"Simulated: {source}.")
    limits = f"a P99 of {goal.first_token:g} s to the first token and {goal.token:g} s a token"
    if enough := [row for row in rows if goal.met_by(row)]:
        best = min(enough, key=lambda row: (_devices(row), row["token_p99"]))
        print(
            f"Fewest devices for {limits}: "
            + "{target_devices} target and {draft_devices} draft ({variant}).".format(**best)
        )
    else:
        print(f"No row reaches {limits}. Try more --replicas, or change --first-token or --per-token.")
    for replicas in dict.fromkeys(row["replicas"] for row in rows if (row["replicas_per_drafter"] or 0) > 1):
        print(_pool_advice([row for row in rows if row["replicas"] == replicas], goal))


def _pool_advice(rows: list[Row], goal: Goal) -> str:
    """Recommend a pool's size for one number of replicas: the most efficient of those that reach the goal, if any."""

    def best(some: list[Row]) -> Row:
        return max(some, key=lambda row: (goal.met_by(row), row["throughput_per_device"]))

    pool = best([row for row in rows if row["replicas_per_drafter"]])
    advice = "Best pool for {replicas} replicas: draft.replicas={draft_devices}, or 1 for {replicas_per_drafter:.3g}"
    advice = f"{advice.format(**pool)} ({pool['variant']})."
    if others := [row for row in rows if not row["draft_devices"]]:
        ratio = pool["throughput_per_device"] / (other := best(others))["throughput_per_device"]
        return f"{advice} For each device it is {ratio:.2f} times as fast as {other['variant']}."
    return advice


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, by_variant = Figure(figsize=(12, 3.6), layout="constrained"), defaultdict(list)
    for row in rows:
        by_variant[row["variant"]].append(row)
    panels = {
        "first_token_p99": "First token",
        "token_p99": "A token",
        "short_p99": "Short requests",
        "long_p99": "Long requests",
    }
    for axes, (key, title) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for number, (name, some) in enumerate(by_variant.items()):
            values, errors = [row[key] for row in some], [row[f"{key}_interval"] or 0 for row in some]
            if len(rows) == len(by_variant):
                axes.bar([number], values, yerr=errors, label=name)
                axes.set(xticks=[])
            else:
                axes.errorbar([*map(_devices, some)], values, errors, marker="o", label=name)
                axes.set(xlabel="devices", yscale="log")
        axes.set(title=f"{title}, P99", ylabel="seconds")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle("Simulated")
    save_plot(figure, path, FORMAT)


def _devices(row: Row) -> int:
    return int(row["target_devices"] + row["draft_devices"])


def _figures(outcome: Outcome, devices: int) -> dict[str, float]:
    timings, totals = outcome.timings, [site.executor.scheduler.totals for site in outcome.sites]
    seconds = max(each.finished for each in timings)
    throughput = sum(each.output for each in timings) / seconds
    return {
        "throughput": throughput,
        "throughput_per_device": throughput / devices,
        "first_token_p99": percentile([each.first_token - each.submitted for each in timings], 99),
        "token_p99": percentile([(each.finished - each.first_token) / max(1, each.output - 1) for each in timings], 99),
        **latency_figures([(each.output, each.finished - each.submitted) for each in timings]),
        "longest_pause": max(each.longest_pause for each in timings),
        "peak_swap_gb": max(each.peak_swap_bytes for each in totals) / 1e9,
        "draft_busy": sum(each.draft_seconds for each in totals) / (len(outcome.pool) or len(totals)) / seconds,
        "target_busy": statistics.fmean(each.verify_seconds for each in totals) / seconds,
    }
