"""Sends a call's answer, whole or as server-sent events, for as long as the client listens."""

import asyncio
import contextlib
from collections.abc import Callable

from ray.exceptions import TaskCancelledError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rayspec.api.bodies import Json
from rayspec.api.call import Call
from rayspec.api.errors import ApiError
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output
from rayspec.serve.answer_sizes import expected_answer_bytes, repeated_prompt_bytes
from rayspec.serve.backlog import Backlog, Pieces
from rayspec.serve.exchange import Exchange
from rayspec.serve.gate import Gate
from rayspec.serve.json_encoding import encode_choice, encode_json, encode_json_in_parts

_KEEP_ALIVE_SECONDS = 15
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def json_response(body: object, status: int = 200) -> Response:
    headers = {}
    if status in (429, 503):
        headers["retry-after"] = "1"
    elif status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(encode_json_in_parts(body), status, headers, media_type="application/json")


def error_response(error: RayspecError, scope: Scope) -> Response:
    """Make the response to an error, in the protocol of the request's route, and note the error for the log."""
    api_error = ApiError.of(error)
    Exchange.of(scope).error = api_error
    return json_response(api_error.body(scope["path"]), api_error.status)


async def wait_for_disconnect(receive: Receive) -> None:
    """Return when the client disconnects."""
    # When a client leaves, Ray may cancel Ray Serve's fetch of the next message before that message says so.
    with contextlib.suppress(TaskCancelledError):
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                return


class CountedResponse(Response):
    """A finished response that may be large. Its place and its memory are counted until the client has read it."""

    def __init__(self, response: Response, gate: Gate) -> None:
        super().__init__()
        self._response = response
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_bytes = len(self._response.body)
        with self._gate.answering(num_bytes) as share:
            share.add(num_bytes)
            await self._response(scope, receive, send)


class CallResponse(Response):
    """The response to one API call, whole or streamed. It counts in the queue until the client has read it."""

    def __init__(self, call: Call, pieces: Pieces, gate: Gate) -> None:
        super().__init__()
        self._call = call
        self._pieces = pieces
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        memory_limit = self._gate.answers.limit
        expected_bytes = expected_answer_bytes(self._call, memory_limit)
        with self._gate.answering(expected_bytes) as share:
            share.add(repeated_prompt_bytes(self._call))
            backlog = Backlog(share, memory_limit)
            with self._gate.on_abort(backlog.abort):
                await self._answer_until_disconnect(backlog, scope, receive, send)

    async def _answer_until_disconnect(self, backlog: Backlog, scope: Scope, receive: Receive, send: Send) -> None:
        filling = asyncio.create_task(backlog.fill(self._pieces))

        # The response is over when the first of these tasks ends.
        tasks = []
        if self._call.stream:
            stream = _EventStream(self._call, send)
            tasks.append(asyncio.create_task(self._send_stream(backlog, stream, scope, receive, send)))
            tasks.append(asyncio.create_task(stream.keep_alive()))
        else:
            tasks.append(asyncio.create_task(self._send_whole(backlog, scope, receive, send)))
        # uvicorn does not cancel a handler whose client has gone. Ray Serve does, but can lose that signal in a race.
        tasks.append(asyncio.create_task(wait_for_disconnect(receive)))

        try:
            finished_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in finished_tasks:
                task.result()
        finally:
            filling.cancel()  # This aborts the call's unfinished sequences in the engine.
            for task in tasks:
                task.cancel()

    async def _send_stream(
        self, backlog: Backlog, stream: "_EventStream", scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            async for sequence_index, piece in backlog.read():
                was_sent = await stream.send_piece(sequence_index, piece)
                if was_sent:
                    backlog.mark_sent(sequence_index)
        except RayspecError as error:
            if not stream.has_started:
                await error_response(error, scope)(scope, receive, send)
                return
            api_error = ApiError.of(error)
            Exchange.of(scope).error = api_error
            await stream.send_error(api_error)
        await stream.end()

    async def _send_whole(self, backlog: Backlog, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._gather(backlog, Exchange.of(scope))
            backlog.mark_encoded(len(response.body))
        except RayspecError as error:
            response = error_response(error, scope)
        await response(scope, receive, send)

    async def _gather(self, backlog: Backlog, exchange: Exchange) -> Response:
        """Wait for all the call's pieces, and encode its response on a thread."""
        pieces = []
        try:
            async for sequence_index, piece in backlog.read():
                pieces.append((sequence_index, piece))
                exchange.num_gathered_tokens += len(piece.token_ids)
            body = await asyncio.to_thread(self._call.response, pieces.copy(), encode_choice)
        finally:
            pieces.clear()  # An error's traceback would keep the pieces until the next garbage collection.
        return await asyncio.to_thread(json_response, body)


class _EventStream:
    """Writes a call's answer as server-sent events.

    The headers wait for the first piece or the first keep-alive, so that an early failure can get its own HTTP status.
    """

    def __init__(self, call: Call, send: Send) -> None:
        self.has_started = False
        self._call = call
        self._send = send

    async def send_piece(self, sequence_index: int, piece: Output) -> bool:
        """Send a piece's events. Returns False if the call keeps the piece for later, as for `stream_interval`."""
        if piece.prompt_logprobs:  # Such a piece is as large as the prompt, so it is encoded off the event loop.
            events = await asyncio.to_thread(self._encode_piece, sequence_index, piece, encode_json_in_parts)
        else:
            events = self._encode_piece(sequence_index, piece, encode_json)
        await self._write(events)
        return bool(events)

    async def send_error(self, error: ApiError) -> None:
        await self._write(self._encode_event(self._call.failure(error), encode_json))

    async def end(self) -> None:
        ending = b"data: [DONE]\n\n"
        if self._call.names_events:
            ending = b""
        await self._write(ending, is_last=True)

    async def keep_alive(self) -> None:
        """Send a comment at intervals, so that proxies and clients do not give up on a silent stream."""
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            await self._write(b": keep-alive\n\n")

    def _encode_piece(self, sequence_index: int, piece: Output, encode: Callable[[Json], bytes]) -> bytes:
        chunks = self._call.chunks(sequence_index, piece)
        return b"".join([self._encode_event(chunk, encode) for chunk in chunks])

    def _encode_event(self, chunk: Json, encode: Callable[[Json], bytes]) -> bytes:
        if self._call.names_events:
            return b"event: %s\ndata: %s\n\n" % (chunk["type"].encode(), encode(chunk))
        return b"data: %s\n\n" % encode(chunk)

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        if not self.has_started:
            self.has_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        if data or is_last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
