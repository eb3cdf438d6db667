"""Opens a batch's input, and appends to its output, at a path or a storage URI."""

import contextlib
import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rayspec.batch.lease import Lease, in_use
from rayspec.batch.ledger import Ledger
from rayspec.batch.rows import read_request_rows
from rayspec.errors import ConfigError, RayspecError
from rayspec.files.access import require_lasting
from rayspec.files.parquet import is_parquet
from rayspec.files.records import Record, read_records

logger = logging.getLogger("rayspec")

_UPLOAD_SECONDS = 30
_UPLOAD_SHARE = 0.05  # of the time, at most


@contextlib.contextmanager
def _explained(doing: str, location: str) -> Iterator[None]:
    try:
        yield
    except RayspecError:
        raise
    except Exception as error:  # each storage library has errors of its own
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        advice = "Check the URI and the credentials." if "://" in location else "Check the path and the free space."
        raise ConfigError(f"Cannot {doing} {location}: {cause}. {advice}") from error


def _locate(location: str) -> tuple[Any, str]:
    """Return a location's file system, or None for the local one, and its path there."""
    if "://" not in location:
        return None, os.path.realpath(os.path.expanduser(location))
    store, path = fsspec.url_to_fs(location)
    return (None, os.path.realpath(path)) if isinstance(store, LocalFileSystem) else (store, path)


def open_input(location: str) -> IO[bytes]:
    """Open the input as a seekable file. It is read twice, so a remote one or a pipe is copied to a temporary file."""
    with _explained("read", location):
        store, path = _locate(location)
        if store is None and os.path.isdir(path):  # Spark writes one, and calls it NAME.parquet
            raise ConfigError(f"{location} is a folder. Give one file, or use rayspec.data.generate for many.")
        if store is None and os.path.isfile(path) and not path.endswith(".gz"):
            return open(path, "rb")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        source = path if store or os.path.exists(path) else location  # /dev/stdin resolves to no path if it is a pipe
        with (store or LocalFileSystem()).open(source, "rb", compression="infer") as file:
            shutil.copyfileobj(file, copy)
        return copy


def read_input(file: IO[bytes], name: str) -> Iterator[Record]:
    """Yield the input's records from its start, whether it is JSON or Parquet."""
    if is_parquet(file):
        return read_request_rows(file, name)
    return read_records(file, name)


def exists(location: str) -> bool:
    with _explained("read", location):
        store, path = _locate(location)
        return store.exists(path) if store else os.path.exists(path)


def require_other(location: str, source: str) -> None:
    with _explained("write", location):
        if _locate(location)[1] == _locate(source)[1]:
            raise ConfigError(f"{location} is the input. Choose another name for the output.")


def write_whole(location: str, write: Callable[[IO[bytes]], None]) -> None:
    """Write a file under another name first, so that a kill leaves either the old content or the new."""
    with _explained("write", location):
        store, path = _locate(location)
        files, part = store or LocalFileSystem(), f"{path}.rayspec-part"
        try:
            with files.open(part, "wb") as file:
                if not store and os.path.exists(path):
                    shutil.copymode(path, part)
                write(file)
                if not store:
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            with contextlib.suppress(OSError):
                files.rm_file(part)
            raise
        (store.mv if store else os.replace)(part, path)


class OutputFile:
    """A batch's output file. Object stores cannot append, so a remote one is a local copy, uploaded now and then."""

    def __init__(self, location: str, source: str) -> None:
        self.location = location  # what messages call it
        self._own_location = location
        require_other(location, source)
        self._lease: Lease | None = None  # A local file has a lock instead.
        with _explained("write", location), contextlib.ExitStack() as undo:
            self._store, self._path = _locate(location)
            if self._store:
                self._lease = Lease(self._store, self._path, location)
                undo.callback(self._lease.release)
                self._file = self._download()
            else:
                self._file = self._open_local()
            self._held = undo.pop_all()
        self._next_upload = time.monotonic() + _UPLOAD_SECONDS
        self._changed = False

    def lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.readline(1 << 30), b"")

    def superseded(self) -> Iterator[tuple[str, bytes]]:
        """Yield the result lines in another file that `finish` will overwrite, each with that file's location."""
        return iter(())

    def replace(self, lines: Iterable[bytes]) -> None:
        """Replace the file's content atomically, so that a kill leaves either the old content or the new."""
        with _explained("write", self.location):
            folder = None if self._store else os.path.dirname(self._path)
            descriptor, name = tempfile.mkstemp(dir=folder, prefix=".rayspec-")
            fresh = open(descriptor, "a+b")  # noqa: SIM115
            try:
                fresh.writelines(lines)
                fresh.flush()
                if not self._store:
                    os.fsync(fresh.fileno())
                    self._lock(fresh)
                    shutil.copymode(self._path, name)
                    os.replace(name, self._path)
            finally:
                Path(name).unlink(missing_ok=True)
        self._file.close()
        self._file, self._changed = fresh, True

    def append(self, line: bytes) -> None:
        with _explained("write", self.location):
            self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
        self._changed = True
        if time.monotonic() > self._next_upload:
            self._save()

    def finish(self, source: IO[bytes], ledger: Ledger) -> None:
        """Complete the output, once every record of the input has a result. JSON Lines are complete already."""

    def delete(self) -> None:
        with _explained("delete", self._own_location), self._held, self._file:
            self._require_lease()
            (self._store.rm if self._store else os.unlink)(self._path)

    def close(self) -> None:
        try:
            self._save()
        finally:
            with contextlib.suppress(OSError):  # a write that failed is tried again here
                self._file.close()
            self._held.close()

    def _require_lease(self) -> None:
        if self._lease:
            with _explained("write", self.location):
                self._lease.require_held()

    def _write_whole(self, location: str, write: Callable[[IO[bytes]], None]) -> None:
        """Replace a file of this output, unless another run has taken the output over."""

        def write_and_check(file: IO[bytes]) -> None:
            write(file)
            self._require_lease()

        self._require_lease()
        write_whole(location, write_and_check)

    def _save(self) -> None:
        began = time.monotonic()
        with _explained("write", self.location):
            if self._changed and self._store:
                self._upload(self._file)
            elif self._changed:
                os.fsync(self._file.fileno())
        self._changed = False
        self._next_upload = time.monotonic() + max(_UPLOAD_SECONDS, (time.monotonic() - began) / _UPLOAD_SHARE)

    def _upload(self, file: IO[bytes]) -> None:
        file.seek(0)
        self._write_whole(self._own_location, lambda remote: shutil.copyfileobj(file, remote))

    def _download(self) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        if self._store.exists(self._path):
            with self._store.open(self._path, "rb") as remote:
                shutil.copyfileobj(remote, copy)
        else:
            self._upload(copy)  # find out now whether it can be written
        return copy

    def _open_local(self) -> IO[bytes]:
        require_lasting(Path(self._path))
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise ConfigError(f"{self.location} is not a regular file. Give a file, which a rerun can resume.")
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        file = open(self._path, "a+b")  # noqa: SIM115
        self._lock(file)
        if not os.fstat(file.fileno()).st_nlink:  # Its owner replaced or deleted it before we had the lock.
            raise in_use(self.location)
        return file

    def _lock(self, file: IO[bytes]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(self.location) from None
        except OSError:  # Some network file systems have no locks.
            logger.warning("Cannot lock %s. Make sure that no other run writes it.", self.location, exc_info=True)
