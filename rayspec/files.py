"""Opens the text files that users bring, and guards the ones that they have."""

import codecs
import io
import os
from pathlib import Path
from typing import IO

from rayspec.errors import ConfigError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_text(file: IO[bytes], errors: str = "strict") -> io.TextIOWrapper:
    """Read a seekable file as UTF-8, UTF-16 or UTF-32, with or without a mark, and with any line ends."""
    start = file.read(4)
    file.seek(0)
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), None)
    if encoding is None and b"\0" in start[:2]:  # no mark, but our formats all start with an ASCII character
        encoding = f"utf-{32 if start.count(0) == 3 else 16}-{'le' if start[0] else 'be'}"
    return io.TextIOWrapper(file, encoding or "utf-8-sig", errors)


def require_replaceable(path: Path, mark: str) -> None:
    """Call it before a long run, so that its results are not lost and no other file is. Ours start with the mark."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}. Give a file in a folder that exists.")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(1000)) and mark.encode() not in start:
                raise ConfigError(f"{path} exists and is not a {mark} file. Choose another name.")


def require_lasting(path: Path) -> None:
    if "runtime_resources" in path.resolve().parts:
        raise ConfigError(
            f"{path.name} is inside this Ray job's temporary folder, and would vanish with it. "
            "Give an absolute path on shared storage, or for a batch a URI such as s3://bucket/results.jsonl."
        )
