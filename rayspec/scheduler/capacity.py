"""What a replica can take, as it reports that to the router."""

from dataclasses import dataclass, field
from enum import IntEnum

from rayspec.scheduler.request import PriorityClass


class Fit(IntEnum):
    """How a replica could start a request, best first."""

    AT_ONCE = 0
    BY_PAUSING = 1
    SOON = 2


@dataclass(slots=True, frozen=True)
class Demand:
    """What a request needs of one replica."""

    tokens: int  # of KV
    prefill_tokens: int
    priority_class: PriorityClass | None  # None if no request may be paused for it
    overdue: bool = False  # it is a stream that must have a turn soon


@dataclass(slots=True)
class CapacityReport:
    """A replica's spare capacity, once it serves all the requests that it has. A figure can be negative."""

    rows: int = 0  # in the batch
    tokens: int = 0  # in the KV cache
    prefill_tokens: int = 0  # that it can prefill within a few steps
    queue: int = 0  # requests that may wait there, so that a row is not empty until the router hears of it
    slots: int = 0  # for running and paused requests
    pauses: int = 0  # requests that it may admit by pausing others
    pausable: list[PriorityClass] = field(default_factory=list)  # of the running requests, first to last
    swap_tokens: int = 0  # what pausing adds to `tokens`
    halted: list[str] = field(default_factory=list)  # the requests that have begun to wait since the last report
    resumed: list[str] = field(default_factory=list)  # and those that no longer do
    commands: int = 0  # those of the router that it had carried out by then

    def fit(self, need: Demand) -> Fit | None:
        """The best way in which it could start a request, or None if it cannot take that now."""
        if need.prefill_tokens and self.prefill_tokens <= 0:
            return None
        if self.rows > 0 and self.tokens >= need.tokens:
            return Fit.AT_ONCE
        outranks = need.priority_class is not None and (self.rows > 0 or self.pausable[-1:] > [need.priority_class])
        if self.tokens + self.swap_tokens >= need.tokens and outranks and self.pauses > 0:
            return Fit.BY_PAUSING
        return Fit.SOON if self.queue > 0 or (need.overdue and self.slots > 0 and self.tokens >= need.tokens) else None

    def openings(self, need: Demand) -> int:
        """How many requests with this need it could start, at once or by pausing."""
        priority_class, pauses = need.priority_class, self.pauses * (need.priority_class is not None)
        outranked = sum(each > priority_class for each in self.pausable) if priority_class else 0
        tokens = self.tokens + self.swap_tokens * (pauses > 0)
        return max(0, min(max(0, self.rows) + min(pauses, outranked), tokens // max(1, need.tokens)))

    def take(self, need: Demand) -> None:
        """Subtract a request that is on its way to the replica."""
        fit = self.fit(need)
        if fit == Fit.BY_PAUSING and self.rows <= 0:
            self.pausable.pop()
        self.queue -= fit not in (Fit.AT_ONCE, Fit.BY_PAUSING)
        self.rows, self.slots, self.pauses = self.rows - 1, self.slots - 1, self.pauses - 1
        self.tokens -= need.tokens
        self.prefill_tokens -= need.prefill_tokens
