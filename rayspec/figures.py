"""Statistics, tables and plots for the commands that report measurements."""

import math
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from rayspec.errors import ConfigError
from rayspec.files import require_replaceable

_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # by degrees of freedom, from 1


def percentile(values: Sequence[float], percent: float) -> float:
    return float(numpy.percentile(values, percent))


def half_width(values: Sequence[float]) -> float | None:
    """Of the 95% confidence interval of the mean."""
    freedom = len(values) - 1
    if freedom < 1:
        return None
    factor = _STUDENT_95[freedom - 1] if freedom <= len(_STUDENT_95) else 1.96 + 2.7 / freedom
    return factor * statistics.stdev(values) / math.sqrt(len(values))


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a proportion. It holds near zero too."""
    z, share = 1.96, successes / trials
    centre, spread = share + z**2 / (2 * trials), z * math.sqrt(share * (1 - share) / trials + z**2 / (4 * trials**2))
    low, high = ((centre + sign * spread) / (1 + z**2 / trials) for sign in (-1, 1))
    return max(0.0, low), min(1.0, high)


def latency_figures(answers: Sequence[tuple[int, float]]) -> dict[str, float]:
    """From each answer's length and latency. Short ones are the shortest quarter, and long ones the longest tenth."""
    quarter, median, ninetieth = (percentile([length for length, _ in answers], percent) for percent in (25, 50, 90))
    short = [seconds for length, seconds in answers if length <= quarter]
    return {
        "short_mean": statistics.fmean(short),
        "short_p99": percentile(short, 99),
        "shorter_half_p99": percentile([seconds for length, seconds in answers if length <= median], 99),
        "long_p99": percentile([seconds for length, seconds in answers if length >= ninetieth], 99),
    }


def print_rows(columns: Sequence[tuple[str, str, str]], rows: Sequence[Mapping[str, Any]]) -> None:
    """A Markdown table. A column is a heading, a key and a format; one with no value in any row is left out."""
    shown = [column for column in columns if any(row.get(column[1]) is not None for row in rows)]
    table = Table(*(heading for heading, *_ in shown), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*("" if row.get(key) is None else form.format(row[key]) for _, key, form in shown))
    Console(width=400, markup=False, highlight=False).print(table)


def require_plot_path(path: Path, mark: str) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"Cannot plot to {path}. Give a name that ends in .png or .svg.")
    require_replaceable(path, mark)


def save_plot(figure: Any, path: Path, mark: str) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=110, metadata={"Title": mark})


def cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text() if psutil.LINUX else ""
    name, family = (re.search(rf"^{key}\s*: (.*)", info, re.MULTILINE) for key in ("model name", "cpu family"))
    vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
    details = [f"family {family[1]}"] if family else []
    return ", ".join([name[1] if name else platform.processor(), *details, vectors, f"{psutil.cpu_count()} cores"])
