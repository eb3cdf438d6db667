"""Lets a thread stop preparing a request whose client has hung up."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from rayspec.errors import RayspecError

_POLL_SECONDS = 0.05
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(RayspecError):
    """Nobody waits for this work any more."""


@contextlib.contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


def stop_if_cancelled() -> None:
    """Raise `Cancelled` if the client has hung up. Call it between the parts of work that grows with the request."""
    event = _cancelled.get()
    if event is not None and event.is_set():
        raise Cancelled("The client hung up.")


def wait_unless_cancelled(wait: Callable[[float], bool], seconds: float) -> bool:
    """Call `wait` with a short timeout until it returns True. Returns False if that takes over `seconds`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        stop_if_cancelled()
        if wait(_POLL_SECONDS):
            return True
    return False
