"""A benchmark's results as JSON and as a table."""

import statistics
from typing import Any

from rayspec.protocol.version import __version__
from rayspec.tools.bench.runner import Measurement, Plan
from rayspec.tools.estimates import half_width, latency_figures
from rayspec.tools.figures import cpu_name, print_rows
from rayspec.tools.simulation.profile import Profile, fit_profile
from rayspec.tools.variants import Server, Variant

FORMAT = "rayspec-bench"
FORMAT_VERSION = 1

_COLUMNS = (
    ("variant", "variant", "{}"),
    ("at once", "concurrency", "{}"),
    ("first token ms", "first_token_ms", "{:.0f}"),
    ("ms a token", "token_ms", "{:.1f}"),
    ("decode ratio", "decode_ratio", "{:.2f}x"),
    ("tokens a second", "throughput", "{:.1f}"),
    ("ratio", "throughput_ratio", "{:.2f}x"),
    ("tokens a round", "tokens_per_round", "{:.2f}"),
    ("acceptance", "acceptance", "{:.0%}"),
    ("foreseen", "ahead_hit_rate", "{:.0%}"),
    ("lossy: drafter wrote", "drafter_share", "{:.0%}"),
    ("draft s", "draft_seconds", "{:.1f}"),
    ("target s", "target_seconds", "{:.1f}"),
    ("draft busy", "draft_busy", "{:.0%}"),
    ("target busy", "target_busy", "{:.0%}"),
    ("short mean s", "short_mean", "{:.1f}"),
    ("short P99 s", "short_p99", "{:.1f}"),
    ("±", "short_p99_interval", "{:.1f}"),
    ("shorter half P99 s", "shorter_half_p99", "{:.1f}"),
    ("long P99 s", "long_p99", "{:.1f}"),
    ("±", "long_p99_interval", "{:.1f}"),
    ("longest pause s", "longest_pause", "{:.1f}"),
    ("peak swap GB", "peak_swap_gb", "{:.2f}"),
    ("same text", "same_text", "{:.0%}"),
)


def summarise(plan: Plan, measurements: list[Measurement]) -> dict[str, Any]:
    """Build the JSON report. Ratios and `same_text` compare with the first variant at the same concurrency."""
    firsts = {measured.concurrency: measured for measured in reversed(measurements)}
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "rayspec": __version__,
        "cpu": cpu_name(),
        "prompts": len(plan.prompts),
        "repeats": plan.repeats,
        "rate": plan.rate,
        "sampling": plan.params.model_dump(exclude_unset=True),
        "variants": {
            v.name: v.host if isinstance(v, Server) else v.config.model_dump(exclude_unset=True) for v in plan.variants
        },
        "results": [
            _row(measured, firsts[measured.concurrency]) | (_latencies(measured) if plan.rate else {})
            for measured in measurements
        ],
    }


def print_table(summary: dict[str, Any]) -> None:
    rows = [
        row | {"first_token_ms": 1000 * row["first_token_seconds"], "token_ms": _ratio(row["seconds_per_token"], 1e-3)}
        for row in summary["results"]
    ]
    print_rows(_COLUMNS, rows)
    print(f"{summary['prompts']} prompts x {summary['repeats']}; client on {summary['cpu']}")


def profile(measurements: list[Measurement]) -> Profile:
    topology = next(measured.topology for measured in measurements if measured.topology)
    timeline = [interval for measured in measurements for interval in measured.timeline]
    return fit_profile(timeline, topology.target, topology.draft, topology.draft_bundle is not None, cpu_name())


def _row(measured: Measurement, first: Measurement) -> dict[str, Any]:
    stats = [answer.stats for answer in measured.answers]
    ours = measured.variant.config if isinstance(measured.variant, Variant) else None
    device_seconds = measured.seconds * (ours.replicas + ours.prefill_replicas if ours else 1)
    return {
        "variant": measured.variant.name,
        "concurrency": measured.concurrency,
        "seconds": measured.seconds,
        "generated_tokens": sum(each.generated_tokens for each in stats),
        "first_token_seconds": statistics.median(each.first_token_seconds for each in stats),
        "seconds_per_token": _seconds_per_token(measured),
        "decode_ratio": _ratio(_seconds_per_token(first), _seconds_per_token(measured)),
        "throughput": _throughput(measured),
        "throughput_ratio": _ratio(_throughput(measured), _throughput(first)),
        "tokens_per_round": _ratio(
            sum(each.generated_tokens - 1 for each in stats), sum(each.rounds for each in stats)
        ),
        "acceptance": _ratio(sum(each.accepted_tokens for each in stats), sum(each.drafted_tokens for each in stats)),
        "ahead_hit_rate": _ratio(sum(each.ahead_hits for each in stats), sum(each.ahead_rounds for each in stats)),
        "drafter_share": _ratio(
            sum(each.drafter_tokens for each in stats), sum(each.generated_tokens for each in stats if each.steps)
        ),
        "lengths": [[each.prompt_tokens, each.generated_tokens] for each in stats],
        "draft_seconds": measured.busy_seconds("drafter") if ours else None,
        "target_seconds": measured.busy_seconds("target") if ours else None,
        "draft_busy": measured.busy_seconds("drafter") / device_seconds if ours else None,
        "target_busy": measured.busy_seconds("target") / device_seconds if ours else None,
        "same_text": statistics.mean(a.text == b.text for a, b in zip(measured.answers, first.answers, strict=True)),
    }


def _latencies(measured: Measurement) -> dict[str, Any]:
    """The latency figures of each turn, and their means over the turns."""
    turns = [
        latency_figures([(each.stats.generated_tokens, each.stats.total_seconds) for each in turn])
        for turn in measured.turns
    ]
    means = {key: statistics.fmean(each[key] for each in turns) for key in turns[0]}
    intervals = {f"{key}_interval": half_width([each[key] for each in turns]) for key in ("short_p99", "long_p99")}
    pauses = [each.longest_pause for each in measured.answers if each.longest_pause is not None]
    peaks = {"longest_pause": max(pauses, default=None), "peak_swap_gb": _ratio(measured.peak_swap_bytes, 1e9)}
    return means | intervals | peaks | {"turns": turns}


def _seconds_per_token(measured: Measurement) -> float | None:
    stats = [answer.stats for answer in measured.answers]
    decoding = sum(each.total_seconds - each.first_token_seconds for each in stats)
    return _ratio(decoding, sum(each.generated_tokens - 1 for each in stats))


def _throughput(measured: Measurement) -> float:
    return sum(answer.stats.generated_tokens for answer in measured.answers) / measured.seconds


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None
