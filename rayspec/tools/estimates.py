"""Percentiles and confidence intervals."""

import math
import statistics
from collections.abc import Sequence

import numpy

# These are the factors of Student's t for a 95% interval, for 1 to 9 degrees of freedom.
_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)


def percentile(values: Sequence[float], percent: float) -> float:
    return float(numpy.percentile(values, percent))


def half_width(values: Sequence[float]) -> float | None:
    """Return half the width of the mean's 95% confidence interval, or None with fewer than two values."""
    freedom = len(values) - 1
    if freedom < 1:
        return None
    factor = 1.96 + 2.7 / freedom
    if freedom <= len(_STUDENT_95):
        factor = _STUDENT_95[freedom - 1]
    return factor * statistics.stdev(values) / math.sqrt(len(values))


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a proportion, which stays valid near 0 and 1."""
    z = 1.96
    share = successes / trials
    centre = share + z**2 / (2 * trials)
    spread = z * math.sqrt(share * (1 - share) / trials + z**2 / (4 * trials**2))
    scale = 1 + z**2 / trials
    low = (centre - spread) / scale
    high = (centre + spread) / scale
    return max(0.0, low), min(1.0, high)


def latency_figures(answers: Sequence[tuple[int, float]]) -> dict[str, float]:
    """Summarise the latency of short and long answers, from each answer's length and latency.

    The short answers are the shortest quarter, and the long answers are the longest tenth.
    """
    quarter, median, ninetieth = (percentile([length for length, _ in answers], percent) for percent in (25, 50, 90))
    short = [seconds for length, seconds in answers if length <= quarter]
    return {
        "short_mean": statistics.fmean(short),
        "short_p99": percentile(short, 99),
        "shorter_half_p99": percentile([seconds for length, seconds in answers if length <= median], 99),
        "long_p99": percentile([seconds for length, seconds in answers if length >= ninetieth], 99),
    }
