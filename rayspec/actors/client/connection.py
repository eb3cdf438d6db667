"""A process's link to a running engine: it submits requests, and yields their answers in pieces."""

import asyncio
import contextlib
import dataclasses
import queue
from collections.abc import AsyncGenerator, Generator
from typing import Any, Self

from rayspec.actors.client.client import Client
from rayspec.actors.client.controls import Controls
from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.launch import launch
from rayspec.actors.replica.status import Status
from rayspec.cluster.calls import result, results
from rayspec.config.settings import Config
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output, error_of, gather, join, piece_of
from rayspec.protocol import EngineOutput, EngineRequest
from rayspec.scheduler.timeline import Interval

_ASK_SECONDS = 60
_STATUS_SECONDS = 10


class Connection:
    def __init__(self, handle: EngineHandle) -> None:
        self.handle = handle
        self.encoder = handle.encoder
        self.controls = Controls(handle)
        self._client = Client(handle.actor, handle.timeouts, handle.encoder.vocabulary)

    @classmethod
    def to_new_engine(cls, config: Config, address: str | None, undo: contextlib.ExitStack) -> Self:
        """Launch an engine for a command, with progress shown, and connect to it. Both end when `undo` closes."""
        return undo.enter_context(contextlib.closing(cls(launch(config, address, True, undo))))

    def pieces(self, requests: list[EngineRequest]) -> Generator[tuple[int, Output], None, None]:
        """Run requests, and yield each piece with its request's index. Closing the generator aborts the rest."""
        outputs: queue.SimpleQueue[EngineOutput] = queue.SimpleQueue()
        with _Batch(self._client, requests) as batch:
            self._client.submit(requests, outputs.put)
            while batch.unfinished:
                yield batch.read(outputs.get())  # the client's time limits bound this wait

    async def apieces(
        self, requests: list[EngineRequest], window: int | None = None, errors: dict[int, RayspecError] | None = None
    ) -> AsyncGenerator[tuple[int, Output], None]:
        """The async form of `pieces`. At most `window` requests run at once, so that other callers get a turn.

        A request's error ends them all, unless there is a dict of `errors` to put it in.
        """
        outputs: asyncio.Queue[EngineOutput] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen(output: EngineOutput) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        with _Batch(self._client, requests) as batch:
            self._client.submit(requests, listen, window)
            while batch.unfinished:
                output = await outputs.get()  # The client's time limits bound this wait.
                if output.error and errors is not None:
                    errors[batch.unfinished.pop(output.request_id)[0]] = error_of(output)
                else:
                    yield batch.read(output)

    def answers(self, requests: list[EngineRequest]) -> list[Output]:
        """Run requests, and return their whole answers in order."""
        return gather(len(requests), self.pieces(_unstreamed(requests)))

    async def aanswers(self, requests: list[EngineRequest]) -> list[Output]:
        return gather(len(requests), [each async for each in self.apieces(_unstreamed(requests))])

    async def aoutcomes(self, requests: list[EngineRequest]) -> list[Output | RayspecError]:
        """Return each request's answer or its error."""
        errors: dict[int, RayspecError] = {}
        pieces: list[list[Output]] = [[] for _ in requests]
        async for index, piece in self.apieces(_unstreamed(requests), errors=errors):
            pieces[index].append(piece)
        return [errors.get(index) or join(own) for index, own in enumerate(pieces)]

    def ask(self, method: str, *arguments: object, seconds: float = _ASK_SECONDS) -> Any:
        return result(getattr(self.handle.actor, method).remote(*arguments), seconds, "answering")

    async def status(self) -> Status:
        return (await results([self.handle.actor.status.remote()], _STATUS_SECONDS, "reporting its health"))[0]

    async def trace(self, seconds: float) -> dict[int, list[Interval]]:
        """Record each replica's steps for this long."""
        limit = seconds + 3 * self.handle.timeouts.stall
        return (await results([self.handle.actor.trace.remote(seconds)], limit, "taking a trace"))[0]

    def close(self) -> None:
        self._client.close()
        self.encoder.grammars.close()


def _unstreamed(requests: list[EngineRequest]) -> list[EngineRequest]:
    return [dataclasses.replace(each, streamed=False) for each in requests]


class _Batch:
    """The requests of one call. Those unfinished when the call ends are aborted."""

    def __init__(self, client: Client, requests: list[EngineRequest]) -> None:
        self._client = client
        self.unfinished = {request.id: (index, request) for index, request in enumerate(requests)}

    def read(self, output: EngineOutput) -> tuple[int, Output]:
        index, request = self.unfinished[output.request_id]
        if output.finish_reason:
            del self.unfinished[output.request_id]
        return index, piece_of(request, output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.abort(list(self.unfinished))
