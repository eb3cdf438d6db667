"""Sends a call's answer, whole or as server-sent events, for as long as the client listens."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from typing import Any

from ray.exceptions import TaskCancelledError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rayspec.api.call import Call
from rayspec.api.errors import ApiError
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output
from rayspec.serve.access import Exchange

_KEEP_ALIVE_SECONDS = 15
_PART_ITEMS = 512
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _Encoded(str):
    """Text that is already JSON. Millions of logprobs kept as objects would make each garbage collection a pause."""


def json_response(body: Any, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status in (429, 503) else {"www-authenticate": "Bearer"} if status == 401 else {}
    return Response(_encode_in_parts(body).encode(), status, headers, "application/json")


def error_response(error: RayspecError, scope: Scope) -> Response:
    refusal = Exchange.of(scope).error = ApiError.of(error)
    return json_response(refusal.body(scope["path"]), refusal.status)


class CallResponse(Response):
    """The HTTP response to one API call, whole or streamed.

    Headers wait for the first token, or the first keep-alive, so that an early failure gets its own status.
    """

    def __init__(self, call: Call, pieces: AsyncGenerator[tuple[int, Output], None]) -> None:
        super().__init__()
        self._call = call
        self._pieces = pieces
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Serve cancels a handler whose client has gone, but has lost that signal in races. So listen as well.
        tasks = [asyncio.create_task(self._answer(scope, receive, send)), asyncio.create_task(hang_up(receive))]
        if self._call.stream:
            tasks.append(asyncio.create_task(self._keep_alive(send)))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        try:
            async with contextlib.aclosing(self._pieces) as pieces:
                if not self._call.stream:
                    whole = []
                    async for index, piece in pieces:
                        whole.append((index, piece))
                        exchange.gathered_tokens += len(piece.token_ids)
                    response = await asyncio.to_thread(self._whole_response, whole)
                    await response(scope, receive, send)
                    return
                async for index, piece in pieces:
                    if piece.prompt_logprobs:  # as large as the prompt, so it is written off the event loop
                        await self._send(send, await asyncio.to_thread(self._events, index, piece, _encode_in_parts))
                    else:
                        await self._send(send, self._events(index, piece, _encode))
        except RayspecError as error:
            if not self._started:
                await error_response(error, scope)(scope, receive, send)
                return
            refusal = exchange.error = ApiError.of(error)
            await self._send(send, self._event(self._call.failure(refusal), _encode))
        await self._send(send, b"" if self._call.names_events else b"data: [DONE]\n\n", last=True)

    def _whole_response(self, pieces: list[tuple[int, Output]]) -> Response:
        return json_response(self._call.response(pieces, lambda choice: _Encoded(_encode_in_parts(choice))))

    def _events(self, index: int, piece: Output, encode: Callable[[Any], str]) -> bytes:
        return b"".join(self._event(chunk, encode) for chunk in self._call.chunks(index, piece))

    def _event(self, chunk: dict[str, Any], encode: Callable[[Any], str]) -> bytes:
        name = f"event: {chunk['type']}\n" if self._call.names_events else ""
        return f"{name}data: {encode(chunk)}\n\n".encode()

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


def _encode(body: Any) -> str:
    """Encode as compact JSON, in ASCII only, since some clients take U+2028 for the end of a line."""
    return json.dumps(body, separators=(",", ":"))


def _encode_in_parts(value: Any, key: str = "") -> str:
    """Encode as `_encode` does, in many short calls. A long one would hold Python's global lock and pause streams."""
    if isinstance(value, _Encoded):
        return value
    if isinstance(value, dict):
        return "{" + ",".join(f"{_encode(name)}:{_encode_in_parts(each, name)}" for name, each in value.items()) + "}"
    if key == "choices":
        return "[" + ",".join(map(_encode_in_parts, value)) + "]"
    if isinstance(value, list):
        return (
            "[" + ",".join(_encode(value[n : n + _PART_ITEMS])[1:-1] for n in range(0, len(value), _PART_ITEMS)) + "]"
        )
    return _encode(value)
