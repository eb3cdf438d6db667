"""Runs uvicorn on a thread, so that the port answers while the main thread starts or stops the engine."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rayspec.api.errors import ApiError
from rayspec.errors import ResourceError
from rayspec.serve.exchange import Exchange
from rayspec.serve.options import STALL_SECONDS
from rayspec.serve.standalone.front import Front

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 90  # This is longer than the 60 s for which load balancers usually keep an idle connection.
_FLUSH_SECONDS = 5  # When the server stops, clients get this long to read what has been written to them.


class HttpServer:
    """Listens from the moment that it is made, and answers 503 until `serve` gives it the app."""

    def __init__(self, host: str, port: int) -> None:
        self.host = host
        self.port = port
        listener = _listen(host, port)

        self._front = Front()
        self._abort_answers: Callable[[ApiError], None] | None = None
        self._uvicorn = _Uvicorn(_uvicorn_config(self._front))
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), name="rayspec-http", daemon=True)
        self._thread.start()

    @property
    def url(self) -> str:
        if ":" in self.host:
            return f"http://[{self.host}]:{self.port}"
        return f"http://{self.host}:{self.port}"

    @property
    def has_crashed(self) -> bool:
        return not self._thread.is_alive() and not self._uvicorn.should_exit

    def serve(self, app: ASGIApp, abort_answers: Callable[[ApiError], None]) -> None:
        """Pass all requests to `app` from now on. `abort_answers` must end the app's open answers with an error."""
        self._abort_answers = abort_answers
        self._front.app = app

    def stop(self, error: ApiError) -> None:
        """End the open answers with this error, and close the port. Any thread can call this, and more than once."""
        loop = self._uvicorn.loop
        if loop and self._abort_answers and self._thread.is_alive() and not self._uvicorn.should_exit:
            loop.call_soon_threadsafe(self._abort_answers, error)
        self.close()

    def close(self) -> None:
        """Close the port, and wait a short time for the open connections to end."""
        self._uvicorn.should_exit = True
        self._thread.join(_FLUSH_SECONDS + 1)


class _Uvicorn(uvicorn.Server):
    """A uvicorn server that shows its event loop to other threads."""

    loop: asyncio.AbstractEventLoop | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        await super().startup(sockets)


class _HttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a time limit for a client that has stopped reading."""

    _stall_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall_timer = self.loop.call_later(STALL_SECONDS, self._disconnect)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_stall_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_stall_timer()

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()

    def _disconnect(self) -> None:
        """Close the connection. The app learns of that as of any other disconnect."""
        exchange = Exchange.of(dict(self.scope))
        exchange.log_stall(STALL_SECONDS)
        self.transport.abort()


def _uvicorn_config(app: ASGIApp) -> uvicorn.Config:
    # The app logs each request and each exception itself.
    logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
    return uvicorn.Config(
        app,
        interface="asgi3",
        http=_HttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise ResourceError(f"Cannot listen on {host}:{port} ({error.strerror}). Change --host or --port.") from None
    return listener
