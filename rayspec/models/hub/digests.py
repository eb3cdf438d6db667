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
from rayspec.models.hub.folder import CONFIG_FILE
from rayspec.models.hub.preflight import files_of
from rayspec.models.hub.sources import source_of
from rayspec.models.specs.model_spec import ModelSpec

logger = logging.getLogger("rayspec")

_SHA256 = re.compile("[0-9a-f]{64}")
_MAX_HASHING_THREADS = 16
_LOCK_TIMEOUT_SECONDS = 3600  # A process waits this long for another process to hash a file.
# The digest of a file that is younger than this is not kept. A second write within one tick of the file system's
# clock would leave the same timestamp.
_SETTLED_SECONDS = 2


def digest_of(*parts: object) -> str:
    """Return a short digest of JSON values and sets."""
    text = json.dumps(parts, sort_keys=True, default=sorted)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fingerprint_of(*parts: object) -> str:
    return "fp_" + digest_of(*parts)


def model_digest(spec: ModelSpec) -> str:
    """Return a digest of the weights and of how they are run. A hub model and a copy of its folder have the same."""
    paths = files_of(spec)
    if spec.fallback:
        # transformers reads the config again each time that it loads the model.
        paths.append(source_of(spec).transformers_folder() / CONFIG_FILE)
    return digest_of(_file_digests(paths), spec.config_digest, spec.family, spec.dtype, spec.max_positions)


def folder_digest(spec: ModelSpec) -> str:
    """Return a digest of the weights in a model's own files, without its updates."""
    paths = [file.path for file in source_of(spec).weight_files()]
    return digest_of(_file_digests(paths))


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. The file is read only if neither the hub's cache nor this node's has the digest."""
    real_path = path.resolve()
    if real_path.parent.name == "blobs" and _SHA256.fullmatch(real_path.name):
        return real_path.name

    entry = _CacheEntry(cache_folder() / "digests" / digest_of(str(real_path)))
    with entry.locked():
        try:
            return _cached_file_digest(real_path, entry)
        except OSError as error:
            raise ModelError(f"Cannot read {path} ({error}). Check the file and its permissions.") from error


def _file_digests(paths: list[Path]) -> list[str]:
    num_threads = min(_MAX_HASHING_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(num_threads) as pool:
        return list(pool.map(file_digest, paths))


class _CacheEntry:
    """One file's entry in the node's cache of digests. If the cache fails, the entry lasts as long as this process."""

    _unsaved_entries: ClassVar[dict[Path, str]] = {}
    _failed_folders: ClassVar[set[Path]] = set()
    _failed_folders_lock = threading.Lock()

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes waiting, so that the ranks of a node hash each file once between them."""
        with contextlib.ExitStack() as stack:
            with self._logging_failure():
                self._path.parent.mkdir(exist_ok=True)
                stack.enter_context(FileLock(f"{self._path}.lock", timeout=_LOCK_TIMEOUT_SECONDS))
            yield

    def read(self) -> str:
        """Return the entry's text, which is empty if the entry has not been written."""
        if self._path in self._unsaved_entries:
            return self._unsaved_entries[self._path]
        with self._logging_failure():
            if self._path.is_file():
                return self._path.read_text(errors="replace")
        return ""

    def write(self, text: str) -> None:
        self._unsaved_entries[self._path] = text
        with self._logging_failure():
            self._path.write_text(text)
            del self._unsaved_entries[self._path]

    @contextlib.contextmanager
    def _logging_failure(self) -> Iterator[None]:
        """Log an OSError and go on. Only the first failure in a folder is a warning."""
        folder = self._path.parent
        try:
            yield
        except OSError as error:
            level = logging.DEBUG
            with self._failed_folders_lock:
                if folder not in self._failed_folders:
                    self._failed_folders.add(folder)
                    level = logging.WARNING
            message = "Cannot keep digests in %s (%s), so each start reads the weights once more. Make room there."
            logger.log(level, message, folder, error, exc_info=True)


def _cached_file_digest(path: Path, entry: _CacheEntry) -> str:
    """Return the digest in the entry if the file is unchanged. Otherwise hash the file, and update the entry."""
    status = path.stat()
    file_version = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "

    cached_text = entry.read()
    cached_digest = cached_text.removeprefix(file_version)
    if cached_text.startswith(file_version) and _SHA256.fullmatch(cached_digest):
        return cached_digest

    is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        entry.write(file_version + digest)
    return digest
