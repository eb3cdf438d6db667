"""A process's link to a running engine: it submits requests, and yields their answers in pieces."""

import asyncio
import contextlib
import dataclasses
import queue
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rayspec.actors.client.client import Client
from rayspec.actors.client.controls import Controls
from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.launch import launch
from rayspec.actors.replica.status import Status
from rayspec.actors.router.actor import Router
from rayspec.cluster.calls import await_result, remote, result
from rayspec.config.settings import Config
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output, error_of, gather, join, piece_of
from rayspec.protocol import EngineOutput, EngineRequest
from rayspec.scheduler.timeline import Interval

_ASK_SECONDS = 60
_STATUS_SECONDS = 10

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Connection:
    """Runs requests on an engine. The Python API, the HTTP server and the batch job all use this class.

    No wait for an output has a time limit of its own here, because the client's time limits end every request.
    """

    def __init__(self, handle: EngineHandle) -> None:
        self.handle = handle
        self.encoder = handle.encoder
        self.controls = Controls(handle)
        self._client = Client(handle.actor, handle.timeouts, handle.encoder.vocabulary)

    @classmethod
    def to_new_engine(cls, config: Config, address: str | None, undo: contextlib.ExitStack) -> Self:
        """Launch an engine for a command, with progress shown, and connect to it. Both end when `undo` closes."""
        connection = cls(launch(config, address, progress=True, undo=undo))
        undo.callback(connection.close)
        return connection

    def pieces(self, requests: list[EngineRequest]) -> Generator[tuple[int, Output], None, None]:
        """Run requests, and yield each piece with its request's index. Closing the generator aborts the rest."""
        outputs: queue.SimpleQueue[EngineOutput] = queue.SimpleQueue()
        with _RunningCall(self._client, requests) as call:
            self._client.submit(requests, outputs.put)
            while not call.is_finished:
                yield call.piece_of(outputs.get())

    async def apieces(
        self, requests: list[EngineRequest], window: int | None = None, errors: dict[int, RayspecError] | None = None
    ) -> AsyncGenerator[tuple[int, Output], None]:
        """The async form of `pieces`. At most `window` requests run at once, so that other callers get a turn.

        One request's error ends all the requests, unless there is a dict of `errors` to put it in.
        """
        outputs: asyncio.Queue[EngineOutput] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen(output: EngineOutput) -> None:
            with contextlib.suppress(RuntimeError):  # The caller's loop may have closed.
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        with _RunningCall(self._client, requests) as call:
            self._client.submit(requests, listen, window)
            while not call.is_finished:
                output = await outputs.get()
                if output.error and errors is not None:
                    index = call.finish(output.request_id)
                    errors[index] = error_of(output)
                else:
                    yield call.piece_of(output)

    def answers(self, requests: list[EngineRequest]) -> list[Output]:
        """Run requests, and return their whole answers in order."""
        return gather(len(requests), self.pieces(_unstreamed(requests)))

    async def aanswers(self, requests: list[EngineRequest]) -> list[Output]:
        pieces = [piece async for piece in self.apieces(_unstreamed(requests))]
        return gather(len(requests), pieces)

    async def aoutcomes(self, requests: list[EngineRequest]) -> list[Output | RayspecError]:
        """Return each request's answer, or its error."""
        errors: dict[int, RayspecError] = {}
        pieces_by_request: list[list[Output]] = [[] for _ in requests]
        async for index, piece in self.apieces(_unstreamed(requests), errors=errors):
            pieces_by_request[index].append(piece)

        outcomes: list[Output | RayspecError] = []
        for index, pieces in enumerate(pieces_by_request):
            if index in errors:
                outcomes.append(errors[index])
            else:
                outcomes.append(join(pieces))
        return outcomes

    def ask(
        self,
        method: Callable[Concatenate[Router, Arguments], Coroutine[Any, Any, Result]],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Call a method of the router that answers quickly, as in `ask(Router.status)`."""
        call = remote(self.handle.actor, method, *arguments, **keywords)
        return result(call, _ASK_SECONDS, "answering")

    async def status(self) -> Status:
        return await await_result(remote(self.handle.actor, Router.status), _STATUS_SECONDS, "reporting its health")

    async def trace(self, seconds: float) -> dict[int, list[Interval]]:
        """Record each replica's steps for this long."""
        time_limit = seconds + 3 * self.handle.timeouts.stall
        return await await_result(remote(self.handle.actor, Router.trace, seconds), time_limit, "taking a trace")

    def close(self) -> None:
        self._client.close()
        self.encoder.grammars.close()


def _unstreamed(requests: list[EngineRequest]) -> list[EngineRequest]:
    return [dataclasses.replace(request, streamed=False) for request in requests]


class _RunningCall:
    """The requests of one call. Those that are unfinished when the `with` block ends are aborted."""

    def __init__(self, client: Client, requests: list[EngineRequest]) -> None:
        self._client = client
        self._requests = requests
        self._unfinished_indices = {request.id: index for index, request in enumerate(requests)}

    @property
    def is_finished(self) -> bool:
        return not self._unfinished_indices

    def piece_of(self, output: EngineOutput) -> tuple[int, Output]:
        """Turn an output into a piece of an answer, and return the piece with its request's index."""
        index = self._unfinished_indices[output.request_id]
        if output.finish_reason:
            self.finish(output.request_id)
        return index, piece_of(self._requests[index], output)

    def finish(self, request_id: str) -> int:
        """Note that a request has ended, and return its index."""
        return self._unfinished_indices.pop(request_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.abort(list(self._unfinished_indices))
