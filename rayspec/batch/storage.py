"""Reads and writes whole files, at a local path or at a storage URI."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rayspec.batch.rows import read_request_rows
from rayspec.errors import ConfigError, RayspecError
from rayspec.files.parquet import is_parquet
from rayspec.files.records import Record, read_records


@dataclass(slots=True, frozen=True)
class StoragePath:
    """A file's path within its file system. A local path is absolute, and has no symbolic links."""

    filesystem: Any  # This is one of fsspec's file systems.
    path: str

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)


def resolve(location: str) -> StoragePath:
    """Find the file system and the path of a location, which is a path or a URI as the user gave it."""
    if "://" not in location:
        return StoragePath(LocalFileSystem(), os.path.realpath(os.path.expanduser(location)))

    filesystem, path = fsspec.url_to_fs(location)
    if isinstance(filesystem, LocalFileSystem):
        path = os.path.realpath(path)
    return StoragePath(filesystem, path)


@contextlib.contextmanager
def explaining_errors(action: str, location: str) -> Iterator[None]:
    """Turn any failure of the storage into an error that says "Cannot ACTION LOCATION", with the cause and the fix."""
    try:
        yield
    except RayspecError:
        raise
    except Exception as error:  # Each storage library has errors of its own.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        advice = "Check the path and the free space."
        if "://" in location:
            advice = "Check the URI and the credentials."
        raise ConfigError(f"Cannot {action} {location}: {cause}. {advice}") from error


def open_input(location: str) -> IO[bytes]:
    """Open an input as a seekable file, since it is read more than once.

    A remote file, a compressed file or a pipe is copied to a temporary file.
    """
    with explaining_errors("read", location):
        source = resolve(location)
        path = source.path
        if source.is_local:
            if os.path.isdir(path):  # Spark writes a folder, and calls it NAME.parquet.
                raise ConfigError(f"{location} is a folder. Give one file, or use rayspec.data.generate for many.")
            if os.path.isfile(path) and not path.endswith(".gz"):
                return open(path, "rb")
            if not os.path.exists(path):  # If /dev/stdin is a pipe, it resolves to a path that does not exist.
                path = location

        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with source.filesystem.open(path, "rb", compression="infer") as file:
            shutil.copyfileobj(file, copy)
        return copy


def read_input(file: IO[bytes], name: str) -> Iterator[Record]:
    """Yield an input's records from its start, whether the input is JSON or Parquet."""
    if is_parquet(file):
        return read_request_rows(file, name)
    return read_records(file, name)


def exists(location: str) -> bool:
    with explaining_errors("read", location):
        file = resolve(location)
        return file.filesystem.exists(file.path)


def require_not_input(location: str, source: str) -> None:
    """Refuse an output that would overwrite the input at `source`."""
    with explaining_errors("write", location):
        if resolve(location).path == resolve(source).path:
            raise ConfigError(f"{location} is the input. Choose another name for the output.")


def write_atomically(location: str, write: Callable[[IO[bytes]], None]) -> None:
    """Write a file under another name first, so that a kill leaves either the old content or the new."""
    with explaining_errors("write", location):
        destination = resolve(location)
        filesystem = destination.filesystem
        temporary_path = f"{destination.path}.rayspec-part"
        try:
            with filesystem.open(temporary_path, "wb") as file:
                if destination.is_local and os.path.exists(destination.path):
                    shutil.copymode(destination.path, temporary_path)
                write(file)
                if destination.is_local:
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            with contextlib.suppress(OSError):
                filesystem.rm_file(temporary_path)
            raise

        if destination.is_local:
            os.replace(temporary_path, destination.path)
        else:
            filesystem.mv(temporary_path, destination.path)
