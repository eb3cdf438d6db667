"""Reads and renders Gemma 4's values: JSON with bare keys, and with strings unescaped between two quote tags."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rayspec.errors import RequestError
from rayspec.frontend.parsers.reader import Parsing, Reader, Writer
from rayspec.frontend.parsers.tools.tagged_arguments import escape_string, parse_bare_value
from rayspec.frontend.structured_output.lark import quote

QUOTE_TAG = '<|"|>'

# A key without quotes has none of the notation's punctuation and no line break, and no whitespace at either end.
BARE_KEY_PATTERN = r'[^\s:,{}\[\]<"]([^\n:,{}\[\]<"]*[^\s:,{}\[\]<"])?'

# These match the text of a key, and of a value, that is not in quotes.
_BARE_KEY_RUN = re.compile(r"[^:,{}<]*")
_BARE_VALUE_RUN = re.compile(r"[^,}\]<]*")

_CLOSING_BRACKETS = {"{": "}", "[": "]"}
_MAX_DEPTH = 100


def read_value(reader: Reader, write: Writer, depth: int = 0) -> Parsing[None]:
    """Write the next value as JSON, while it is read. Raises ValueError where the value is cut off or malformed."""
    if depth > _MAX_DEPTH:
        raise ValueError("nested too deeply")
    if (yield from _try_read_string(reader, write)):
        return

    for opening, closing in _CLOSING_BRACKETS.items():
        if (yield from reader.accept(opening)):
            write(opening)
            yield from _read_members(reader, write, closing, depth)
            write(closing)
            return

    word = yield from _read_bare_word(reader, _BARE_VALUE_RUN)
    try:
        value = parse_bare_value(word)
    except ValueError:
        # Models sometimes leave the quotes off a string.
        value = word
    write(json.dumps(value, ensure_ascii=False))


def render_value(value: Any, depth: int = 0) -> str:
    """Return a parsed JSON value in Gemma 4's notation."""
    if depth > _MAX_DEPTH:
        raise RequestError(f"messages: a call's arguments are nested more than {_MAX_DEPTH} levels deep. Flatten them.")

    if isinstance(value, Mapping):
        members = [f"{_render_key(key)}:{render_value(value[key], depth + 1)}" for key in sorted_keys(value)]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        items = [render_value(item, depth + 1) for item in value]
        return "[" + ",".join(items) + "]"
    if isinstance(value, str):
        return QUOTE_TAG + value + QUOTE_TAG
    return json.dumps(value)


def sorted_keys(keys: Iterable[str]) -> list[str]:
    """Return keys in alphabetical order, which is the order in which the model's template writes them."""
    return sorted(keys, key=lambda key: (key.lower(), key))


def is_bare_key(key: str) -> bool:
    """Return whether a key can be read back without quotes."""
    return re.fullmatch(BARE_KEY_PATTERN, key) is not None


def _render_key(key: str) -> str:
    if is_bare_key(key):
        return key
    return render_value(key)


def _read_members(reader: Reader, write: Writer, closing: str, depth: int) -> Parsing[None]:
    """Read the members of an object or the items of an array, and the closing bracket. A trailing comma is allowed."""
    is_object = closing == "}"
    separator = ""
    while not (yield from reader.accept(closing)):
        write(separator)
        if is_object:
            yield from _read_key(reader, write)
        yield from read_value(reader, write, depth + 1)

        delimiter = yield from reader.expect(",", closing)
        if delimiter == closing:
            return
        separator = ", "


def _read_key(reader: Reader, write: Writer) -> Parsing[None]:
    """Read a key, with or without quotes, and its colon."""
    if not (yield from _try_read_string(reader, write)):
        key = yield from _read_bare_word(reader, _BARE_KEY_RUN)
        write(quote(key))
    yield from reader.expect(":")
    write(": ")


def _try_read_string(reader: Reader, write: Writer) -> Parsing[bool]:
    """Read a string if one comes next, between quote tags or as JSON. Returns whether a string came."""
    if (yield from reader.accept(QUOTE_TAG)):
        write('"')
        end_tag = yield from reader.read_until([QUOTE_TAG], lambda text: write(escape_string(text)))
        if end_tag is None:
            raise ValueError("the string has no end")
        write('"')
        return True

    next_character = yield from reader.peek()
    if next_character == '"':
        yield from reader.copy_json(write)
        return True
    return False


def _read_bare_word(reader: Reader, pattern: re.Pattern[str]) -> Parsing[str]:
    """Read the characters that match a pattern. Raises ValueError if there are none, or if the text ends with them."""
    pieces: list[str] = []
    yield from reader.read_while(pattern, pieces.append)
    word = "".join(pieces).strip()
    next_character = yield from reader.peek()
    if not word or not next_character:
        raise ValueError("no whole word comes next")
    return word
