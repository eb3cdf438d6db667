"""Encodes responses as JSON, without pausing the other streams for a large response."""

import json
from collections.abc import Iterator

_ITEMS_PER_PART = 512

# The output is ASCII only, since some clients take U+2028 for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class EncodedJson(bytes):
    """A value that is already JSON. Millions of logprobs kept as objects would make each garbage collection a pause."""


def encode_json(value: object) -> bytes:
    """Encode a small value as compact JSON."""
    return _ENCODER.encode(value).encode()


def encode_json_in_parts(value: object) -> bytes:
    """Encode as `encode_json` does, but in many short calls. One long call would hold Python's global lock."""
    return b"".join(_parts(value))


def encode_choice(choice: object) -> EncodedJson:
    """Encode one choice of a response ahead of the rest. Only `encode_json_in_parts` can encode the response then."""
    return EncodedJson(encode_json_in_parts(choice))


def _parts(value: object) -> Iterator[bytes]:
    if isinstance(value, EncodedJson):
        yield value
    elif isinstance(value, dict):
        yield from _object_parts(value)
    elif isinstance(value, list):
        yield from _list_parts(value)
    else:
        yield encode_json(value)


def _object_parts(members: dict[str, object]) -> Iterator[bytes]:
    yield b"{"
    for index, (key, value) in enumerate(members.items()):
        if index > 0:
            yield b","
        yield encode_json(key) + b":"
        if key == "choices" and isinstance(value, list):
            yield from _choices_parts(value)
        else:
            yield from _parts(value)
    yield b"}"


def _choices_parts(choices: list[object]) -> Iterator[bytes]:
    """Encode a list whose items can each be large, or can be encoded already."""
    yield b"["
    for index, choice in enumerate(choices):
        if index > 0:
            yield b","
        yield from _parts(choice)
    yield b"]"


def _list_parts(items: list[object]) -> Iterator[bytes]:
    """Encode a list of small items, many items at a time."""
    yield b"["
    for start in range(0, len(items), _ITEMS_PER_PART):
        if start > 0:
            yield b","
        encoded_list = encode_json(items[start : start + _ITEMS_PER_PART])
        yield encoded_list[1:-1]  # This leaves out the brackets.
    yield b"]"
