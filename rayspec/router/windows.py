"""Lets a large call's requests into the queue a few at a time, so that other callers get their turn.

The router has all of a call's requests from the start. So a pause, an update or a new adapter treats them alike.
"""

from dataclasses import dataclass, field

from rayspec.router.request import RoutedRequest


@dataclass(slots=True, eq=False)
class Window:
    """The requests of one call. At most `size` of them are queued or running at once, and the others are deferred."""

    size: int
    active_ids: set[str] = field(default_factory=set)
    deferred: dict[str, RoutedRequest] = field(default_factory=dict)


class Windows:
    """The windows that have deferred requests."""

    def __init__(self) -> None:
        self._backlogged: dict[Window, None] = {}  # This is a set that keeps its order.

    @property
    def num_deferred(self) -> int:
        return sum(len(window.deferred) for window in self._backlogged)

    def defer(self, request: RoutedRequest, window: Window) -> None:
        window.deferred[request.source.id] = request
        self._backlogged[window] = None

    def discard(self, request: RoutedRequest) -> None:
        """Free the place of a request that has ended or has been paused."""
        if request.window is not None:
            request.window.active_ids.discard(request.source.id)
            request.window.deferred.pop(request.source.id, None)

    def take_ready(self) -> list[RoutedRequest]:
        """Return the deferred requests for which their windows now have a place."""
        ready = []
        for window in list(self._backlogged):
            while window.deferred and len(window.active_ids) < window.size:
                request_id = next(iter(window.deferred))
                ready.append(window.deferred.pop(request_id))
                window.active_ids.add(request_id)
            if not window.deferred:
                del self._backlogged[window]
        return ready
