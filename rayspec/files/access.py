"""Opens users' text files in any common encoding, and guards their other files against being overwritten."""

import io
import json
import os
from pathlib import Path
from typing import IO

from rayspec.errors import ConfigError

_OTHER_FORMATS = {  # by their first bytes
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
}


def open_text(file: IO[bytes], name: object, errors: str = "strict") -> io.TextIOWrapper:
    """Read a seekable file as UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    start = file.read(8)
    file.seek(0)
    for mark, kind in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise ConfigError(f"{name} is {kind}, and must be text here. Export its content as text.")
    return io.TextIOWrapper(file, json.detect_encoding(start), errors)


def require_replaceable(path: Path, mark: str) -> None:
    """Refuse a path that cannot be written, or that holds a file without our `mark` near its start.

    Call it before a long run, so that neither its results nor another file are lost.
    """
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}. Give a file in a folder that exists.")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(1000)) and mark.encode() not in start:
                raise ConfigError(f"{path} exists and is not a {mark} file. Choose another name.")


def require_lasting(path: Path) -> None:
    """Refuse an output path that Ray will delete when the job ends."""
    if "runtime_resources" in path.resolve().parts:
        raise ConfigError(
            f"{path.name} is inside this Ray job's temporary folder, and would vanish with it. "
            "Give an absolute path on shared storage, or for a batch a URI such as s3://bucket/results.jsonl."
        )
