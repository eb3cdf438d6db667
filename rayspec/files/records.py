"""Reads JSON Lines, or one JSON array, a record at a time."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import ijson
from ijson.backends.python import Lexer

from rayspec.errors import ConfigError
from rayspec.files.access import open_text

MAX_RECORD_CHARACTERS = 32 << 20

_PADDING = " \t\r\n\ufeff\x1a\xa0"  # joined files keep their BOMs, and DOS tools end with Ctrl-Z
_UNDECODED = re.compile("[\udc80-\udcff]")
_DEPTHS = {"[": 1, "{": 1, "]": -1, "}": -1}


@dataclass(slots=True, frozen=True)
class Record:
    line: int  # where it starts, from 1
    value: dict[str, Any]
    error: str | None = None  # if set, the value is empty


def read_records(file: IO[bytes], name: str) -> Iterator[Record]:
    """Yield each record of a file. A bad record is yielded with its error, and the rest follow."""
    file.seek(0)
    text = open_text(file, name, errors="surrogateescape")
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


def is_missing(value: object) -> bool:
    """Whether a field has no value. pandas and numpy write a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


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
    """Yield the line number and the text of each element of a JSON array.

    ijson's parser would end the whole file at one element with a NaN, a stray comma or a wrong byte. So only its
    lexer is used, and each element is parsed as a line is.
    """
    element: list[str] = []
    depth, first_line, closed = 0, 1, False
    for line, lexeme in _lexemes(text):
        if closed:
            raise ConfigError(f"{name}: more follows the JSON array, on line {line}. Join them into one.")
        depth += (step := _DEPTHS.get(mark := lexeme.lstrip(), 0))
        closed = depth == 0
        if closed or (depth == 1 and (mark == "," or step > 0)):
            if element:
                yield first_line, "".join(element)
            element = []
        else:
            first_line = first_line if element else line
            element.append(lexeme)
    if not closed:
        raise ConfigError(f"{name}: the JSON array breaks off after line {first_line}. Check its brackets and quotes.")


def _lexemes(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield each JSON lexeme with its line number, and a space before it if it had any. Stops at an unclosed string."""
    found, line, end, unlexed = ijson.sendable_list(), 1, 0, 0
    lexer = Lexer(found)
    try:
        while unlexed <= MAX_RECORD_CHARACTERS and (part := text.readline(1 << 16)):
            lexer.send(part)
            for start, lexeme in found:
                if lexeme not in _PADDING:
                    yield line, " " * (start > end) + lexeme
                end = start + len(lexeme)
            line, unlexed = line + part.endswith("\n"), 0 if found else unlexed + len(part)
            found.clear()
    finally:
        with contextlib.suppress(ijson.IncompleteJSONError):
            lexer.close()
