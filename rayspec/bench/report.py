"""A benchmark's results as JSON and as a table."""

import platform
import re
import statistics
from pathlib import Path
from typing import Any

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from rayspec.bench.runner import Cell, Plan
from rayspec.version import __version__

FORMAT_VERSION = 1

_COLUMNS = (  # heading, key, scale, format
    ("variant", "variant", None, "{}"),
    ("at once", "concurrency", 1, "{}"),
    ("first token ms", "first_token_seconds", 1000, "{:.0f}"),
    ("ms a token", "seconds_per_token", 1000, "{:.1f}"),
    ("decode ratio", "decode_ratio", 1, "{:.2f}x"),
    ("tokens a second", "throughput", 1, "{:.1f}"),
    ("ratio", "throughput_ratio", 1, "{:.2f}x"),
    ("tokens a round", "tokens_per_round", 1, "{:.2f}"),
    ("acceptance", "acceptance", 100, "{:.0f}%"),
    ("draft busy", "draft_busy", 100, "{:.0f}%"),
    ("target busy", "target_busy", 100, "{:.0f}%"),
    ("same text", "same_text", 100, "{:.0f}%"),
)


def summarise(plan: Plan, cells: list[Cell]) -> dict[str, Any]:
    """Ratios and `same_text` compare with the first variant at the same concurrency."""
    firsts = {cell.concurrency: cell for cell in reversed(cells)}
    return {
        "format": "rayspec-bench",
        "version": FORMAT_VERSION,
        "rayspec": __version__,
        "cpu": _cpu(),
        "prompts": len(plan.prompts),
        "repeats": plan.repeats,
        "sampling": plan.params.model_dump(exclude_unset=True),
        "variants": {v.name: v.config.model_dump(exclude_unset=True) if v.config else v.url for v in plan.variants},
        "results": [_row(cell, firsts[cell.concurrency]) for cell in cells],
    }


def print_table(summary: dict[str, Any]) -> None:
    table = Table(*(heading for heading, *_ in _COLUMNS), box=box.MARKDOWN)
    for row in summary["results"]:
        table.add_row(
            *(
                "" if row[key] is None else form.format(row[key] * scale if scale else row[key])
                for _, key, scale, form in _COLUMNS
            )
        )
    console = Console(width=220, markup=False, highlight=False)
    console.print(table)
    console.print(f"{summary['prompts']} prompts x {summary['repeats']}; client on {summary['cpu']}")


def _row(cell: Cell, first: Cell) -> dict[str, Any]:
    stats = [answer.stats for answer in cell.answers]
    ours = cell.variant.config is not None
    return {
        "variant": cell.variant.name,
        "concurrency": cell.concurrency,
        "seconds": cell.seconds,
        "generated_tokens": sum(each.generated_tokens for each in stats),
        "first_token_seconds": statistics.median(each.first_token_seconds for each in stats),
        "seconds_per_token": _seconds_per_token(cell),
        "decode_ratio": _ratio(_seconds_per_token(first), _seconds_per_token(cell)),
        "throughput": _throughput(cell),
        "throughput_ratio": _ratio(_throughput(cell), _throughput(first)),
        "tokens_per_round": _ratio(
            sum(each.generated_tokens - 1 for each in stats), sum(each.rounds for each in stats)
        ),
        "acceptance": _ratio(sum(each.accepted_tokens for each in stats), sum(each.drafted_tokens for each in stats)),
        "draft_seconds": cell.draft_seconds if ours else None,
        "target_seconds": cell.target_seconds if ours else None,
        "draft_busy": cell.draft_seconds / cell.seconds if ours else None,
        "target_busy": cell.target_seconds / cell.seconds if ours else None,
        "same_text": statistics.mean(a.text == b.text for a, b in zip(cell.answers, first.answers, strict=True)),
    }


def _seconds_per_token(cell: Cell) -> float | None:
    stats = [answer.stats for answer in cell.answers]
    decoding = sum(each.total_seconds - each.first_token_seconds for each in stats)
    return _ratio(decoding, sum(each.generated_tokens - 1 for each in stats))


def _throughput(cell: Cell) -> float:
    return sum(answer.stats.generated_tokens for answer in cell.answers) / cell.seconds


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _cpu() -> str:
    info = Path("/proc/cpuinfo").read_text() if psutil.LINUX else ""
    name, family = (re.search(rf"^{key}\s*: (.*)", info, re.MULTILINE) for key in ("model name", "cpu family"))
    vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
    details = [f"family {family[1]}"] if family else []
    return ", ".join([name[1] if name else platform.processor(), *details, vectors, f"{psutil.cpu_count()} cores"])
