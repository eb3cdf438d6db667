"""Opens users' text files, and guards their other files against being overwritten."""

import io
import json
import os
from pathlib import Path
from typing import IO

from rayspec.errors import ConfigError

_ENCODING_BYTES = 4  # `json.detect_encoding` reads this many bytes.
_MARK_BYTES = 1000  # A file that rayspec wrote names its format within this many bytes.


def open_text(file: IO[bytes], *, errors: str = "strict") -> io.TextIOWrapper:
    """Read a seekable file as UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    encoding = json.detect_encoding(file.read(_ENCODING_BYTES))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors)


def not_text_error(name: object) -> ConfigError:
    """Return the error for a file whose bytes `open_text` could not decode."""
    return ConfigError(
        f"{name} is not text in UTF-8, UTF-16 or UTF-32. Save it as UTF-8. "
        "If it is a workbook, an archive or another binary file, export its content as text."
    )


def require_replaceable(path: Path, mark: str) -> None:
    """Refuse a path that cannot be written, or that holds a file without our `mark` near its start.

    Call this before a long run, so that neither the run's results nor another file are lost.
    """
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}. Give a file in a folder that exists.")
    if not path.is_file():
        return

    with path.open("rb") as file:
        start = file.read(_MARK_BYTES)
    if start and mark.encode() not in start:
        raise ConfigError(f"{path} exists and is not a {mark} file. Choose another name.")


def require_lasting(path: Path) -> None:
    """Refuse an output path that Ray will delete when the job ends."""
    if "runtime_resources" in path.resolve().parts:
        raise ConfigError(
            f"{path.name} is inside this Ray job's temporary folder, and would vanish with it. "
            "Give an absolute path on shared storage, or for a batch a URI such as s3://bucket/results.jsonl."
        )
