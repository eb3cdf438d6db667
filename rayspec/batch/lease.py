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


def in_use_error(location: str) -> ConfigError:
    return ConfigError(f"Another run is writing {location}. Wait for it, or choose another name.")


class Lease:
    """A small file beside the output, which names the run that may write it.

    The owner keeps rewriting the file. A lease that stops changing has expired, so the runs' clocks need not agree.
    """

    def __init__(self, filesystem: Any, path: str, location: str) -> None:
        """Take the lease on the output at `path` in the file system, or refuse. `location` is the output's URI."""
        self._filesystem = filesystem
        self._path = f"{path}.rayspec-lock"
        self._location = location
        self._owner_id = uuid.uuid4().hex.encode()
        self._num_renewals = 0
        self._released = threading.Event()
        # In some stores, a file is empty while it is being rewritten. So this run never reads and writes at once.
        self._file_lock = threading.Lock()

        self._await_expiry()
        self._write()
        threading.Thread(target=self._keep_renewing, name="rayspec-lease", daemon=True).start()

    def require_held(self) -> None:
        """Call this before each write. If two runs have taken the lease at once, only the later run passes."""
        with self._file_lock:
            if not self._is_held():
                raise ConfigError(
                    f"Another run has taken over {self._location}, so this one has stopped writing it. "
                    "Wait for that run, and then give the command again."
                )

    def release(self) -> None:
        self._released.set()
        try:
            with self._file_lock:
                if self._is_held():
                    self._filesystem.rm_file(self._path)
        except Exception:  # Each storage library has errors of its own.
            logger.warning("Could not remove the lock on %s. It will expire.", self._location, exc_info=True)

    def _await_expiry(self) -> None:
        """Wait until another run's lease is released or expires. Refuse the output if that lease is renewed."""
        first_content = self._read()
        if first_content is None:
            return

        logger.warning("%s is locked. Waiting up to %d s to see if its run is alive.", self._location, _EXPIRY_SECONDS)
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            content = self._read()
            if content is None:
                return
            if content != first_content:
                raise in_use_error(self._location)

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            try:
                with self._file_lock:
                    if not self._is_held():
                        return
                    self._write()
            except Exception:  # Each storage library has errors of its own.
                logger.warning("Could not renew the lock on %s. Trying again.", self._location, exc_info=True)

    def _is_held(self) -> bool:
        content = self._read()
        return content is not None and content.startswith(self._owner_id)

    def _read(self) -> bytes | None:
        """Return the content of the lease's file, or None if no run has the lease."""
        try:
            return self._filesystem.cat_file(self._path)
        except FileNotFoundError:
            return None

    def _write(self) -> None:
        """Write the owner's id, with a number that makes each renewal differ from the last."""
        self._num_renewals += 1
        self._filesystem.pipe_file(self._path, b"%s %d\n" % (self._owner_id, self._num_renewals))
