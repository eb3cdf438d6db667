"""The life of `rayspec serve`: start the engine, serve until SIGTERM, drain, and stop."""

import contextlib
import gc
import logging
import queue
import signal
import sys
from typing import TYPE_CHECKING

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.launch import launch
from rayspec.api.errors import ApiError
from rayspec.cluster.imports import import_quickly
from rayspec.cluster.session import Cluster
from rayspec.config.settings import Config
from rayspec.protocol import Vocabulary
from rayspec.sampling.token_table import load_token_table
from rayspec.serve.api_keys import ApiKeys, hash_api_key
from rayspec.serve.gate import Gate
from rayspec.serve.options import DRAIN_SECONDS, ServerOptions
from rayspec.serve.standalone.http_server import HttpServer
from rayspec.serve.standalone.watchdog import Watchdog

if TYPE_CHECKING:
    from starlette.types import ASGIApp

logger = logging.getLogger("rayspec")

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


def run_server(config: Config, address: str | None, options: ServerOptions, http_server: HttpServer) -> None:
    """Serve until SIGTERM, and then until the running requests have finished. Ctrl-C does not wait for requests."""
    if not options.api_key and http_server.host not in _LOOPBACK_HOSTS:
        logger.warning(
            "Anyone who can reach %s can use this server. Set --api-key or RAYSPEC_API_KEY.", http_server.host
        )

    watchdog = Watchdog(http_server)
    with contextlib.closing(watchdog), contextlib.ExitStack() as undo:
        try:
            connection = _start_engine(config, address, undo)
            gate = Gate(connection.handle.capacity + options.max_queued)
            app = _build_app(connection, options, gate)

            sigterms = _catch_sigterm()
            http_server.serve(app, gate.abort_answers)
            print(f"Serving on {http_server.url}/v1", file=sys.stderr, flush=True)

            sigterms.get()
            _drain(gate)
        finally:
            watchdog.begin_shutdown()
            http_server.stop(ApiError(503, "The server stopped before this answer was complete.", "shutting_down"))


def _start_engine(config: Config, address: str | None, undo: contextlib.ExitStack) -> Connection:
    handle = launch(config, address, progress=True, undo=undo, while_workers_start=_prepare_app)
    connection = Connection(handle)
    undo.callback(connection.close)

    embedded_ray = Cluster.current_embedded_ray()
    if embedded_ray:
        embedded_ray.note_processes()
    return connection


def _prepare_app(vocabulary: Vocabulary) -> None:
    """Do the slow parts of building the app that need no running engine."""
    import_quickly("rayspec.serve.app")
    load_token_table(vocabulary)


def _build_app(connection: Connection, options: ServerOptions, gate: Gate) -> "ASGIApp":
    from rayspec.serve.app import build_asgi_app

    api_keys = ApiKeys([hash_api_key(key) for key in options.api_key or ()])
    app = build_asgi_app(connection, options, api_keys, gate)
    gc.freeze()  # Otherwise a large body would make each full collection walk all that has been imported.
    return app


def _catch_sigterm() -> queue.SimpleQueue[int]:
    """Replace Ray's handler of SIGTERM, which exits at once. Returns a queue that gets each SIGTERM.

    A `threading.Event` would not do. `timeout` sends two signals in a row, and the second handler could wait for a
    lock that the interrupted first handler holds.
    """
    sigterms: queue.SimpleQueue[int] = queue.SimpleQueue()
    signal.signal(signal.SIGTERM, lambda number, _frame: sigterms.put(number))
    return sigterms


def _drain(gate: Gate) -> None:
    """Refuse new requests, and wait until the running requests have been answered."""
    gate.is_draining = True
    logger.info("Stopping, once the running requests have finished.")
    if not gate.wait_until_idle(DRAIN_SECONDS):
        logger.warning("Some requests have not finished in %d s, so they end with an error.", DRAIN_SECONDS)
