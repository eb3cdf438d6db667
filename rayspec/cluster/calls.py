"""Waits for Ray calls, with a time limit, and turns their failures into our own errors."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from rayspec.errors import EngineError, RayspecError

logger = logging.getLogger("rayspec")

# A wait is made of this many shorter ones. If this process is itself suspended, that uses up only one of them.
_SLICES = 10
# A poll for outputs returns after this long, even if nothing has happened.
POLL_SECONDS = 2.0


class WorkerLost(EngineError):
    """An actor died, or took so long that it counts as dead."""


def actor_died(doing: str) -> WorkerLost:
    return WorkerLost(f"An actor died while {doing}. Look for an out-of-memory kill in Ray's logs.")


def actor_failed(doing: str, cause: str) -> EngineError:
    return EngineError(f"An actor failed while {doing}: {cause}")


def result(call: Any, seconds: float, doing: str) -> Any:
    """Wait for a Ray call, or for a list of them, and return the result."""
    with _translated(seconds, doing):
        for _ in range(_SLICES - 1):
            with contextlib.suppress(GetTimeoutError):
                return ray.get(call, timeout=seconds / _SLICES)
        return ray.get(call, timeout=seconds / _SLICES)


async def results(calls: list[Any], seconds: float, doing: str) -> list[Any]:
    """Await Ray calls and return their results. Raises at the first failure, as the others may wait for that call."""
    with _translated(seconds, doing):
        answers = asyncio.gather(*calls)
        try:
            for _ in range(_SLICES):
                if not answers.done():
                    await asyncio.wait([answers], timeout=seconds / _SLICES)
                if answers.done():
                    return answers.result()
            raise TimeoutError
        finally:
            if answers.cancel():
                answers.add_done_callback(lambda done: done.cancelled() or done.exception())


@contextlib.contextmanager
def logging_failure(message: str, level: int = logging.INFO) -> Iterator[None]:
    """Log a failure of the calls in this block with its traceback, and go on after the block."""
    try:
        yield
    except RayspecError:
        logger.log(level, "%s", message, exc_info=True)


async def ping(actors: list[Any], seconds: float) -> str | None:
    """Return why one of these actors does not answer, or None if all do."""
    try:
        await results([actor.pid.remote() for actor in actors], seconds, "idle")
    except RayspecError as error:
        logger.info("An idle actor did not answer.", exc_info=True)
        return str(error)
    return None


@contextlib.contextmanager
def _translated(seconds: float, doing: str) -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, RayspecError):
            raise error.cause from None
        raise actor_failed(doing, repr(error.cause)) from error
    except TimeoutError:
        raise WorkerLost(f"No answer in {seconds:g} s while {doing}. If that is normal, raise `timeouts`.") from None
    except RayActorError as error:
        raise actor_died(doing) from error
    except RayError as error:
        raise WorkerLost(f"Ray failed while {doing}: {str(error).splitlines()[0]}") from error
