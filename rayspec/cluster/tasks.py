"""Background work in an async actor."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 60.0


class Tasks:
    """Keeps tasks alive, and reports one that fails."""

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._on_failure = on_failure

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A background task failed", exc_info=error)
            self._on_failure(error)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until the event is set, or for this long."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def back_off() -> Iterator[float]:
    """The pauses before successive attempts."""
    pause = 0.0
    while True:
        yield pause
        pause = min(_LONGEST_PAUSE, 2 * pause or 1.0)
