"""Waits for Ray calls, with a time limit, and turns their failures into our own errors."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from rayspec.errors import EngineError, RayspecError


class WorkerLost(EngineError):
    """An actor died, or took so long that it counts as dead."""


def actor_died(doing: str) -> WorkerLost:
    return WorkerLost(f"An actor died while {doing}. Look for an out-of-memory kill in Ray's logs.")


def actor_failed(doing: str, cause: str) -> EngineError:
    return EngineError(f"An actor failed while {doing}: {cause}")


def result(call: Any, seconds: float, doing: str) -> Any:
    with _translated(seconds, doing):
        return ray.get(call, timeout=seconds)


async def results(calls: list[Any], seconds: float, doing: str) -> list[Any]:
    """Await Ray calls and return their results. Raises at the first failure, as the others may wait for that call.

    The wait is in two halves. If this process is itself paused, only one of them is lost.
    """
    with _translated(seconds, doing):
        answers = asyncio.gather(*calls)
        try:
            for _ in range(2):
                if answers.done() or (await asyncio.wait([answers], timeout=seconds / 2))[0]:
                    return answers.result()
            raise TimeoutError
        finally:
            if answers.cancel():
                answers.add_done_callback(lambda done: done.cancelled() or done.exception())


async def ping(actors: list[Any], seconds: float) -> str | None:
    """Return why one of these actors does not answer, or None if all do."""
    try:
        await results([actor.pid.remote() for actor in actors], seconds, "idle")
    except RayspecError as error:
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
