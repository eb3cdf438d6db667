"""The requests that wait for a replica."""

import heapq
import itertools
from collections.abc import Callable

from rayspec.router.replica import Routed

_Entry = tuple[tuple[float, ...], int, Routed]


class Queue:
    """Requests in the order of a key, and of their arrival where keys are equal."""

    def __init__(self, key: Callable[[Routed], tuple[float, ...]]) -> None:
        self.requests: dict[Routed, _Entry] = {}
        self.work = 0.0  # predicted, in output tokens
        self._key = key
        self._heap: list[_Entry] = []  # removed requests stay until they come first, or make up most of it
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self.requests)

    def add(self, request: Routed) -> None:
        self.requests[request] = entry = self._key(request), next(self._numbers), request
        heapq.heappush(self._heap, entry)
        request.work = request.remaining
        self.work += request.work

    def discard(self, request: Routed) -> None:
        if self.requests.pop(request, None):
            self.work, request.work = self.work - request.work if self.requests else 0.0, 0.0
            if len(self._heap) > 2 * len(self.requests):
                self._heap = sorted(self.requests.values())

    def first(self, count: int) -> list[Routed]:
        """The first requests, in order."""
        entries: list[_Entry] = []
        while self._heap and len(entries) < count:
            if self.requests.get((entry := heapq.heappop(self._heap))[2]) is entry:
                entries.append(entry)
        for entry in entries:
            heapq.heappush(self._heap, entry)
        return [request for _, _, request in entries]
