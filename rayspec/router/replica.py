"""What the router knows of a replica."""

from collections import deque
from dataclasses import dataclass, field

from rayspec.router.prefixes import CachedPrefixes
from rayspec.router.request import RoutedRequest
from rayspec.scheduler.capacity import CapacityReport, Demand


@dataclass(slots=True)
class _UnreportedStart:
    """A request that has been sent to a replica, and that no capacity report has covered yet."""

    command_number: int
    demand: Demand


@dataclass(slots=True, eq=False)
class Replica:
    """A replica that is up."""

    id: int
    cache_tokens: int
    max_running: int
    prefill_only: bool = False

    # This is the replica's last report, less the demands of the requests that have been sent since.
    capacity: CapacityReport = field(default_factory=CapacityReport)
    work: float = 0.0  # This is the predicted work of the replica's requests, in output tokens.
    num_commands_sent: int = 0

    # The keys of these three are attempt ids.
    requests: dict[str, RoutedRequest] = field(default_factory=dict)
    waiting: dict[str, RoutedRequest] = field(default_factory=dict)  # The replica has paused or not yet started these.
    leaving: dict[str, RoutedRequest] = field(default_factory=dict)  # The replica has been asked to give these back.

    _unreported: deque[_UnreportedStart] = field(default_factory=deque)
    _prefixes: CachedPrefixes = field(init=False)

    def __post_init__(self) -> None:
        self._prefixes = CachedPrefixes(self.cache_tokens)

    @property
    def is_isolated(self) -> bool:
        """Whether the replica is running a suspect by itself."""
        if len(self.requests) != 1:
            return False
        (request,) = self.requests.values()
        return request.is_suspect

    @property
    def is_up_to_date(self) -> bool:
        """Whether the replica's last report covers everything that the replica has been sent."""
        return self.capacity.commands == self.num_commands_sent and not self._unreported

    def note_report(self, capacity: CapacityReport) -> None:
        """Take a capacity report, less the requests that were still on their way when the replica made the report."""
        while self._unreported and self._unreported[0].command_number <= capacity.commands:
            self._unreported.popleft()
        for start in self._unreported:
            capacity.take(start.demand)
        self.capacity = capacity

        if self.leaving and capacity.commands == self.num_commands_sent:
            self.leaving = {}
        for attempt in capacity.stopped_waiting:
            self.waiting.pop(attempt, None)
        for attempt in capacity.began_waiting:
            if attempt in self.requests:
                self.waiting[attempt] = self.requests[attempt]

    def add(self, request: RoutedRequest, demand: Demand) -> None:
        """Note a request that goes out with the next command."""
        self.requests[request.attempt] = request
        self._unreported.append(_UnreportedStart(self.num_commands_sent + 1, demand))
        self.capacity.take(demand)
        self._prefixes.add(request.prefix_hashes)
        self.update_work(request)

    def remove(self, request: RoutedRequest) -> None:
        del self.requests[request.attempt]
        self.waiting.pop(request.attempt, None)

        self.work -= request.work
        request.work = 0.0
        if not self.requests:
            self.work = 0.0  # Rounding errors must not leave an idle replica with work.

    def update_work(self, request: RoutedRequest) -> None:
        """Bring a request's part of `work` up to date."""
        request_work = request.prefill_work
        if not self.prefill_only:
            request_work += request.remaining
        self.work = self.work + request_work - request.work
        request.work = request_work

    def num_uncached(self, request: RoutedRequest) -> int:
        """Return how many of a request's tokens this replica probably lacks the KV of."""
        return request.num_tokens - self._prefixes.num_cached_tokens(request.prefix_hashes)

    def forget_prefixes(self) -> None:
        self._prefixes.clear()
