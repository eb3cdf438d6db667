"""A benchmark's results as JSON and as a table."""

import statistics
from typing import Any

from rayspec.protocol.version import __version__
from rayspec.tools.bench.runner import Measurement, Plan
from rayspec.tools.estimates import half_width, latency_figures
from rayspec.tools.figures import cpu_name, print_rows
from rayspec.tools.simulation.profile import Profile, fit_profile
from rayspec.tools.variants import Contender, Server, Variant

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
    results = []
    for measured in measurements:
        row = _row(measured, first=firsts[measured.concurrency])
        if plan.rate:
            row |= _latencies(measured)
        results.append(row)

    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "rayspec": __version__,
        "cpu": cpu_name(),
        "prompts": len(plan.prompts),
        "repeats": plan.repeats,
        "rate": plan.rate,
        "sampling": plan.params.model_dump(exclude_unset=True),
        "variants": {variant.name: _description(variant) for variant in plan.variants},
        "results": results,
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


def _description(variant: Contender) -> object:
    if isinstance(variant, Server):
        return variant.host
    return variant.config.model_dump(exclude_unset=True)


def _row(measured: Measurement, first: Measurement) -> dict[str, Any]:
    all_stats = [answer.stats for answer in measured.answers]
    guided_tokens = sum(stats.generated_tokens for stats in all_stats if stats.steps)
    same_texts = [ours.text == theirs.text for ours, theirs in zip(measured.answers, first.answers, strict=True)]
    return {
        "variant": measured.variant.name,
        "concurrency": measured.concurrency,
        "seconds": measured.seconds,
        "generated_tokens": _total(measured, "generated_tokens"),
        "first_token_seconds": statistics.median(stats.first_token_seconds for stats in all_stats),
        "seconds_per_token": _seconds_per_token(measured),
        "decode_ratio": _ratio(_seconds_per_token(first), _seconds_per_token(measured)),
        "throughput": _throughput(measured),
        "throughput_ratio": _ratio(_throughput(measured), _throughput(first)),
        "tokens_per_round": _ratio(_num_decoded_tokens(measured), _total(measured, "rounds")),
        "acceptance": _ratio(_total(measured, "accepted_tokens"), _total(measured, "drafted_tokens")),
        "ahead_hit_rate": _ratio(_total(measured, "ahead_hits"), _total(measured, "ahead_rounds")),
        "drafter_share": _ratio(_total(measured, "drafter_tokens"), guided_tokens),
        "lengths": [[stats.prompt_tokens, stats.generated_tokens] for stats in all_stats],
        **_busy_times(measured),
        "same_text": statistics.mean(same_texts),
    }


def _busy_times(measured: Measurement) -> dict[str, float | None]:
    """Return how long the models worked, and their shares of the time. These are known only for our own engines."""
    if not isinstance(measured.variant, Variant):
        return dict.fromkeys(["draft_seconds", "target_seconds", "draft_busy", "target_busy"])

    config = measured.variant.config
    replica_seconds = measured.seconds * (config.replicas + config.prefill_replicas)
    draft_seconds = measured.busy_seconds("drafter")
    target_seconds = measured.busy_seconds("target")
    return {
        "draft_seconds": draft_seconds,
        "target_seconds": target_seconds,
        "draft_busy": draft_seconds / replica_seconds,
        "target_busy": target_seconds / replica_seconds,
    }


def _latencies(measured: Measurement) -> dict[str, Any]:
    """Return the latency figures of each turn, and their means over the turns."""
    turns = []
    for answers in measured.turns:
        lengths_and_seconds = [(answer.stats.generated_tokens, answer.stats.total_seconds) for answer in answers]
        turns.append(latency_figures(lengths_and_seconds))

    row: dict[str, Any] = {key: statistics.fmean(turn[key] for turn in turns) for key in turns[0]}
    for key in "short_p99", "long_p99":
        row[f"{key}_interval"] = half_width([turn[key] for turn in turns])

    pauses = [answer.longest_pause for answer in measured.answers if answer.longest_pause is not None]
    row["longest_pause"] = max(pauses, default=None)
    row["peak_swap_gb"] = _ratio(measured.peak_swap_bytes, 1e9)
    row["turns"] = turns
    return row


def _total(measured: Measurement, field: str) -> Any:
    """Sum a field of `Stats` over the answers."""
    return sum(getattr(answer.stats, field) for answer in measured.answers)


def _num_decoded_tokens(measured: Measurement) -> int:
    """Count the tokens after each answer's first token, which comes from the prefill."""
    return _total(measured, "generated_tokens") - len(measured.answers)


def _seconds_per_token(measured: Measurement) -> float | None:
    decoding_seconds = _total(measured, "total_seconds") - _total(measured, "first_token_seconds")
    return _ratio(decoding_seconds, _num_decoded_tokens(measured))


def _throughput(measured: Measurement) -> float:
    return _total(measured, "generated_tokens") / measured.seconds


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    if numerator is None or not denominator:
        return None
    return numerator / denominator
