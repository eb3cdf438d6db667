"""Orders a replica's requests. The first `max_running` requests run, and the rest are paused."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from rayspec.protocol import NO_SLOTS, Array
from rayspec.scheduler.length_prediction import LengthPredictions
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.request import PriorityClass, QueueKey, Request
from rayspec.scheduler.table import RequestTable

# An answer that has passed its predicted length is expected to go on for this fraction of its length.
OVERRUN = 0.25

# A turn starts this many steps early: for the two steps that may be in flight, and for the turn's own step.
_TURN_LEAD_STEPS = 3

# This fraction of `max_pause` is left for a token to reach its caller.
_DELIVERY_FRACTION = 0.05

# At most this fraction of a batch's rows goes to the turns of paused requests.
_MAX_TURN_FRACTION = 0.25

# The mean time of a step is a moving average over about this many steps.
_MEAN_STEP_WINDOW = 16

# The time of the longest step halves within this multiple of `max_pause`.
_LONGEST_STEP_HALF_LIFE = 4

FloatOrArray = TypeVar("FloatOrArray", float, Array)


def length_delay(predicted_tokens: FloatOrArray, ageing: float, max_delay: FloatOrArray) -> FloatOrArray:
    """Return the seconds by which a predicted length moves a request back in the order. They approach `max_delay`."""
    seconds = predicted_tokens / ageing
    return seconds / (1 + seconds / max_delay)


class SchedulingPolicy:
    """Decides which requests go first, and gives a paused request a turn before `max_pause` is over.

    A turn is one round. The order is decided by these keys, from the first to the last:

    1. Requests that are due for a turn go first, from the longest paused on.
    2. A lower `priority` goes first.
    3. Requests within their head start go first.
    4. Requests whose KV is on the device go before swapped requests.
    5. An earlier arrival goes first, after each arrival time is moved back by the request's predicted length.
    """

    def __init__(
        self, limits: Limits, table: RequestTable, predictions: LengthPredictions, clock: Callable[[], float]
    ) -> None:
        self.has_turn = table.add_column(False)  # The last call of `order` gave the request a turn.
        self._limits = limits
        self._table = table
        self._predictions = predictions
        self._clock = clock
        self._step_start_time = 0.0
        self._mean_step_seconds = 0.0
        self._longest_step_seconds = 0.0

    def note_start(self) -> None:
        """Note that an idle replica has work again."""
        self._step_start_time = self._clock()

    def note_step(self) -> None:
        """Note that a step has ended, and learn how long steps take."""
        now = self._clock()
        seconds = now - self._step_start_time
        self._step_start_time = now

        self._mean_step_seconds += (seconds - self._mean_step_seconds) / _MEAN_STEP_WINDOW
        decay = 0.5 ** (seconds / (_LONGEST_STEP_HALF_LIFE * self._limits.max_pause))
        self._longest_step_seconds = max(seconds, self._longest_step_seconds * decay)

    def order(self) -> Array:
        """Return the slots in use, from first to last, and set `has_turn`."""
        table = self._table
        slots = table.used_slots
        is_swapped = table.swapped[slots]

        max_delay = np.where(table.head_start[slots], self._limits.max_pause, math.inf)  # See `queue_key`.
        delay = length_delay(self.expected_remaining(slots), self._limits.ageing, max_delay)
        # `np.lexsort` sorts by its last key first.
        keys = [table.arrival_time[slots] + delay, is_swapped, self.is_past_head_start(slots), table.priority[slots]]

        self.has_turn[:] = False
        if len(slots) > self._limits.max_running or is_swapped.any():
            self.has_turn[self._slots_due_for_turn()] = True
            keys.append(np.where(self.has_turn[slots], table.last_token_time[slots], np.inf))
        return slots[np.lexsort(keys)]

    def queue_key(self, request: Request) -> QueueKey:
        """Return the place of a request without a slot in the waiting queue."""
        source = request.source
        # A head start already serves short requests, so with a head start the bound on the delay is low.
        max_delay = math.inf
        if source.head_start:
            max_delay = self._limits.max_pause

        predicted_tokens = min(source.predicted or 0, source.max_tokens)
        delay = length_delay(predicted_tokens, self._limits.ageing, max_delay)
        return QueueKey(
            priority=source.priority,
            has_no_token=math.isinf(request.last_token_time),
            delayed_arrival_time=request.arrival_time + delay,
        )

    def is_due_for_turn(self, request: Request) -> bool:
        """Return whether a request without a slot has waited as long as a stream may."""
        return self._clock() - request.last_token_time >= self._seconds_until_turn

    def outranked_by(self, request: Request, order: Array) -> Array:
        """Return the slots, in order, that may be paused for a request without a slot."""
        candidates = order[~self.has_turn[order]]
        if self.is_due_for_turn(request):
            return candidates
        if not request.source.head_start or self.num_pauses_left() <= 0:
            return NO_SLOTS

        priority, is_past_head_start = request.priority_class
        priorities = self._table.priority[candidates]
        is_outranked = priorities > priority
        if not is_past_head_start:
            is_outranked |= (priorities == priority) & self.is_past_head_start(candidates)
        return candidates[is_outranked]

    def num_pauses_left(self) -> int:
        """Count the further requests that can be admitted by pausing others, with every turn still on time."""
        limits = self._limits
        if 2 * _TURN_LEAD_STEPS * self._longest_step_seconds > limits.max_pause:
            return 0

        turns_per_step = _MAX_TURN_FRACTION * limits.max_running
        max_paused = turns_per_step * self._seconds_until_turn / max(self._mean_step_seconds, 1e-6)
        max_admitted = min(limits.num_slots, limits.max_running + int(max_paused))
        return max_admitted - len(self._table.requests)

    def is_past_head_start(self, slots: Array) -> Array:
        table = self._table
        num_output_tokens = table.num_tokens[slots] - table.prompt_length[slots]
        return num_output_tokens >= table.head_start[slots]

    def priority_classes(self, slots: Array) -> list[PriorityClass]:
        priorities = self._table.priority[slots].tolist()
        is_past_head_start = self.is_past_head_start(slots).tolist()
        return list(zip(priorities, is_past_head_start, strict=True))

    def expected_remaining(self, slots: Array) -> Array:
        """Estimate the tokens that each request still needs. The estimate is 0 under first come, first served."""
        table = self._table
        num_tokens = table.num_tokens[slots]
        predicted = self._predictions.final_length[slots] - num_tokens
        overrun = OVERRUN * (num_tokens - table.prompt_length[slots])
        expected = np.minimum(np.maximum(predicted, overrun), table.max_length[slots] - num_tokens)
        return np.fmax(expected, 0)  # `np.fmax` turns the NaN of a request without a prediction into 0.

    def _slots_due_for_turn(self) -> Array:
        """Return the slots whose turns must begin now.

        Suppose that all the requests had their turns now, from the longest paused on, in batches of `max_running`.
        If a request would then get its turn late, that request is due, and so are all the requests before it.
        """
        table = self._table
        slots = table.used_slots
        longest_paused_first = slots[table.last_token_time[slots].argsort(kind="stable")]
        seconds_paused = self._clock() - table.last_token_time[longest_paused_first]

        num_steps_before_turn = np.arange(len(slots)) // self._limits.max_running
        is_late = seconds_paused >= self._seconds_until_turn - num_steps_before_turn * self._mean_step_seconds
        num_due = is_late.nonzero()[0].max(initial=-1) + 1
        return longest_paused_first[:num_due]

    @property
    def _seconds_until_turn(self) -> float:
        """The seconds after a request's last token at which the request's turn comes."""
        max_pause = self._limits.max_pause
        lead_seconds = min(_TURN_LEAD_STEPS * self._longest_step_seconds, max_pause / 2)
        return (1 - _DELIVERY_FRACTION) * max_pause - lead_seconds
