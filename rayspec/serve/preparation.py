"""Parses and prepares a request on a thread, so that the work holds up no stream."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from rayspec.api.bodies import Json, parse_json
from rayspec.api.errors import ApiError
from rayspec.frontend.cancellation import cancelled_by, wait_unless_cancelled
from rayspec.serve.gate import Gate
from rayspec.serve.responses import wait_for_disconnect
from rayspec.serve.uploads import SMALL_BODY_BYTES

_MAX_LARGE_BODIES_AT_ONCE = 2
_TURN_SECONDS = 120  # A large body waits at most this long for its turn.

_Result = TypeVar("_Result")


class Preparer:
    """Runs the work on a request's body on a thread. The work counts in the queue, and stops if the client disconnects.

    Each request has a thread of its own, so a small request never waits. Large requests take turns, which bounds the
    memory that they use and leaves the cores to the models.
    """

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._threads = ThreadPoolExecutor(gate.num_places, "rayspec-prepare")
        self._large_body_turns = threading.Semaphore(_MAX_LARGE_BODIES_AT_ONCE)

    async def run(self, request: Request, work: Callable[[Json], _Result]) -> _Result:
        """Read a request's body, and return what `work` makes of its JSON."""
        async with self._gate.uploads.body_of(request) as body:
            cancelled = threading.Event()
            job = self._start_job(work, body, cancelled)
            disconnect: asyncio.Future[Any] = asyncio.create_task(wait_for_disconnect(request.receive))
            try:
                await asyncio.wait([job, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                cancelled.set()
                disconnect.cancel()

            if not job.done():
                raise ClientDisconnect
            return job.result()

    def _start_job(
        self, work: Callable[[Json], _Result], body: bytes, cancelled: threading.Event
    ) -> asyncio.Future[_Result]:
        """Start the work on a thread. It keeps a place in the queue until it returns, even if its client has gone."""
        place = contextlib.ExitStack()
        place.enter_context(self._gate.taking_place())

        def on_done(job: asyncio.Future[_Result]) -> None:
            place.close()
            job.exception()  # After a disconnect nothing else reads the error, and asyncio would warn of that.

        job = asyncio.get_running_loop().run_in_executor(self._threads, self._parse_and_work, work, body, cancelled)
        job.add_done_callback(on_done)
        return job

    def _parse_and_work(self, work: Callable[[Json], _Result], body: bytes, cancelled: threading.Event) -> _Result:
        with cancelled_by(cancelled):
            if len(body) <= SMALL_BODY_BYTES:
                return work(parse_json(body))
            with self._taking_turn():
                return work(parse_json(body))

    @contextlib.contextmanager
    def _taking_turn(self) -> Iterator[None]:
        def acquire(seconds: float) -> bool:
            return self._large_body_turns.acquire(timeout=seconds)

        if not wait_unless_cancelled(acquire, _TURN_SECONDS):
            raise ApiError(429, "Too many large requests are waiting. Try again shortly.", "queue_full")
        try:
            yield
        finally:
            self._large_body_turns.release()
