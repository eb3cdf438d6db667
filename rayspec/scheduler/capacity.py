"""What a replica can take, as the replica reports that to the router."""

from dataclasses import dataclass, field
from enum import IntEnum

from rayspec.scheduler.request import PriorityClass


class Fit(IntEnum):
    """How a replica could start a request. A lower value is better."""

    AT_ONCE = 0
    BY_PAUSING = 1
    SOON = 2


@dataclass(slots=True, frozen=True)
class Demand:
    """What a request needs of one replica."""

    tokens: int  # The tokens that the KV cache must hold.
    prefill_tokens: int
    priority_class: PriorityClass | None  # It is None if no other request may be paused for this request.
    overdue: bool = False  # The request is a stream that must have a turn soon.


@dataclass(slots=True)
class CapacityReport:
    """The capacity that a replica has left, once it serves all the requests that it has. A figure can be negative."""

    rows: int = 0  # The free rows in the batch.
    tokens: int = 0  # The free tokens in the KV cache.
    prefill_tokens: int = 0  # The further tokens that the replica can prefill within a few steps.
    # This many more requests may wait at the replica, so that a row need not stay empty until the router hears of it.
    queue: int = 0
    slots: int = 0  # The free slots, for running and paused requests.
    pauses: int = 0  # The replica may admit this many requests by pausing others.
    pausable: list[PriorityClass] = field(default_factory=list)  # The running requests' classes, from first to last.
    swap_tokens: int = 0  # Pausing requests can add this much to `tokens`.
    # Since the last report, these requests have been paused or passed over, and these have run again.
    began_waiting: list[str] = field(default_factory=list)
    stopped_waiting: list[str] = field(default_factory=list)
    commands: int = 0  # The replica had carried out this many of the router's commands when it made the report.

    def fit(self, demand: Demand) -> Fit | None:
        """Return the best way in which the replica could start a request, or None if it cannot take the request."""
        if demand.prefill_tokens and self.prefill_tokens <= 0:
            return None

        fits_in_cache = self.tokens >= demand.tokens
        if fits_in_cache and self.rows > 0:
            return Fit.AT_ONCE
        if self._fits_by_pausing(demand):
            return Fit.BY_PAUSING
        if self.queue > 0:
            return Fit.SOON
        if demand.overdue and fits_in_cache and self.slots > 0:
            return Fit.SOON
        return None

    def openings(self, demand: Demand) -> int:
        """Count the requests with this demand that the replica could start, at once or by pausing."""
        num_rows = max(0, self.rows)
        num_tokens = self.tokens
        if demand.priority_class is not None:
            outranked = [other for other in self.pausable if other > demand.priority_class]
            num_rows += min(self.pauses, len(outranked))
            if self.pauses > 0:
                num_tokens += self.swap_tokens

        num_that_fit_in_cache = num_tokens // max(1, demand.tokens)
        return max(0, min(num_rows, num_that_fit_in_cache))

    def take(self, demand: Demand) -> None:
        """Subtract a request that is on its way to the replica."""
        fit = self.fit(demand)
        if fit == Fit.BY_PAUSING and self.rows <= 0:
            self.pausable.pop()
        if fit not in (Fit.AT_ONCE, Fit.BY_PAUSING):
            self.queue -= 1

        self.rows -= 1
        self.slots -= 1
        self.pauses -= 1
        self.tokens -= demand.tokens
        self.prefill_tokens -= demand.prefill_tokens

    def _fits_by_pausing(self, demand: Demand) -> bool:
        if demand.priority_class is None or self.pauses <= 0:
            return False
        if self.tokens + self.swap_tokens < demand.tokens:
            return False
        if self.rows > 0:
            return True
        return bool(self.pausable) and self.pausable[-1] > demand.priority_class
