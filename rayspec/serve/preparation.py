"""Reads and prepares a request on a thread, so that it holds up no stream."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from rayspec.api.bodies import Json, parse_json
from rayspec.api.errors import ApiError
from rayspec.frontend.cancellation import cancelled_by, wait_unless_cancelled
from rayspec.serve.gate import Gate
from rayspec.serve.responses import hang_up
from rayspec.serve.uploads import SMALL_BODY_BYTES

_LARGE_AT_ONCE = 2
_TURN_SECONDS = 120

_Result = TypeVar("_Result")


class Preparer:
    """Parses and prepares requests on threads. The work counts in the queue, and stops if the client hangs up.

    Each request has a thread of its own, so a small one never waits. Large ones take turns, which bounds the
    memory that they use and leaves the cores to the models.
    """

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._threads = ThreadPoolExecutor(gate.max_sequences, "rayspec-prepare")
        self._turns = threading.Semaphore(_LARGE_AT_ONCE)

    async def run(self, request: Request, work: Callable[[Json], _Result]) -> _Result:
        async with self._gate.uploads.body_of(request) as data:
            return await self._run_on_thread(request, work, data)

    async def _run_on_thread(self, request: Request, work: Callable[[Json], _Result], data: bytes) -> _Result:
        cancelled = threading.Event()
        place = contextlib.ExitStack()
        place.enter_context(self._gate.holding_place())
        job = asyncio.get_running_loop().run_in_executor(self._threads, self._work, work, data, cancelled)
        job.add_done_callback(lambda _: place.close())
        job.add_done_callback(asyncio.Future.exception)  # after a hang-up, nobody else reads it
        listener: asyncio.Future[Any] = asyncio.create_task(hang_up(request.receive))
        try:
            await asyncio.wait([job, listener], return_when=asyncio.FIRST_COMPLETED)
        finally:
            cancelled.set()
            listener.cancel()
        if not job.done():
            raise ClientDisconnect
        return job.result()

    def _work(self, work: Callable[[Json], _Result], data: bytes, cancelled: threading.Event) -> _Result:
        with cancelled_by(cancelled), contextlib.ExitStack() as turn:
            if len(data) > SMALL_BODY_BYTES:
                if not wait_unless_cancelled(lambda seconds: self._turns.acquire(timeout=seconds), _TURN_SECONDS):
                    raise ApiError(429, "Too many large requests are waiting. Try again shortly.", "queue_full")
                turn.callback(self._turns.release)
            return work(parse_json(data))
