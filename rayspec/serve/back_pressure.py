"""Makes `send` wait for a client that reads slowly, and disconnects a client that has stopped reading.

Ray Serve's `send` never waits: whatever a client has not read piles up in Serve's proxy, where nothing counts it.
"""

import asyncio
import logging

from ray.exceptions import RayError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayspec.cluster.ray_internals import ProxyConnection
from rayspec.serve.access import Exchange

logger = logging.getLogger("rayspec")

_WINDOW_BYTES = 256 << 10  # After sending this much, the server checks that the client keeps up.
_STALL_SECONDS = 300
_DISCONNECT_SECONDS = 10
_FIRST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 1.0


class BackPressure:
    """ASGI middleware. It must be the outermost, since it needs the `receive` that Serve has made."""

    def __init__(self, app: ASGIApp, stall_seconds: float = _STALL_SECONDS) -> None:
        self._app = app
        self._stall_seconds = stall_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and ProxyConnection.carries(receive):
            connection = ProxyConnection(scope, receive)
            send = _PacedSend(send, connection, Exchange.of(scope), self._stall_seconds)
        await self._app(scope, receive, send)


class _PacedSend:
    def __init__(self, send: Send, connection: ProxyConnection, exchange: Exchange, stall_seconds: float) -> None:
        self._send = send
        self._connection = connection
        self._exchange = exchange
        self._stall_seconds = stall_seconds
        self._turn = asyncio.Lock()  # A keep-alive must not come between the parts of an event.
        self._unchecked_bytes = 0
        self._ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] != "http.response.body":
            await self._send(message)
            return
        body = message.get("body", b"")
        async with self._turn:
            for start in range(0, max(len(body), 1), _WINDOW_BYTES):
                if self._unchecked_bytes >= _WINDOW_BYTES and not self._ended:
                    await self._wait_for_client()
                if self._ended:
                    return
                part = body[start : start + _WINDOW_BYTES]
                more_body = message.get("more_body", False) or start + len(part) < len(body)
                await self._send({"type": "http.response.body", "body": part, "more_body": more_body})
                self._unchecked_bytes += len(part)
                self._ended = not more_body

    async def _wait_for_client(self) -> None:
        pause = _FIRST_POLL_SECONDS
        try:
            async with asyncio.timeout(self._stall_seconds):
                while await self._connection.is_blocked():
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        except TimeoutError:
            message = "Request %s is disconnected, because its client has not read on for %g s."
            logger.warning(message, self._exchange.id, self._stall_seconds)
            await self._disconnect()
        self._unchecked_bytes = 0

    async def _disconnect(self) -> None:
        """Close the client's connection. The application then learns of it as of any hang-up."""
        self._ended = True
        try:
            async with asyncio.timeout(_DISCONNECT_SECONDS):
                await self._connection.abort()
        except (TimeoutError, RayError):
            logger.exception("Serve's proxy did not close the connection of request %s.", self._exchange.id)
