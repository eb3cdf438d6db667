"""Makes typed calls to Ray actors, waits for them with a time limit, and turns their failures into our own errors.

A call names the method itself, so mypy checks its arguments and its result:

    call = remote(router, Router.status)
    status = result(call, seconds=10, doing="reporting its health")
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from rayspec.errors import EngineError, RayspecError

logger = logging.getLogger("rayspec")

# A poll for outputs returns after this long, even if nothing has happened.
POLL_SECONDS = 2.0

# A wait is made of this many shorter ones. If this process is itself suspended, that uses up only one of them.
_SLICES_PER_WAIT = 10

Actor = TypeVar("Actor")
Actor_co = TypeVar("Actor_co", covariant=True)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Handle(Generic[Actor_co]):
    """The type of Ray's handle to an actor of the given class. It exists only for mypy."""


class Call(Protocol[Result_co]):
    """The type of Ray's reference to the result of a call."""

    def __await__(self) -> Generator[Any, None, Result_co]: ...


class WorkerLost(EngineError):
    """An actor died, or took so long that it counts as dead."""


@overload
def remote(
    actor: Handle[Actor],
    method: Callable[Concatenate[Actor, Arguments], Coroutine[Any, Any, Result]],
    /,
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Call[Result]: ...


@overload
def remote(
    actor: Handle[Actor],
    method: Callable[Concatenate[Actor, Arguments], Result],
    /,
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Call[Result]: ...


def remote(actor: Handle[Any], method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Call[Any]:
    """Start a call of a method on an actor, and return without waiting for it."""
    return getattr(actor, method.__name__).remote(*arguments, **keywords)


@overload
def result(call: Call[Result], seconds: float, doing: str) -> Result: ...


@overload
def result(call: Sequence[Call[Result]], seconds: float, doing: str) -> list[Result]: ...


def result(call: Any, seconds: float, doing: str) -> Any:
    """Block until a call, or a list of calls, has its result.

    `doing` completes the message of a failure, as in "An actor died while loading".
    """
    slice_seconds = seconds / _SLICES_PER_WAIT
    with _own_errors(seconds, doing):
        for _ in range(_SLICES_PER_WAIT - 1):
            with contextlib.suppress(GetTimeoutError):
                return ray.get(call, timeout=slice_seconds)
        return ray.get(call, timeout=slice_seconds)


async def await_result(call: Awaitable[Result], seconds: float, doing: str) -> Result:
    """Await one call. This is the async form of `result`."""
    (answer,) = await await_results([call], seconds, doing)
    return answer


async def await_results(calls: Sequence[Awaitable[Result]], seconds: float, doing: str) -> list[Result]:
    """Await several calls. The first failure is raised at once, because the other calls may be waiting for that one."""
    with _own_errors(seconds, doing):
        answers = asyncio.gather(*calls)
        try:
            for _ in range(_SLICES_PER_WAIT):
                if not answers.done():
                    await asyncio.wait([answers], timeout=seconds / _SLICES_PER_WAIT)
                if answers.done():
                    return answers.result()
            raise TimeoutError
        finally:
            if answers.cancel():
                answers.add_done_callback(_ignore_outcome)


def actor_died(doing: str) -> WorkerLost:
    return WorkerLost(f"An actor died while {doing}. Look for an out-of-memory kill in Ray's logs.")


def actor_failed(doing: str, cause: str) -> EngineError:
    return EngineError(f"An actor failed while {doing}: {cause}")


@contextlib.contextmanager
def logging_failure(message: str, level: int = logging.INFO) -> Iterator[None]:
    """Log a failure of the calls in this block with its traceback, and go on after the block."""
    try:
        yield
    except RayspecError:
        logger.log(level, "%s", message, exc_info=True)


def _ignore_outcome(future: asyncio.Future[Any]) -> None:
    """Read a future's exception, so that asyncio does not log it as one that nobody retrieved."""
    if not future.cancelled():
        future.exception()


@contextlib.contextmanager
def _own_errors(seconds: float, doing: str) -> Iterator[None]:
    """Raise rayspec's errors in place of Ray's."""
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
        first_line = str(error).splitlines()[0]
        raise WorkerLost(f"Ray failed while {doing}: {first_line}") from error
