"""A batch's output as JSON Lines, to which each result is appended as it finishes."""

import contextlib
import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from rayspec.batch.lease import Lease, in_use_error
from rayspec.batch.ledger import Ledger
from rayspec.batch.storage import explaining_errors, require_not_input, resolve, write_atomically
from rayspec.errors import ConfigError
from rayspec.files.access import require_lasting

logger = logging.getLogger("rayspec")

# The output is synced to its disk, or uploaded, at this interval. The interval grows if syncing is slow, so that
# syncing takes at most the given share of the time.
_SYNC_SECONDS = 30
_MAX_SYNC_SHARE = 0.05

_MAX_LINE_BYTES = 1 << 30


class OutputFile:
    """A batch's output file, which one run at a time may write.

    A local output has a lock. An object store can neither lock nor append, so a remote output has a lease, and its
    results go to a local copy that is uploaded now and then.
    """

    def __init__(self, location: str, source: str) -> None:
        require_not_input(location, source)
        self.location = location  # Messages call the output by this name, which a subclass may change.
        self._lines_location = location
        self._lease: Lease | None = None

        with explaining_errors("write", location), contextlib.ExitStack() as cleanup:
            self._storage = resolve(location)
            if self._storage.is_local:
                self._file = self._open_local()
            else:
                self._lease = Lease(self._storage.filesystem, self._storage.path, location)
                cleanup.callback(self._lease.release)
                self._file = self._download()
            self._lease_cleanup = cleanup.pop_all()

        self._next_sync_time = time.monotonic() + _SYNC_SECONDS
        self._needs_sync = False

    def lines(self) -> Iterator[bytes]:
        """Return the output's lines, from its start."""
        self._file.seek(0)
        return iter(lambda: self._file.readline(_MAX_LINE_BYTES), b"")

    def superseded_lines(self) -> Iterator[tuple[str, bytes]]:
        """Yield the result lines in another file that `finish` will overwrite, each with that file's location."""
        return iter(())

    def replace(self, lines: Iterable[bytes]) -> None:
        """Replace the file's content atomically, so that a kill leaves either the old content or the new."""
        path = self._storage.path
        with explaining_errors("write", self.location):
            # A local output is replaced by a rename, which works only within one file system.
            folder = os.path.dirname(path) if self._storage.is_local else None
            descriptor, temporary_path = tempfile.mkstemp(dir=folder, prefix=".rayspec-")
            new_file = open(descriptor, "a+b")  # noqa: SIM115
            try:
                new_file.writelines(lines)
                new_file.flush()
                if self._storage.is_local:
                    os.fsync(new_file.fileno())
                    self._lock(new_file)
                    shutil.copymode(path, temporary_path)
                    os.replace(temporary_path, path)
            finally:
                Path(temporary_path).unlink(missing_ok=True)

        self._file.close()
        self._file = new_file
        self._needs_sync = True

    def append(self, line: bytes) -> None:
        with explaining_errors("write", self.location):
            self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()

        self._needs_sync = True
        if time.monotonic() > self._next_sync_time:
            self._sync()

    def finish(self, input_file: IO[bytes], ledger: Ledger) -> None:
        """Complete the output, once every record of the input has a result. JSON Lines are complete already."""

    def delete(self) -> None:
        """Delete the JSON Lines, and close the output."""
        with explaining_errors("delete", self._lines_location), self._lease_cleanup, self._file:
            self._require_lease()
            self._storage.filesystem.rm(self._storage.path)

    def close(self) -> None:
        try:
            self._sync()
        finally:
            with contextlib.suppress(OSError):  # Closing repeats a write that failed, and would raise its error again.
                self._file.close()
            self._lease_cleanup.close()

    def _require_lease(self) -> None:
        if self._lease:
            with explaining_errors("write", self.location):
                self._lease.require_held()

    def _write_under_lease(self, location: str, write: Callable[[IO[bytes]], None]) -> None:
        """Replace a file of this output, unless another run has taken the output over before or during the write."""

        def write_and_check(file: IO[bytes]) -> None:
            write(file)
            self._require_lease()

        self._require_lease()
        write_atomically(location, write_and_check)

    def _sync(self) -> None:
        """Make the results so far durable, and set the time of the next sync."""
        start_time = time.monotonic()
        if self._needs_sync:
            with explaining_errors("write", self.location):
                if self._storage.is_local:
                    os.fsync(self._file.fileno())
                else:
                    self._upload(self._file)
            self._needs_sync = False

        end_time = time.monotonic()
        interval = max(_SYNC_SECONDS, (end_time - start_time) / _MAX_SYNC_SHARE)
        self._next_sync_time = end_time + interval

    def _upload(self, copy: IO[bytes]) -> None:
        copy.seek(0)
        self._write_under_lease(self._lines_location, lambda remote: shutil.copyfileobj(copy, remote))

    def _download(self) -> IO[bytes]:
        """Return a local copy of a remote output."""
        filesystem = self._storage.filesystem
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        if filesystem.exists(self._storage.path):
            with filesystem.open(self._storage.path, "rb") as remote:
                shutil.copyfileobj(remote, copy)
        else:
            self._upload(copy)  # Uploading an empty file shows, before any work, whether the output can be written.
        return copy

    def _open_local(self) -> IO[bytes]:
        """Open or create a local output, and lock it."""
        path = self._storage.path
        require_lasting(Path(path))
        if os.path.exists(path) and not os.path.isfile(path):
            raise ConfigError(f"{self.location} is not a regular file. Give a file, which a rerun can resume.")

        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = open(path, "a+b")  # noqa: SIM115
        self._lock(file)

        # A file with no link was replaced or deleted by another run, between the opening and the locking.
        if os.fstat(file.fileno()).st_nlink == 0:
            raise in_use_error(self.location)
        return file

    def _lock(self, file: IO[bytes]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use_error(self.location) from None
        except OSError:  # Some network file systems have no locks.
            logger.warning("Cannot lock %s. Make sure that no other run writes it.", self.location, exc_info=True)
