"""Opens the text files that users bring, in whatever encoding their editor chose."""

import codecs
import io
from typing import IO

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
