"""Decides which waiting request goes to which replica, and when."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rayspec.router.policies import ROUTING_POLICIES
from rayspec.router.queue import Queue
from rayspec.router.replica import Replica, Routed
from rayspec.scheduler.capacity import Demand
from rayspec.scheduler.policy import length_delay

_WINDOW = 16  # the first requests of the queue, among which a replica may choose one whose prefix it has
_WORTH_WAITING = 256  # the further cached tokens for which a request waits for a full replica
_PASSES = 4  # times for each replica that it lets another request go first; after that it goes anywhere
_PREFILL_AHEAD = 8  # one in so many of the decode replicas' rows has its next request prefilled before it is free
_SETTLE_SECONDS = 0.25  # a request is not moved again sooner than this

Start = tuple[Routed, Replica, Demand]


@dataclass(slots=True, frozen=True)
class Routing:
    """The `routing` settings."""

    policy: str = "predicted"
    prompt_weight: float = 0.25  # a prompt token's cost, in output tokens
    max_replays: int = 3
    recovery_seconds: float = 600  # how long a request waits for a replica
    prefix_cache: bool = True
    ageing: float = 2.0
    head_start: int = 0
    max_pause: float = 10.0


class Placement:
    """Holds the waiting requests, and gives each to a replica once one can start it soon.

    Streams that have begun go first. New requests follow by priority, and then by their arrival, each moved back by
    its predicted length under the `predicted` policy.
    """

    def __init__(self, replicas: dict[int, Replica]) -> None:
        self.begun = Queue(lambda request: (request.last_token,))
        self.new = Queue(self._key)
        self._replicas = replicas
        self._changed: set[int] = set()  # the replicas that may have room for the first request

    def tune(self, routing: Routing) -> None:
        self._routing, self._choose = routing, ROUTING_POLICIES[routing.policy](routing.prompt_weight)

    def add(self, request: Routed) -> None:
        (self.begun if request.source.output else self.new).add(request)
        self._changed.update(self._replicas)

    def discard(self, request: Routed) -> None:
        self.begun.discard(request)
        self.new.discard(request)

    def note_change(self, replica: Replica) -> None:
        self._changed.add(replica.id)

    def place(self, now: float) -> Iterator[Start]:
        """Yield each request that can start, with its replica. The caller must start it before taking the next."""
        changed = [self._replicas[each] for each in sorted(self._changed) if each in self._replicas]
        self._changed = set()
        decoders = [each for each in changed if not (each.prefill_only or each.isolated)]
        while self.begun and (found := self._first_fit(self.begun, decoders, now)):
            yield found
        if prefillers := [each for each in self._replicas.values() if each.prefill_only]:
            while self.new and self._decoders_have_room(prefillers):
                if not (found := self._first_fit(self.new, prefillers, now)):
                    break
                yield found
        elif not self.begun:
            while self.new and (found := self._first_fit(self.new, decoders, now)):
                yield found

    def rebalance(self, donor: Replica, now: float) -> list[Routed]:
        """Choose requests that wait on this replica, and that another could start at once. That one is their home."""
        if not (donor.waiting and donor.up_to_date) or self.begun or (self.new and not self._prefills_elsewhere(donor)):
            return []
        takers = [
            each
            for each in self._replicas.values()
            if each.prefill_only == donor.prefill_only and each.room.rows > 0
            if each.up_to_date and not (each.waiting or each.isolated)
        ]
        expected = {each.home for replica in self._replicas.values() for each in replica.leaving.values()}
        if not (takers := [each for each in takers if each.id not in expected]):
            return []
        taker, chosen = max(takers, key=lambda each: each.room.rows), list[Routed]()
        tokens = taker.room.tokens
        for request in sorted(donor.waiting.values(), key=lambda each: (each.source.priority, each.arrived)):
            if len(chosen) < taker.room.rows and request.length < tokens and now - request.since >= _SETTLE_SECONDS:
                request.home, tokens = taker.id, tokens - request.length
                chosen.append(request)
        return chosen

    def _prefills_elsewhere(self, replica: Replica) -> bool:
        return not replica.prefill_only and any(each.prefill_only for each in self._replicas.values())

    def _first_fit(self, queue: Queue, replicas: list[Replica], now: float) -> Start | None:
        """Choose the next request to start, and its replica.

        That is the queue's first, unless a full replica has its prefix and one of the next few can take its place.
        """
        (first,) = queue.first(1)
        if not (found := self._best_replica(first, replicas, now)):
            return None
        if queue is self.new and len(queue) > 1 and self._would_wait(first, found[1]):
            for request in queue.first(_WINDOW)[1:]:
                if request.source.priority != first.source.priority:
                    break
                if (other := self._best_replica(request, replicas, now)) and not self._would_wait(request, other[1]):
                    first.passed += 1
                    return other
        return found

    def _best_replica(self, request: Routed, replicas: list[Replica], now: float) -> Start | None:
        """Choose the request's home if that can take it, and otherwise by the policy among those that fit it best."""
        overdue = bool(request.source.output) and now - request.last_token > self._routing.max_pause / 2
        best, needs = math.inf, dict[Replica, Demand]()
        for replica in replicas:
            fit = replica.room.fit(need := request.need(replica.uncached(request), overdue))
            if fit is not None and replica.id == request.home:
                return request, replica, need
            if fit is not None and fit <= best:
                best, needs = fit, (needs if fit == best else {})
                needs[replica] = need
        if not needs:
            return None
        chosen = self._choose(request, list(needs))
        return request, chosen, needs[chosen]

    def _would_wait(self, request: Routed, offered: Replica) -> bool:
        """Whether the request should let another go first, because a different replica has much more of it cached."""
        if self._routing.policy != "predicted" or request.passed >= _PASSES * len(self._replicas):
            return False
        most = offered.uncached(request) - _WORTH_WAITING
        peers = (each for each in self._replicas.values() if each.prefill_only == offered.prefill_only)
        return most >= 0 and any(each.uncached(request) <= most for each in peers)

    def _decoders_have_room(self, prefillers: list[Replica]) -> bool:
        """Whether one more request could go on to a decode replica soon after its prefill."""
        (first,), decoders = self.new.first(1), [each for each in self._replicas.values() if not each.prefill_only]
        on_their_way = len(self.begun) + sum(len(each.requests) for each in prefillers)
        need = first.need(first.length)
        running = sum(min(len(each.requests), each.max_running) for each in decoders)
        ahead = max(len(prefillers), running // _PREFILL_AHEAD) if decoders else 0
        return on_their_way < ahead + sum(each.room.openings(need) for each in decoders)

    def _key(self, request: Routed) -> tuple[float, ...]:
        routing = self._routing
        most = routing.max_pause if request.head_start else math.inf
        delay = length_delay(request.remaining, routing.ageing, most) if routing.policy == "predicted" else 0.0
        return request.source.priority, request.arrived + delay
