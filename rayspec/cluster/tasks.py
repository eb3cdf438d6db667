"""Background tasks in an async actor, and the ways in which they wait for each other."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

logger = logging.getLogger(__name__)


class Tasks:
    """Keeps background tasks alive, and calls `on_failure` with the exception of any task that fails."""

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
        if task.cancelled():
            return
        error = task.exception()
        if error:
            logger.error("A background task failed", exc_info=error)
            self._on_failure(error)


class Condition:
    """Lets tasks wait until some state has changed.

    Unlike `asyncio.Condition`, it has no lock, so code that is not async can notify it.
    """

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        """Wake the tasks that are waiting now."""
        self._event.set()
        self._event.clear()

    async def wait(self, seconds: float | None = None) -> None:
        """Wait for the next notification, or for this long."""
        await wait_for_event(self._event, seconds)

    async def wait_until(self, is_true: Callable[[], object], seconds: float | None = None) -> None:
        """Wait until `is_true` returns a true value, or for this long. It is called after each notification."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not is_true():
                    await self._event.wait()


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until the event is set, or for this long."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
