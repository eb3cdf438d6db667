"""The router's queue, which has every request that is ready to run and lacks only a replica."""

import heapq
import itertools

from rayspec.router.length_prediction import queue_delay
from rayspec.router.request import RoutedRequest
from rayspec.router.settings import Routing

_SortKey = tuple[float, ...]
_HeapEntry = tuple[_SortKey, int, RoutedRequest]  # The number counts the entries, and so breaks ties.


class Lane:
    """Requests in the order of their sort keys. Among equal keys, the request that was added first comes first."""

    def __init__(self) -> None:
        self.work = 0.0  # This is the requests' predicted work, in output tokens.
        self._entries: dict[RoutedRequest, _HeapEntry] = {}
        self._entry_numbers = itertools.count()
        # A discarded request's entry stays in the heap until it comes first, or such entries make up most of the heap.
        self._heap: list[_HeapEntry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, request: RoutedRequest, sort_key: _SortKey) -> None:
        entry = (sort_key, next(self._entry_numbers), request)
        self._entries[request] = entry
        heapq.heappush(self._heap, entry)

        request.work = request.remaining
        self.work += request.work

    def discard(self, request: RoutedRequest) -> None:
        if request not in self._entries:
            return
        del self._entries[request]

        self.work -= request.work
        request.work = 0.0
        if not self._entries:
            self.work = 0.0  # Rounding errors must not leave an empty lane with work.

        if len(self._heap) > 2 * len(self._entries):
            self._heap = sorted(self._entries.values())

    def first(self) -> RoutedRequest:
        """Return the first request, which stays in the lane. The lane must not be empty."""
        while True:
            entry = self._heap[0]
            _, _, request = entry
            if self._entries.get(request) is entry:
                return request
            heapq.heappop(self._heap)

    def first_few(self, count: int) -> list[RoutedRequest]:
        """Return up to `count` of the first requests, in order. They stay in the lane."""
        requests: list[RoutedRequest] = []
        for _ in range(min(count, len(self))):
            requests.append(self.first())
            heapq.heappop(self._heap)

        for request in requests:
            heapq.heappush(self._heap, self._entries[request])
        return requests


class WaitingQueue:
    """The requests that wait for a replica, in three lanes.

    Each lane waits for a different kind of replica, so the first request of one lane may start while the first request
    of another lane cannot.
    """

    def __init__(self) -> None:
        self.suspects = Lane()  # Each of these requests needs a decode replica to itself.
        self.begun = Lane()  # These requests have tokens already, and need a decode replica.
        self.new = Lane()  # These requests need a prefill replica, if any is up.

    @property
    def work(self) -> float:
        """The predicted work of all the waiting requests, in output tokens."""
        return self.begun.work + self.new.work + self.suspects.work

    def add(self, request: RoutedRequest, routing: Routing) -> None:
        """Put a request in its lane.

        Suspects go in turn, and the stream that has been silent longest goes first. New requests go by priority, and
        then by their time of arrival, which a long predicted answer can move back.
        """
        if request.is_suspect:
            self.suspects.add(request, sort_key=())
        elif request.source.output:
            self.begun.add(request, sort_key=(request.last_token_time,))
        else:
            delay = queue_delay(request.remaining, request.head_start > 0, routing)
            self.new.add(request, sort_key=(request.source.priority, request.arrival_time + delay))

    def discard(self, request: RoutedRequest) -> None:
        self.suspects.discard(request)
        self.begun.discard(request)
        self.new.discard(request)
