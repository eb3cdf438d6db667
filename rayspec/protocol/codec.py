"""The msgpack encoding of every dataclass in this package."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import msgpack

from rayspec.protocol import draft_rule, jobs, requests

_MESSAGES: list[type] = [
    kind
    for module in (requests, draft_rule, jobs)
    for kind in vars(module).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
]


def encode(message: object) -> bytes:
    """Encode a message, or a list of them."""
    return msgpack.packb(message, default=_to_extension)


def decode(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=lambda code, fields: _MESSAGES[code](*decode(fields)), strict_map_key=False)


@functools.cache
def _schema(kind: type) -> tuple[int, Callable[[object], object]]:
    names = [each.name for each in dataclasses.fields(kind)]
    read = operator.attrgetter(*names)
    return _MESSAGES.index(kind), read if len(names) > 1 else lambda message: (read(message),)


def _to_extension(message: object) -> msgpack.ExtType:
    kind: type = type(message)
    code, fields = _schema(kind)
    return msgpack.ExtType(code, encode(fields(message)))
