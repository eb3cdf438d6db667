"""Identifies a model by its content, without reading its weights at each start.

The hub's cache names each large file by its SHA-256. Any other file is hashed once, and its digest is kept for as
long as the file is unchanged. A sample of the weights would be cheaper, but would miss an edit of a few rows.
"""

import hashlib
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from rayspec.errors import ModelError
from rayspec.files.cache_folder import cache_folder
from rayspec.models.preflight import files_of
from rayspec.models.spec import ModelSpec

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
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        weights = list(pool.map(file_digest, files))
    return digest_of(weights, spec.config_digest, spec.family, spec.dtype, spec.max_positions)


def file_digest(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and _SHA256.fullmatch(real.name):
        return real.name
    try:
        return _remembered_digest(real)
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error}). Check the file and its permissions.") from error


def _remembered_digest(path: Path) -> str:
    record = cache_folder() / "digests" / digest_of(str(path))
    record.parent.mkdir(exist_ok=True)
    with FileLock(f"{record}.lock", timeout=_HASH_SECONDS):  # the ranks of a node share the work
        status = path.stat()
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
        known = record.read_text(errors="replace") if record.is_file() else ""
        if known.startswith(stamp) and _SHA256.fullmatch(digest := known.removeprefix(stamp)):
            return digest
        settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if settled:
            record.write_text(stamp + digest)
        return digest
