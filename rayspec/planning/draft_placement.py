"""Compares the places where a draft model can run, by the cost model alone."""

import dataclasses
import math
import statistics

from rayspec.protocol import PassCost
from rayspec.speculation.control.forecast import Rounds
from rayspec.speculation.control.rates import AcceptanceRates

_LOADS = (1 / 8, 1 / 2, 1)  # the shares of a full batch that are compared
_LENGTHS = range(6)
_CLOSE_ENOUGH = 0.97  # a layout with fewer devices is preferred if it has this share of the best one's speed


def count_drafters(
    target: PassCost, draft: PassCost, replicas: int, counts: list[int], max_running: int, context: int
) -> int:
    """Choose among these numbers of devices for the draft model. With none, it is colocated."""
    speeds = {
        count: statistics.geometric_mean(
            _rate(target, draft, math.ceil(replicas / count) if count else 0, math.ceil(load * max_running), context)
            for load in _LOADS
        )
        for count in counts
    }
    return min(count for count in counts if speeds[count] >= _CLOSE_ENOUGH * max(speeds.values()))


def _rate(target: PassCost, draft: PassCost, sharing: int, requests: int, context: int) -> float:
    """A replica's tokens a second, if its drafter serves this many replicas, or is colocated."""
    if sharing > 1:  # each pass has all their rows
        draft = dataclasses.replace(draft, row=sharing * draft.row, context_token=sharing * draft.context_token)
    rounds = Rounds(target, draft, AcceptanceRates(), requests, context)
    modes = ("none", "batches", "ahead") if sharing else ("none",)
    forecasts = [rounds.forecast(mode, length) for mode in modes for length in _LENGTHS]
    forecasts += [rounds.without_waiting(length) for length in _LENGTHS if sharing and length]
    return max(each.rate for each in forecasts)
