"""Keeps a second run away from an output in an object store, which has no locks."""

import logging
import threading
import time
import uuid
from typing import Any

from rayspec.errors import ConfigError

logger = logging.getLogger("rayspec")

_RENEW_SECONDS = 5
_EXPIRY_SECONDS = 60
_POLL_SECONDS = 0.5


def in_use(location: str) -> ConfigError:
    return ConfigError(f"Another run is writing {location}. Wait for it, or choose another name.")


class Lease:
    """A small file beside the output, which names the run that may write it.

    Its owner keeps rewriting it. A lease that stops changing has expired, so the runs' clocks need not agree.
    """

    def __init__(self, store: Any, path: str, location: str) -> None:
        """Take the lease on the output at `path` in the store, or refuse. `location` is the output's URI."""
        self._store = store
        self._path = f"{path}.rayspec-lock"
        self._location = location
        self._owner = uuid.uuid4().hex.encode()
        self._renewals = 0
        self._released = threading.Event()
        self._access = threading.Lock()  # In some stores, a file is empty while it is being rewritten.
        self._await_expiry()
        self._write()
        threading.Thread(target=self._keep_renewing, name="rayspec-lease", daemon=True).start()

    def require_held(self) -> None:
        """Call this before each write. If two runs have taken the lease at once, only the later one passes."""
        with self._access:
            if not self._is_held():
                raise ConfigError(
                    f"Another run has taken over {self._location}, so this one has stopped writing it. "
                    "Wait for that run, and then give the command again."
                )

    def release(self) -> None:
        self._released.set()
        try:
            with self._access:
                if self._is_held():
                    self._store.rm_file(self._path)
        except Exception:  # Each storage library has errors of its own.
            logger.warning("Could not remove the lock on %s. It will expire.", self._location, exc_info=True)

    def _await_expiry(self) -> None:
        first_seen = self._read()
        if first_seen is None:
            return
        logger.warning("%s is locked. Waiting up to %d s to see if its run is alive.", self._location, _EXPIRY_SECONDS)
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            content = self._read()
            if content is None:
                return
            if content != first_seen:
                raise in_use(self._location)

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            try:
                with self._access:
                    if not self._is_held():
                        return
                    self._write()
            except Exception:  # Each storage library has errors of its own.
                logger.warning("Could not renew the lock on %s. Trying again.", self._location, exc_info=True)

    def _is_held(self) -> bool:
        content = self._read()
        return content is not None and content.startswith(self._owner)

    def _read(self) -> bytes | None:
        try:
            return self._store.cat_file(self._path)
        except FileNotFoundError:
            return None

    def _write(self) -> None:
        self._renewals += 1
        self._store.pipe_file(self._path, b"%s %d\n" % (self._owner, self._renewals))
