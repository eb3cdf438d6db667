"""Orders a replica's requests. The first `max_running` of them run, and the rest are paused."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rayspec.protocol import NO_SLOTS, Array
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.request import PriorityClass, Request
from rayspec.scheduler.table import RequestTable

OVERRUN = 0.25  # an answer that has passed its prediction is taken to go on for this share of its length

_LEAD_STEPS = 3  # a turn starts this early: for the two steps that may be in flight, and for its own
_DELIVERY_SHARE = 0.05  # of `max_pause`, for the token to reach its caller
_TURN_SHARE = 0.25  # of a batch's rows, at most, go to paused requests' turns


def length_delay(predicted: Any, ageing: float, most: Any) -> Any:
    """The seconds by which a predicted length moves a request back in the order. They approach `most`."""
    seconds = predicted / ageing
    return seconds / (1 + seconds / most)


class SchedulingPolicy:
    """Decides which requests go first, and gives a paused one a turn before `max_pause` is over.

    The order is by priority. Requests within their head start come next, and then those that arrived earliest, each
    moved back by its predicted length. A turn is one round, and goes before all that.
    """

    def __init__(self, limits: Limits, table: RequestTable, clock: Callable[[], float]) -> None:
        self.due = table.add_column(False)  # it has a turn, as of the last `order`
        self._limits, self._table, self._clock = limits, table, clock
        self._step_began = 0.0
        self._mean_step = self._longest_step = 0.0

    def note_start(self) -> None:
        """Note that an idle replica has work again."""
        self._step_began = self._clock()

    def note_step(self) -> None:
        seconds, self._step_began = self._clock() - self._step_began, self._clock()
        self._mean_step += (seconds - self._mean_step) / 16
        self._longest_step = max(seconds, self._longest_step * 0.5 ** (seconds / (4 * self._limits.max_pause)))

    def order(self) -> Array:
        """The slots in use, first to last."""
        table, slots = self._table, self._table.running
        swapped = table.swapped[slots]
        delay = length_delay(self.predicted(slots), self._limits.ageing, self._most_delay(table.head_start[slots]))
        keys = table.arrived[slots] + delay, swapped, self.past_head_start(slots), table.priority[slots]
        self.due[:] = False
        if len(slots) <= self._limits.max_running and not swapped.any():
            return slots[np.lexsort(keys)]
        by_age = slots[table.last_token[slots].argsort(kind="stable")]
        steps_before = np.arange(len(slots)) // self._limits.max_running  # if all had their turns now, oldest first
        late = self._clock() - table.last_token[by_age] >= self._patience - steps_before * self._mean_step
        self.due[by_age[: late.nonzero()[0].max(initial=-1) + 1]] = True
        return slots[np.lexsort((*keys, np.where(self.due[slots], table.last_token[slots], np.inf)))]

    def key(self, request: Request) -> tuple[int, bool, float]:
        """The order of the requests that hold no slot. A stream that has begun goes before those that have not."""
        source = request.source
        most = self._most_delay(source.head_start)
        delay = length_delay(min(source.predicted or 0, source.max_tokens), self._limits.ageing, most)
        return source.priority, math.isinf(request.last_token), request.arrived + float(delay)

    def is_due(self, request: Request) -> bool:
        """Whether a request without a slot has waited as long as a stream may."""
        return self._clock() - request.last_token >= self._patience

    def outranked(self, request: Request, order: Array) -> Array:
        """The slots, in order, that may be paused for a request without one."""
        if self.is_due(request):
            return order[~self.due[order]]
        if not (request.source.head_start and self.further_pauses() > 0):
            return NO_SLOTS
        (priority, past), priorities = request.priority_class, self._table.priority[order]
        behind = (priorities > priority) | ((priorities == priority) & (self.past_head_start(order) > past))
        return order[behind & ~self.due[order]]

    def further_pauses(self) -> int:
        """How many more requests can be admitted by pausing others, so that all still get their turns in time."""
        limits = self._limits
        on_time = 2 * _LEAD_STEPS * self._longest_step <= limits.max_pause
        policy = _TURN_SHARE * limits.max_running * self._patience / max(self._mean_step, 1e-6)
        return min(limits.num_slots, limits.max_running + int(policy)) - len(self._table.requests) if on_time else 0

    def past_head_start(self, slots: Array) -> Array:
        table = self._table
        return table.num_tokens[slots] - table.prompt_length[slots] >= table.head_start[slots]

    def priority_classes(self, slots: Array) -> list[PriorityClass]:
        return list(zip(self._table.priority[slots].tolist(), self.past_head_start(slots).tolist(), strict=True))

    def predicted(self, slots: Array) -> Array:
        """The tokens that each request is expected to need still. It is 0 under first come, first served."""
        table, lengths = self._table, self._table.num_tokens[slots]
        expected = np.maximum(table.predicted_end[slots] - lengths, OVERRUN * (lengths - table.prompt_length[slots]))
        return np.fmax(np.minimum(expected, table.max_length[slots] - lengths), 0)

    @property
    def _patience(self) -> float:
        """The seconds after a request's last token at which its turn comes."""
        max_pause = self._limits.max_pause
        return (1 - _DELIVERY_SHARE) * max_pause - min(_LEAD_STEPS * self._longest_step, max_pause / 2)

    def _most_delay(self, head_start: Any) -> Any:
        """The bound on `length_delay`. A head start already serves short requests, so with one the bound is low."""
        return np.where(head_start, self._limits.max_pause, math.inf)
