"""Reads and writes Gemma 4's values: JSON with bare keys, and with strings unescaped between two quote tokens."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rayspec.errors import RequestError
from rayspec.frontend.parsers.reader import Reader, Reading, Write
from rayspec.frontend.parsers.tools.parameters import parse_value
from rayspec.frontend.structured_output.lark import literal

QUOTE = '<|"|>'
BARE_KEY = r'[^\s:,{}\[\]<"]([^\n:,{}\[\]<"]*[^\s:,{}\[\]<"])?'

_MAX_DEPTH = 100


def read_value(reader: Reader, write: Write, depth: int = 0) -> Reading[None]:
    """Write the next value as JSON, while it is read. Raises ValueError where it is cut off or malformed."""
    if depth > _MAX_DEPTH:
        raise ValueError("nested too deeply")
    if (yield from _read_string(reader, write)):
        return
    for opening, closing in "{}", "[]":
        if (yield from reader.accept(opening)):
            write(opening)
            yield from _read_members(reader, write, closing, depth)
            write(closing)
            return
    word = yield from _read_word(reader, ",}]")
    try:
        write(json.dumps(parse_value(word), ensure_ascii=False))
    except ValueError:  # models leave the quotes off a word at times
        write(literal(word))


def spell_value(value: Any, depth: int = 0) -> str:
    if depth > _MAX_DEPTH:
        raise RequestError(f"messages: a call's arguments are nested more than {_MAX_DEPTH} levels deep. Flatten them.")
    if isinstance(value, Mapping):
        keys = ((key if is_bare(key) else spell_value(key), value[key]) for key in in_order(value))
        return "{" + ",".join(f"{key}:{spell_value(each, depth + 1)}" for key, each in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(spell_value(each, depth + 1) for each in value) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def in_order(keys: Iterable[str]) -> list[str]:
    """The keys in alphabetical order, in which the model's template writes them."""
    return sorted(keys, key=lambda key: (key.lower(), key))


def is_bare(key: str) -> bool:
    """Whether a key can be read back without quotes."""
    return re.fullmatch(BARE_KEY, key) is not None


def _read_members(reader: Reader, write: Write, closing: str, depth: int) -> Reading[None]:
    separator = ""
    while not (yield from reader.accept(closing)):
        write(separator)
        if closing == "}":
            if not (yield from _read_string(reader, write)):
                write(literal((yield from _read_word(reader, ":,{}"))))
            yield from reader.expect(":")
            write(": ")
        yield from read_value(reader, write, depth + 1)
        if (yield from reader.expect(",", closing)) == closing:
            return
        separator = ", "


def _read_string(reader: Reader, write: Write) -> Reading[bool]:
    """Read a string if one comes next, in quote tokens or as JSON."""
    if (yield from reader.accept(QUOTE)):
        write('"')
        if not (yield from reader.until([QUOTE], lambda text: write(literal(text)[1:-1]))):
            raise ValueError("the string has no end")
        write('"')
        return True
    if is_json := (yield from reader.peek()) == '"':
        yield from reader.json_text(write)
    return is_json


def _read_word(reader: Reader, ends: str) -> Reading[str]:
    """Read up to the first of these characters."""
    parts: list[str] = []
    yield from reader.run(re.compile(f"[^{re.escape(ends)}<]*"), parts.append)
    if not (word := "".join(parts).strip()) or not (yield from reader.peek()):
        raise ValueError("no whole word comes next")
    return word
