"""Reads the records of a file that holds JSON Lines, or one JSON array."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from json.decoder import JSONArray  # type: ignore[attr-defined]  # The type stubs leave out json's array parser.
from typing import IO, Any

from rayspec.errors import ConfigError
from rayspec.files.access import not_text_error, open_text

MAX_RECORD_CHARACTERS = 32 << 20

_CHUNK_CHARACTERS = 1 << 16

# These characters can surround a record. Joined files keep their byte order marks, and DOS tools end with Ctrl-Z.
_PADDING = " \t\r\n\ufeff\x1a\xa0"

# An array of records starts with an object, or is empty.
_ARRAY_START = re.compile(r"\[\s*(\{|\]\s*$)")

# The error handler `surrogateescape` turns each byte that is not UTF-8 into one of these characters.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(slots=True, frozen=True)
class Record:
    """One JSON object of a file, or the reason why it could not be read."""

    line: int  # The record starts on this line. The first line is 1.
    value: dict[str, Any]
    error: str | None = None  # A record with an error has an empty value.


def read_records(file: IO[bytes], name: str) -> Iterator[Record]:
    """Yield each record of a file. A bad record is yielded with its error, and the other records follow.

    JSON Lines are read one line at a time. An array is read whole, and a syntax error anywhere in it refuses the file.
    """
    file.seek(0)
    text = open_text(file, errors="surrogateescape")
    try:
        start = text.read(_CHUNK_CHARACTERS).lstrip(_PADDING)
        text.seek(0)
        if _ARRAY_START.match(start):
            yield from _read_array(text.read(), name)
        else:
            yield from _read_lines(text)
    except UnicodeError:
        raise not_text_error(name) from None
    finally:
        # A wrapper that is still attached would close the caller's file when it is collected.
        if not file.closed:
            text.detach()


def is_missing(value: object) -> bool:
    """Return whether a field has no value. pandas and numpy write a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _read_lines(text: IO[str]) -> Iterator[Record]:
    for line_number in itertools.count(1):
        line = text.readline(MAX_RECORD_CHARACTERS + 2)
        if not line:
            return

        # Skip the rest of a line that is too long, so that it never has to fit in memory.
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(_CHUNK_CHARACTERS)

        source = line.strip(_PADDING)
        if source:
            yield _parse_record(line_number, source)


def _read_array(text: str, name: str) -> Iterator[Record]:
    line_number = 1
    previous_start = 0
    for element in _locate_elements(text, name):
        line_number += text.count("\n", previous_start, element.start)
        previous_start = element.start
        yield _parse_record(line_number, text[element])


def _locate_elements(text: str, name: str) -> list[slice]:
    """Return the place of each element of a JSON array. `json.loads` would lose the places, and so the line numbers."""
    decoder = json.JSONDecoder()

    def locate_element(text: str, start: int) -> tuple[slice, int]:
        _, end = decoder.raw_decode(text, start)
        return slice(start, end), end

    try:
        elements, array_end = JSONArray((text, text.index("[") + 1), locate_element)
    except (ValueError, RecursionError) as error:  # The text of a syntax error names its line and its column.
        raise ConfigError(
            f"{name} is not a valid JSON array ({error!s:.200}). Correct it, or write one object a line."
        ) from None

    surplus = text[array_end:].lstrip(_PADDING)
    if surplus:
        line_number = 1 + text.count("\n", 0, len(text) - len(surplus))
        raise ConfigError(f"{name}: more follows the JSON array, on line {line_number}. Join them into one.")
    return elements


def _parse_record(line_number: int, source: str) -> Record:
    def bad_record(error: str) -> Record:
        return Record(line_number, value={}, error=error)

    if len(source) > MAX_RECORD_CHARACTERS:
        return bad_record(f"the record is longer than {MAX_RECORD_CHARACTERS} characters. Shorten it")
    if _UNDECODED_BYTE.search(source):
        return bad_record("the text is not valid UTF-8. Save the file as UTF-8, or export a binary file as JSON Lines")

    try:
        value = json.loads(source)
    except json.JSONDecodeError as error:
        return bad_record(f"not valid JSON ({error.msg}). Write one object a line")
    except (ValueError, RecursionError):
        return bad_record("not valid JSON (too deep). Write one object a line")

    if not isinstance(value, dict):
        return bad_record("not a JSON object. Write one a line")
    return Record(line_number, value)
