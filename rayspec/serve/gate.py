"""Admission to the server. It bounds the queue, and the memory of the requests in the queue."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rayspec.api.errors import ApiError
from rayspec.serve.memory import MemoryPool, Share, largest_share
from rayspec.serve.uploads import Uploads

_BASE_ANSWER_BYTES = 1 << 30  # This fits the most logprobs that one call may ask for.
_ANSWER_BYTES_PER_PLACE = 2 << 20
_SMALL_ANSWER_BYTES = 1 << 20


class Gate:
    """Counts the places in the server's queue, and owns the memory pools for bodies and for answers.

    A sequence takes one place while it is queued or running. So does a request while it is prepared, and while its
    answer is sent. Other threads may only set `is_draining` and call `wait_until_idle`.
    """

    def __init__(self, num_places: int) -> None:
        self.num_places = num_places
        self.is_draining = False
        self.uploads = Uploads(num_places)
        self.answers = MemoryPool(
            limit=_BASE_ANSWER_BYTES + num_places * _ANSWER_BYTES_PER_PLACE,
            small_share_bytes=_SMALL_ANSWER_BYTES,
            choose_victim=largest_share,
        )
        self._num_taken_places = 0
        self._idle = threading.Event()
        self._idle.set()
        self._abort_callbacks: set[Callable[[ApiError], None]] = set()

    @property
    def is_busy(self) -> bool:
        return self._num_taken_places > 0

    def wait_until_idle(self, seconds: float) -> bool:
        """Block until no place is taken. Returns False if that takes longer than `seconds`."""
        return self._idle.wait(seconds)

    def require_open(self) -> None:
        if self.is_draining:
            raise ApiError(503, "The server is shutting down. Send the request to another.", "shutting_down")

    def require_room(self) -> None:
        self.require_open()
        if self._num_taken_places >= self.num_places:
            raise ApiError(429, "The server's queue is full. Try again shortly, or raise --max-queued.", "queue_full")

    @contextlib.contextmanager
    def taking_place(self) -> Iterator[None]:
        """Take one place in the queue for the duration of the block, or refuse the request."""
        self.require_room()
        with self.taking_more_places(1):
            yield

    @contextlib.contextmanager
    def taking_more_places(self, num_places: int) -> Iterator[None]:
        """Take further places for a call that already has one, even if that overfills the queue.

        A call gets in whole while there is any room, so that a large call is not refused for ever.
        """
        self._num_taken_places += num_places
        self._idle.clear()
        try:
            yield
        finally:
            self._num_taken_places -= num_places
            if not self.is_busy:
                self._idle.set()

    @contextlib.contextmanager
    def answering(self, expected_bytes: int) -> Iterator[Share]:
        """Take a place in the queue and a share of the memory for answers. Both last until the answer has been sent."""
        with self.taking_place():
            if not self.answers.has_room(expected_bytes):
                message = "Other large answers fill the server's memory. Try again shortly, or raise --max-queued."
                raise ApiError(429, message, "queue_full")
            with self.answers.share(expected_bytes) as share:
                yield share

    @contextlib.contextmanager
    def on_abort(self, callback: Callable[[ApiError], None]) -> Iterator[None]:
        """Have `abort_answers` call this function, for the duration of the block."""
        self._abort_callbacks.add(callback)
        try:
            yield
        finally:
            self._abort_callbacks.remove(callback)

    def abort_answers(self, error: ApiError) -> None:
        """Refuse new requests, and end every unfinished answer with this error. This does not need the engine."""
        self.is_draining = True
        for callback in self._abort_callbacks:
            callback(error)
