"""Ends the process if the embedded Ray dies, or if the shutdown takes too long.

Without its raylet or its GCS, any Ray call can block for ever, and so can `ray.shutdown`. The main thread may be inside
such a call, so the watchdog has a thread of its own, makes no Ray call, and exits without Python's usual clean-up.
"""

import logging
import os
import sys
import threading
import time
from typing import NoReturn

from rayspec.api.errors import ApiError
from rayspec.cluster.session import Cluster
from rayspec.serve.standalone.http_server import HttpServer

logger = logging.getLogger("rayspec")

_CHECK_SECONDS = 0.2
_SHUTDOWN_SECONDS = 120  # This covers reading a trace and closing the engine, each at its own time limit.


class Watchdog:
    """Watches from the moment that it is made until `close`."""

    def __init__(self, http_server: HttpServer) -> None:
        self._http_server = http_server
        self._shutdown_deadline: float | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rayspec-watchdog", daemon=True)
        self._thread.start()

    def begin_shutdown(self) -> None:
        """Start the time limit within which `close` must be called."""
        self._shutdown_deadline = time.monotonic() + _SHUTDOWN_SECONDS

    def close(self) -> None:
        """Stop watching. If the watchdog has found a failure, the process ends during this call."""
        self._closed.set()
        self._thread.join(_SHUTDOWN_SECONDS)

    def _watch(self) -> None:
        while not self._closed.wait(_CHECK_SECONDS):
            cause = self._find_failure()
            if cause:
                self._exit(cause)

    def _find_failure(self) -> str | None:
        if self._shutdown_deadline and time.monotonic() > self._shutdown_deadline:
            return f"The engine did not stop in {_SHUTDOWN_SECONDS} s. See Ray's logs."
        if self._http_server.has_crashed:
            return "The thread that answers HTTP has ended. Its traceback is above."

        embedded_ray = Cluster.current_embedded_ray()
        if embedded_ray:
            return embedded_ray.failure()
        return None

    def _exit(self, cause: str) -> NoReturn:
        """End the open answers with an error, kill what is left of the embedded Ray, and exit with status 1."""
        try:
            embedded_ray = Cluster.current_embedded_ray()
            error = ApiError(503, "The server has lost its engine, and is stopping. See its log.", "engine_error")
            self._http_server.stop(error)
            print(f"error: {cause}", file=sys.stderr, flush=True)
            if embedded_ray:
                embedded_ray.kill()
        except Exception:
            logger.exception("The server could not clean up.")
        finally:
            os._exit(1)
