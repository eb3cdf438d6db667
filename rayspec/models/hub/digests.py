"""Identifies a model by its content, without reading its weights at each start.

The hub's cache names each large file by its SHA-256. Any other file is hashed once, and its digest is kept for as
long as the file is unchanged. A sample of the weights would be cheaper, but would miss an edit of a few rows.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

from filelock import FileLock

from rayspec.errors import ModelError
from rayspec.files.cache_folder import cache_folder
from rayspec.models.hub.locate import weight_files
from rayspec.models.hub.preflight import files_of
from rayspec.models.specs.model_spec import ModelSpec

logger = logging.getLogger("rayspec")

_SHA256 = re.compile("[0-9a-f]{64}")
_HASH_SECONDS = 3600
_SETTLED_SECONDS = 2  # a second write within a file system's clock tick would leave the same timestamp


def digest_of(*parts: object) -> str:
    """A short digest of JSON values and sets."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=sorted).encode()).hexdigest()[:16]


def fingerprint_of(*parts: object) -> str:
    return "fp_" + digest_of(*parts)


def model_digest(spec: ModelSpec) -> str:
    """A digest of the weights and of how they are run. It is the same for a hub model and for a copy of its folder."""
    files = files_of(spec)
    files += [files[0].with_name("config.json")] * spec.fallback  # transformers reads it again at each load
    return digest_of(_file_digests(files), spec.config_digest, spec.family, spec.dtype, spec.max_positions)


def folder_digest(spec: ModelSpec) -> str:
    """A digest of the weights in a model's own folder, without its updates."""
    return digest_of(_file_digests(weight_files(spec.source, spec.revision)))


def _file_digests(files: list[Path]) -> list[str]:
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return list(pool.map(file_digest, files))


def file_digest(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and _SHA256.fullmatch(real.name):
        return real.name
    record = _Record(cache_folder() / "digests" / digest_of(str(real)))
    with record.locked():
        try:
            return _remembered_digest(real, record)
        except OSError as error:
            raise ModelError(f"Cannot read {path} ({error}). Check the file and its permissions.") from error


class _Record:
    """One file's entry in the node's cache of digests. If the cache fails, the entry lasts as long as this process."""

    _unsaved: ClassVar[dict[Path, str]] = {}
    _failed_folders: ClassVar[set[Path]] = set()
    _guard = threading.Lock()

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes waiting, so that the ranks of a node hash each file once between them."""
        with contextlib.ExitStack() as held:
            with self._failure_logged():
                self._path.parent.mkdir(exist_ok=True)
                held.enter_context(FileLock(f"{self._path}.lock", timeout=_HASH_SECONDS))
            yield

    def read(self) -> str:
        if self._path in self._unsaved:
            return self._unsaved[self._path]
        with self._failure_logged():
            if self._path.is_file():
                return self._path.read_text(errors="replace")
        return ""

    def write(self, text: str) -> None:
        self._unsaved[self._path] = text
        with self._failure_logged():
            self._path.write_text(text)
            del self._unsaved[self._path]

    @contextlib.contextmanager
    def _failure_logged(self) -> Iterator[None]:
        folder = self._path.parent
        try:
            yield
        except OSError as error:
            with self._guard:
                level = logging.DEBUG if folder in self._failed_folders else logging.WARNING
                self._failed_folders.add(folder)
            message = "Cannot keep digests in %s (%s), so each start reads the weights once more. Make room there."
            logger.log(level, message, folder, error, exc_info=True)


def _remembered_digest(path: Path, record: _Record) -> str:
    status = path.stat()
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
    known = record.read()
    if known.startswith(stamp) and _SHA256.fullmatch(digest := known.removeprefix(stamp)):
        return digest
    settled = time.time() - status.st_ctime > _SETTLED_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        record.write(stamp + digest)
    return digest
