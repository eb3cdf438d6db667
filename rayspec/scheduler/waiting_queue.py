"""The requests that wait at a replica for a slot."""

import bisect
from collections.abc import Iterator
from operator import attrgetter

from rayspec.scheduler.limits import Limits
from rayspec.scheduler.policy import SchedulingPolicy
from rayspec.scheduler.request import Request


class WaitingQueue:
    """Holds the new requests, and the preempted requests that have lost their slots, in the policy's order."""

    def __init__(self, limits: Limits, policy: SchedulingPolicy) -> None:
        self._limits = limits
        self._policy = policy
        self._requests: list[Request] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def add(self, request: Request) -> None:
        # The request has no KV in the cache, so no earlier clearing of the prefix cache concerns the request.
        request.shares_prefix = self._limits.prefix_cache
        request.queue_key = self._policy.queue_key(request)
        bisect.insort(self._requests, request, key=attrgetter("queue_key"))

    def peek(self) -> Request:
        return self._requests[0]

    def pop(self) -> Request:
        return self._requests.pop(0)

    def remove(self, request: Request) -> None:
        self._requests.remove(request)

    def mark_passed_over(self) -> None:
        """Note that a step has been scheduled without the waiting requests. Only two batches of requests are marked."""
        for request in self._requests[: 2 * self._limits.max_running]:
            request.was_passed_over = True
