"""Sends a call's answer, whole or as server-sent events, for as long as the client listens."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from ray.exceptions import TaskCancelledError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rayspec.api.call import Call
from rayspec.api.errors import ApiError
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output
from rayspec.serve.access import Exchange
from rayspec.serve.answer_sizes import expected_size, repeated_size
from rayspec.serve.backlog import Backlog, Pieces
from rayspec.serve.gate import Gate

_KEEP_ALIVE_SECONDS = 15
_PART_ITEMS = 512
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _Encoded(bytes):
    """A value that is already JSON. Millions of logprobs kept as objects would make each garbage collection a pause."""


def json_response(body: Any, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status in (429, 503) else {"www-authenticate": "Bearer"} if status == 401 else {}
    return Response(_encode_in_parts(body), status, headers, "application/json")


def error_response(error: RayspecError, scope: Scope) -> Response:
    refusal = Exchange.of(scope).error = ApiError.of(error)
    return json_response(refusal.body(scope["path"]), refusal.status)


class CountedResponse(Response):
    """A finished response that may be large. It counts in the queue and in its memory until the client has read it."""

    def __init__(self, response: Response, gate: Gate) -> None:
        super().__init__()
        self._response = response
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = len(self._response.body)
        with self._gate.answering(size) as share:
            share.add(size)
            await self._response(scope, receive, send)


class CallResponse(Response):
    """The HTTP response to one API call, whole or streamed. It counts in the queue until the client has read it.

    Headers wait for the first token, or the first keep-alive, so that an early failure gets its own status.
    """

    def __init__(self, call: Call, pieces: Pieces, gate: Gate) -> None:
        super().__init__()
        self._call = call
        self._pieces = pieces
        self._gate = gate
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = self._gate.answers.limit
        with self._gate.answering(expected_size(self._call, limit)) as share:
            share.add(repeated_size(self._call))
            backlog = Backlog(share, limit)
            filling = asyncio.create_task(backlog.fill(self._pieces))
            # Serve cancels a handler whose client has gone, but has lost that signal in races. So listen as well.
            tasks = [
                asyncio.create_task(self._answer(backlog, scope, receive, send)),
                asyncio.create_task(hang_up(receive)),
            ]
            if self._call.stream:
                tasks.append(asyncio.create_task(self._keep_alive(send)))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for task in filling, *tasks:
                    task.cancel()

    async def _answer(self, backlog: Backlog, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        try:
            if self._call.stream:
                await self._stream(backlog, send)
            else:
                response = await self._gather(backlog, exchange)
                backlog.mark_encoded(len(response.body))
                await response(scope, receive, send)
                return
        except RayspecError as error:
            if not self._started:
                await error_response(error, scope)(scope, receive, send)
                return
            refusal = exchange.error = ApiError.of(error)
            await self._send(send, self._event(self._call.failure(refusal), _encode))
        await self._send(send, b"" if self._call.names_events else b"data: [DONE]\n\n", last=True)

    async def _stream(self, backlog: Backlog, send: Send) -> None:
        async for index, piece in backlog.read():
            if piece.prompt_logprobs:  # as large as the prompt, so it is written off the event loop
                events = await asyncio.to_thread(self._events, index, piece, _encode_in_parts)
            else:
                events = self._events(index, piece, _encode)
            await self._send(send, events)
            if events:  # Otherwise the call still holds the piece, as it does for `stream_interval`.
                backlog.mark_sent(index)

    async def _gather(self, backlog: Backlog, exchange: Exchange) -> Response:
        pieces = []
        try:
            async for index, piece in backlog.read():
                pieces.append((index, piece))
                exchange.gathered_tokens += len(piece.token_ids)
            body = await asyncio.to_thread(self._call.response, pieces.copy(), _encode_choice)
        finally:
            pieces.clear()  # An error's traceback would keep them until the next garbage collection.
        return await asyncio.to_thread(json_response, body)

    def _events(self, index: int, piece: Output, encode: Callable[[Any], bytes]) -> bytes:
        return b"".join(self._event(chunk, encode) for chunk in self._call.chunks(index, piece))

    def _event(self, chunk: dict[str, Any], encode: Callable[[Any], bytes]) -> bytes:
        name = f"event: {chunk['type']}\n" if self._call.names_events else ""
        return b"%sdata: %s\n\n" % (name.encode(), encode(chunk))

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            await self._send(send, b": keep-alive\n\n")

    async def _send(self, send: Send, data: bytes, last: bool = False) -> None:
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        if data or last:
            await send({"type": "http.response.body", "body": data, "more_body": not last})


async def hang_up(receive: Receive) -> None:
    """Return when the client hangs up."""
    # When a client leaves, Ray may cancel Serve's fetch of the next message before that message says so.
    with contextlib.suppress(TaskCancelledError):
        while (await receive())["type"] != "http.disconnect":
            pass


def _encode(body: Any) -> bytes:
    """Encode as compact JSON, in ASCII only, since some clients take U+2028 for the end of a line."""
    return json.dumps(body, separators=(",", ":")).encode()


def _encode_in_parts(value: Any) -> bytes:
    """Encode as `_encode` does, in many short calls. A long one would hold Python's global lock and pause streams."""
    return b"".join(_parts(value))


def _encode_choice(choice: Any) -> _Encoded:
    return _Encoded(_encode_in_parts(choice))


def _parts(value: Any, key: str = "") -> Iterator[bytes]:
    if isinstance(value, _Encoded):
        yield value
    elif isinstance(value, dict):
        yield b"{"
        for number, (name, member) in enumerate(value.items()):
            if number:
                yield b","
            yield _encode(name) + b":"
            yield from _parts(member, name)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        step = 1 if key == "choices" else _PART_ITEMS
        for start in range(0, len(value), step):
            if start:
                yield b","
            if key == "choices":
                yield from _parts(value[start])
            else:
                yield _encode(value[start : start + step])[1:-1]
        yield b"]"
    else:
        yield _encode(value)
