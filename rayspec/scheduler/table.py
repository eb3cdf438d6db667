"""The running and the paused requests, as arrays indexed by slot."""

import heapq
import itertools
from typing import Any

import numpy as np

from rayspec.protocol import NO_SLOTS, Array, RowTable
from rayspec.scheduler.request import Request
from rayspec.speculation.control.policies.policy import Progress

_COUNTS = ("rounds", "drafted_tokens", "accepted_tokens", "ahead_rounds", "ahead_hits")  # fields of `Stats`
_SECONDS = ("draft_seconds", "target_seconds")
ROUND_STATS = _COUNTS + _SECONDS  # those that every round adds to


class RequestTable:
    """The admitted requests' state, as a column for each field and a row for each slot.

    A decoding round reads and writes whole columns. Only admitting or removing a request touches one row.
    """

    def __init__(self, num_slots: int) -> None:
        self.requests: dict[int, Request] = {}
        self.tokens = RowTable()
        self._num_slots = num_slots
        self._free = list(range(num_slots))  # a heap, so that the tables stay small
        self._serials = itertools.count(1)
        self._columns: list[tuple[Array, Any]] = []
        self.running = NO_SLOTS  # the slots in use, in the order of their admission

        self.serial = self.add_column(0)  # differs for each stay of a request in the table; 0 if the slot is free
        self.num_tokens = self.add_column(0)
        self.num_cached = self.add_column(0)  # the tokens that had KV when the request was admitted
        self.num_computed = self.add_column(0)  # those that will have it once the steps in flight are back
        self.num_pending = self.add_column(0)  # the most tokens that the steps in flight can add
        self.num_reported = self.add_column(0)  # the leading tokens that its caller has
        self.prompt_length = self.add_column(0)
        self.max_length = self.add_column(0)
        self.reserved = self.add_column(0)  # this and the next two are the `Request`'s: see `Scheduler.hold`
        self.held = self.add_column(False)
        self.prefills = self.add_column(False)
        self.guided = self.add_column(False)  # it is reward-guided, so only whole reasoning steps are reported
        self.awaited = self.add_column(False)  # its caller reads each token at once, to show it or find a stop string
        self.draft_computed = self.add_column(0)  # about the leading tokens that the draft model's cache holds
        self.draft_length = self.add_column(0)  # see `Policy.next_lengths`
        self.has_prediction = self.add_column(False)  # of its answer's text, from its caller
        self.remaining = self.add_column(np.nan)  # the tokens to come, by the running predictor
        self.predicted_end = self.add_column(np.nan)  # NaN unless a prediction is to change its place in the order
        self.priority, self.head_start = self.add_column(0), self.add_column(0)
        self.arrived, self.last_token = self.add_column(0.0), self.add_column(np.inf)
        self.swapped = self.add_column(False)  # its KV is in host memory
        self.stats = {name: self.add_column(0) for name in _COUNTS} | {name: self.add_column(0.0) for name in _SECONDS}

    def add_column(self, blank: Any) -> Array:
        """Add a column and return it. A slot's entry is `blank` whenever a request is admitted to it."""
        self._columns.append((column := np.full(self._num_slots, blank), blank))
        return column

    def add(self, request: Request) -> int:
        """Copy a request into the lowest free slot, and return that slot."""
        slot = request.slot = heapq.heappop(self._free)
        self.requests[slot], source = request, request.source
        self.running = np.append(self.running, slot)
        self.tokens.write_row(slot, 0, request.tokens)
        self.serial[slot], self.num_tokens[slot] = next(self._serials), len(request.tokens)
        self.prompt_length[slot], self.max_length[slot] = len(source.prompt), request.max_length
        self.num_reported[slot], self.remaining[slot] = request.num_reported, request.remaining
        self.held[slot], self.prefills[slot], self.reserved[slot] = request.held, request.prefills, request.reserved
        self.guided[slot], self.awaited[slot] = request.by_drafter is not None, source.streamed or bool(source.stop)
        self.has_prediction[slot] = bool(source.sampling.prediction)
        self.priority[slot], self.head_start[slot] = source.priority, source.head_start
        self.arrived[slot], self.last_token[slot] = request.arrived, request.last_token
        if source.predicted is not None:
            self.predicted_end[slot] = len(source.prompt) + len(source.output) + source.predicted
        request.saved_tokens = None
        return slot

    def remove(self, slot: int) -> None:
        """Free a slot, and save its row in its request."""
        self.collect_stats(slot)
        request = self.requests.pop(slot)
        request.slot, request.saved_tokens = None, self.row(slot).copy()
        request.num_reported, request.remaining = int(self.num_reported[slot]), float(self.remaining[slot])
        request.last_token, self.running = float(self.last_token[slot]), self.running[self.running != slot]
        for column, blank in self._columns:
            column[slot] = blank
        heapq.heappush(self._free, slot)

    def row(self, slot: int) -> Array:
        """A view of the request's tokens."""
        return self.tokens.data[slot, : self.num_tokens[slot]]

    def collect_stats(self, slot: int) -> None:
        """Bring the request's `Stats` up to date."""
        stats = self.requests[slot].stats
        stats.generated_tokens = int(self.num_tokens[slot] - self.prompt_length[slot])
        for name, column in self.stats.items():
            setattr(stats, name, getattr(stats, name) + column[slot].item())
            column[slot] = 0

    def predict(self, slots: Array, remaining: Array) -> None:
        """Take the running predictor's figures for the tokens to come, which may be NaN."""
        slots, remaining = slots[~np.isnan(remaining)], remaining[~np.isnan(remaining)]
        self.remaining[slots] = remaining
        self.predicted_end[slots] = np.where(
            np.isnan(self.predicted_end[slots]), np.nan, self.num_tokens[slots] + remaining
        )

    def is_decoding(self, slots: Array) -> Array:
        """Whether each request's prefill is over, or will be once the steps in flight are back."""
        lengths = self.num_tokens[slots]
        begun = lengths + self.num_pending[slots] > self.prompt_length[slots]
        return begun & (self.num_computed[slots] == lengths - 1)

    def is_blocked(self, slots: Array | int) -> Array:
        """Whether each request is held, with nothing for the target to prefill meanwhile."""
        behind = self.num_computed[slots] < self.num_tokens[slots] - 1
        return self.held[slots] & ~(self.prefills[slots] & behind)

    def needed_length(self, slots: Array) -> Array:
        """The tokens that each request's blocks must hold for its next step, whatever those in flight give."""
        longest = self.num_tokens[slots] + self.num_pending[slots] + self.reserved[slots]
        return np.minimum(longest, self.max_length[slots])

    def progress(self, slots: Array) -> Progress:
        lengths = self.num_tokens[slots]
        generated, left = lengths - self.prompt_length[slots], self.max_length[slots] - lengths
        lag = lengths - self.draft_computed[slots]
        return Progress(lengths, generated, left, lag, self.draft_length[slots], self.has_prediction[slots])
