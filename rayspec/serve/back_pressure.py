"""Makes `send` wait for a client that reads slowly, so that an unread answer stays where its memory is counted.

uvicorn's `send` waits while the connection's buffers are full, but then takes a body of any size. So a large body is
sent in windows. Ray Serve's `send` never waits, and whatever a client has not read would pile up in Ray Serve's proxy.
So on Ray Serve, the proxy is also asked after each window whether the client keeps up.
"""

import asyncio
import logging

from ray.exceptions import RayError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayspec.cluster.ray_internals import ProxyConnection
from rayspec.serve.exchange import Exchange
from rayspec.serve.options import STALL_SECONDS

logger = logging.getLogger("rayspec")

_WINDOW_BYTES = 256 << 10
_DISCONNECT_SECONDS = 10
_FIRST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 1.0


class BackPressure:
    """ASGI middleware. It must be the app's outermost, since it needs the very `receive` that Ray Serve has made."""

    def __init__(self, app: ASGIApp, stall_seconds: float = STALL_SECONDS) -> None:
        self._app = app
        self._stall_seconds = stall_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        if ProxyConnection.carries(receive):
            send = _ProxySend(send, ProxyConnection(scope, receive), Exchange.of(scope), self._stall_seconds)
        await self._app(scope, receive, _WindowedSend(send))


class _WindowedSend:
    """An ASGI `send` that cuts a body into windows, and drops whatever is sent after the response's end."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._lock = asyncio.Lock()  # A keep-alive comment must not come between two windows of one event.
        self._has_ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] != "http.response.body":
            await self._send(message)
            return

        body = message.get("body", b"")
        async with self._lock:
            if self._has_ended:
                return
            self._has_ended = not message.get("more_body")

            start = 0
            while len(body) - start > _WINDOW_BYTES:
                window = body[start : start + _WINDOW_BYTES]
                await self._send({"type": "http.response.body", "body": window, "more_body": True})
                start += _WINDOW_BYTES
            await self._send({"type": "http.response.body", "body": body[start:], "more_body": not self._has_ended})


class _ProxySend:
    """Ray Serve's `send`, made to wait for the client. It disconnects a client that has stopped reading."""

    def __init__(self, send: Send, connection: ProxyConnection, exchange: Exchange, stall_seconds: float) -> None:
        self._send = send
        self._connection = connection
        self._exchange = exchange
        self._stall_seconds = stall_seconds
        self._num_unchecked_bytes = 0  # The bytes sent since the proxy was last asked about the client.
        self._is_disconnected = False

    async def __call__(self, message: Message) -> None:
        if self._num_unchecked_bytes >= _WINDOW_BYTES:
            await self._wait_for_client()
            self._num_unchecked_bytes = 0
        if self._is_disconnected:
            return
        await self._send(message)
        self._num_unchecked_bytes += len(message.get("body", b""))

    async def _wait_for_client(self) -> None:
        poll_seconds = _FIRST_POLL_SECONDS
        try:
            async with asyncio.timeout(self._stall_seconds):
                while await self._connection.is_blocked():
                    await asyncio.sleep(poll_seconds)
                    poll_seconds = min(2 * poll_seconds, _LONGEST_POLL_SECONDS)
        except TimeoutError:
            self._exchange.log_stall(self._stall_seconds)
            await self._disconnect()

    async def _disconnect(self) -> None:
        """Close the client's connection. The app learns of that as of any other disconnect."""
        self._is_disconnected = True
        try:
            async with asyncio.timeout(_DISCONNECT_SECONDS):
                await self._connection.abort()
        except (TimeoutError, RayError):
            logger.exception("Serve's proxy did not close the connection of request %s.", self._exchange.id)
