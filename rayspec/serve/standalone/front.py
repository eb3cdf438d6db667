"""Does for the app under uvicorn what Ray Serve's proxy does for it in a deployment."""

import asyncio
import contextlib
import uuid

from starlette.datastructures import MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayspec.api.errors import ApiError
from rayspec.protocol.version import __version__
from rayspec.serve.options import MAX_DISCARDED_BYTES

_APPLICATION_NAME = "rayspec"
_DISCARD_SECONDS = 10


class Front:
    """The outermost ASGI app. It answers 503 until `app` is set, and it answers Ray Serve's two probe routes."""

    def __init__(self) -> None:
        self.app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = MutableHeaders(scope=scope).setdefault("x-request-id", str(uuid.uuid4()))
        channel = _Channel(receive, send, request_id)
        handler = self._handler_for(scope["path"])
        try:
            await handler(scope, channel.receive, channel.send)
        finally:
            await channel.finish()

    def _handler_for(self, path: str) -> ASGIApp:
        if self.app is None:
            return _starting_response(path)
        if path == "/-/healthz":
            return PlainTextResponse("success")
        if path == "/-/routes":
            return JSONResponse({"/": _APPLICATION_NAME})
        return self.app


class _Channel:
    """The `receive` and `send` of one request. It adds the `x-request-id` header, and delivers an early refusal.

    A refusal can be sent while the body is still arriving. If uvicorn closed the connection then, the system would
    reset the connection, and the client would miss the refusal. So the response ends only once the body is discarded.
    """

    def __init__(self, receive: Receive, send: Send, request_id: str) -> None:
        self._receive = receive
        self._send = send
        self._request_id = request_id
        self._is_body_read = False
        self._is_end_deferred = False

    async def receive(self) -> Message:
        message = await self._receive()
        if not message.get("more_body"):
            self._is_body_read = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            id_header = (b"x-request-id", self._request_id.encode("latin-1"))
            message = {**message, "headers": [*message["headers"], id_header]}
        elif not self._is_body_read and not message.get("more_body"):
            self._is_end_deferred = True
            message = {**message, "more_body": True}
        await self._send(message)

    async def finish(self) -> None:
        """End the response, if its end was deferred."""
        if not self._is_end_deferred:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                await self._discard_body()
        await self._send({"type": "http.response.body", "body": b""})

    async def _discard_body(self) -> None:
        num_bytes = 0
        while not self._is_body_read and num_bytes <= MAX_DISCARDED_BYTES:
            message = await self.receive()
            num_bytes += len(message.get("body", b""))


def _starting_response(path: str) -> Response:
    error = ApiError(503, "The server is starting. Try again once /health answers 200.", "starting")
    body = error.body(path)
    if path == "/health":
        body = {"status": "starting", "version": __version__, "replicas": [], **body}
    return JSONResponse(body, error.status, headers={"retry-after": "2"})
