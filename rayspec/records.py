"""Reads JSON Lines, or one JSON array, a record at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from rayspec.errors import ConfigError
from rayspec.files import open_text

MAX_RECORD_CHARACTERS = 32 << 20

_PADDING = " \t\r\n\ufeff\x1a\xa0"  # joined files keep their marks, and DOS tools end with Ctrl-Z
_UNDECODED = re.compile("[\udc80-\udcff]")
_STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*+"|["\[\]{},]', re.DOTALL)


@dataclass(slots=True, frozen=True)
class Record:
    line: int  # where it starts, from 1
    value: dict[str, Any]
    error: str | None = None  # if set, the value is empty


def read_records(file: IO[bytes], name: str) -> Iterator[Record]:
    """A bad record is yielded with its error, and the rest follow."""
    file.seek(0)
    text = open_text(file, errors="surrogateescape")
    try:
        start = text.read(1 << 16).lstrip(_PADDING)
        text.seek(0)
        is_array = re.match(r"\[\s*(\{|\]\s*$)", start)
        for line, source in _elements(text, name) if is_array else _lines(text):
            yield _parse(line, source)
    except UnicodeError:
        raise ConfigError(f"{name} is damaged, or in no encoding that rayspec reads. Save it as UTF-8.") from None
    finally:
        if not file.closed:
            text.detach()  # or it would close the caller's file


def _parse(line: int, source: str) -> Record:
    if len(source) > MAX_RECORD_CHARACTERS:
        return Record(line, {}, f"the record is longer than {MAX_RECORD_CHARACTERS} characters. Shorten it")
    if _UNDECODED.search(source):
        return Record(line, {}, "the text is not valid UTF-8. Save the file as UTF-8")
    try:
        value = json.loads(source)
    except (ValueError, RecursionError) as error:
        return Record(line, {}, f"not valid JSON ({getattr(error, 'msg', 'too deep')}). Write one object a line")
    return Record(line, value) if isinstance(value, dict) else Record(line, {}, "not a JSON object. Write one a line")


def _lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    for number in itertools.count(1):
        line = rest = text.readline(MAX_RECORD_CHARACTERS + 2)
        if not line:
            return
        while rest and not rest.endswith("\n"):
            rest = text.readline(1 << 20)
        if line := line.strip(_PADDING):
            yield number, line


def _elements(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Split an array at its top-level commas, holding one element at a time."""
    before, _, held = text.read(1 << 16).partition("[")
    line, start = 1 + before.count("\n"), 0
    while True:
        end = _element_end(held, start)
        if end is None:
            more = text.read(max(1 << 16, len(held) - start))
            if not more or len(held) - start > MAX_RECORD_CHARACTERS:
                raise ConfigError(
                    f"{name}: the JSON array breaks off after line {line}. Check its brackets and quotes."
                )
            held, start = held[start:] + more, 0
            continue
        element = held[start:end]
        if source := element.lstrip(_PADDING):
            yield line + element.count("\n", 0, len(element) - len(source)), source
        line, start = line + element.count("\n"), end + 1
        if held[end] != ",":
            if (held[start:] + text.read(1 << 16)).strip(_PADDING):
                raise ConfigError(f"{name}: more follows the JSON array that ends on line {line}. Join them into one.")
            return


def _element_end(held: str, start: int) -> int | None:
    depth = 0
    for match in _STRUCTURE.finditer(held, start):
        mark = match[0]
        if mark == '"':
            return None  # the string goes on in the next read
        if mark in ("]", "}", ",") and not depth:
            return match.start()
        depth += (mark in ("[", "{")) - (mark in ("]", "}"))
    return None
