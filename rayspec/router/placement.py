"""Decides which waiting request goes to which replica, and when."""

from collections.abc import Iterator
from dataclasses import dataclass

from rayspec.router.policies import ROUTING_POLICIES
from rayspec.router.queue import WaitingQueue
from rayspec.router.replica import Replica
from rayspec.router.request import RoutedRequest
from rayspec.router.settings import Routing
from rayspec.scheduler.capacity import Demand, Fit

# A request waits for a full replica if that replica has at least this many more of the request's tokens cached.
_CACHED_TOKENS_WORTH_WAITING = 256
# Meanwhile another request may overtake it, if that request is among the first this many in the queue.
_OVERTAKING_DEPTH = 16
# A request is overtaken at most this many times for each replica. After that, the request goes to any replica.
_OVERTAKES_PER_REPLICA = 4

# One extra request is prefilled for every this many that are decoding, so that it is ready when a row becomes free.
_DECODING_PER_EXTRA_PREFILL = 8


@dataclass(slots=True)
class Assignment:
    """A request that can start on a replica, and what the request needs of that replica."""

    request: RoutedRequest
    replica: Replica
    demand: Demand


class Placement:
    """Keeps the waiting requests, and gives each request to a replica once a replica can start it soon."""

    def __init__(self, replicas: dict[int, Replica], routing: Routing) -> None:
        self.queue = WaitingQueue()
        self._replicas = replicas
        self._ids_to_try: set[int] = set()  # Only these replicas may have become able to take a waiting request.
        self.tune(routing)

    def tune(self, routing: Routing) -> None:
        self._routing = routing
        self._choose = ROUTING_POLICIES[routing.policy](routing.prompt_weight)

    def add(self, request: RoutedRequest) -> None:
        self.queue.add(request, self._routing)
        if not request.is_suspect:
            self._ids_to_try.update(self._replicas)

    def note_report(self, replica: Replica) -> None:
        self._ids_to_try.add(replica.id)

    def place(self, now: float) -> Iterator[Assignment]:
        """Yield each request that can start, with its replica. The caller must start it before taking the next.

        Streams that have begun go first. New requests wait behind them, unless prefill replicas can take the new ones.
        """
        queue = self.queue
        decode_replicas = self._take_decode_replicas_to_try()
        while queue.begun:
            assignment = self._assign(queue.begun.first(), decode_replicas, now)
            if assignment is None:
                break
            yield assignment

        prefill_replicas = [replica for replica in self._replicas.values() if replica.prefill_only]
        if not prefill_replicas and queue.begun:
            return

        while queue.new:
            if not prefill_replicas:
                assignment = self._assign_next_new(decode_replicas, now)
            elif self._can_decode_another(prefill_replicas):
                assignment = self._assign_next_new(prefill_replicas, now)
            else:
                break

            if assignment is None:
                break
            yield assignment

    def replica_to_isolate(self) -> Replica | None:
        """Choose the replica on which the next suspect is to run by itself. Only one suspect runs at a time."""
        decode_replicas = [replica for replica in self._replicas.values() if not replica.prefill_only]
        if any(replica.is_isolated for replica in decode_replicas):
            return None
        return min(decode_replicas, key=lambda replica: len(replica.requests), default=None)

    def has_requests_for(self, replica: Replica) -> bool:
        """Return whether the queue has requests that would fill a free row on a replica of this kind."""
        if self.queue.begun:
            return True
        if not self.queue.new:
            return False
        has_prefill_replicas = any(other.prefill_only for other in self._replicas.values())
        return replica.prefill_only or not has_prefill_replicas

    def _take_decode_replicas_to_try(self) -> list[Replica]:
        replicas = []
        for replica_id in sorted(self._ids_to_try):
            replica = self._replicas.get(replica_id)
            if replica is not None and not replica.prefill_only and not replica.is_isolated:
                replicas.append(replica)
        self._ids_to_try.clear()
        return replicas

    def _assign_next_new(self, replicas: list[Replica], now: float) -> Assignment | None:
        """Choose the next new request to start, and its replica.

        That is the first new request, unless a full replica has its prefix and one of the next few can take its place.
        """
        lane = self.queue.new
        first = lane.first()
        assignment = self._assign(first, replicas, now)
        if assignment is None or len(lane) == 1 or not self._is_better_off_waiting(assignment):
            return assignment

        for request in lane.first_few(_OVERTAKING_DEPTH)[1:]:
            if request.source.priority != first.source.priority:
                break
            overtaking = self._assign(request, replicas, now)
            if overtaking is not None and not self._is_better_off_waiting(overtaking):
                first.times_overtaken += 1
                return overtaking
        return assignment

    def _assign(self, request: RoutedRequest, replicas: list[Replica], now: float) -> Assignment | None:
        """Choose a request's replica, or return None if no replica can take the request.

        The preferred replica wins if it can take the request. Otherwise the policy chooses among the best fits.
        """
        silent_seconds = now - request.last_token_time
        is_overdue = bool(request.source.output) and silent_seconds > self._routing.max_pause / 2

        best_fit: Fit | None = None
        demands: dict[Replica, Demand] = {}  # The keys are the replicas that have the best fit.
        for replica in replicas:
            demand = request.demand(replica.num_uncached(request), is_overdue)
            fit = replica.capacity.fit(demand)
            if fit is None:
                continue
            if replica.id == request.preferred_replica_id:
                return Assignment(request, replica, demand)

            if best_fit is None or fit < best_fit:
                best_fit = fit
                demands = {}
            if fit == best_fit:
                demands[replica] = demand

        if not demands:
            return None
        chosen = self._choose(request, list(demands))
        return Assignment(request, chosen, demands[chosen])

    def _is_better_off_waiting(self, offer: Assignment) -> bool:
        """Return whether a request should refuse an offer, because another replica has much more of it cached."""
        request = offer.request
        max_overtakes = _OVERTAKES_PER_REPLICA * len(self._replicas)
        if self._routing.policy != "predicted" or request.times_overtaken >= max_overtakes:
            return False

        max_uncached = offer.replica.num_uncached(request) - _CACHED_TOKENS_WORTH_WAITING
        if max_uncached < 0:
            return False
        peers = [replica for replica in self._replicas.values() if replica.prefill_only == offer.replica.prefill_only]
        return any(replica.num_uncached(request) <= max_uncached for replica in peers)

    def _can_decode_another(self, prefill_replicas: list[Replica]) -> bool:
        """Return whether one more request could go on to a decode replica soon after its prefill."""
        decode_replicas = [replica for replica in self._replicas.values() if not replica.prefill_only]
        if not decode_replicas:
            return False

        first = self.queue.new.first()
        demand = first.demand(first.num_tokens)
        num_openings = sum(replica.capacity.openings(demand) for replica in decode_replicas)
        num_decoding = sum(min(len(replica.requests), replica.max_running) for replica in decode_replicas)
        num_extra = max(len(prefill_replicas), num_decoding // _DECODING_PER_EXTRA_PREFILL)

        num_prefilling = sum(len(replica.requests) for replica in prefill_replicas)
        return num_prefilling + len(self.queue.begun) < num_openings + num_extra
