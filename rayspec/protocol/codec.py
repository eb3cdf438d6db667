"""The msgpack encoding of this package's dataclasses, and of the arrays in them.

The sequences of a request have the same prompt and settings. A message holds each such value once, and the
sequences that it decodes to share it again.
"""

import dataclasses
import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from rayspec.protocol import arrays, costs, drafts, forward, requests, steps
from rayspec.protocol.logits_processors import PackedLogitsProcessors

_MESSAGES: list[type] = [
    kind
    for module in (requests, arrays, costs, drafts, forward, steps)
    for kind in vars(module).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
]
_ARRAY = 125  # the extension code of a vector or a matrix
_ARRAY_HEAD = struct.Struct("<7sBq")  # its type, its number of dimensions, and its rows
_FIRST_USE, _LATER_USE = 126, 127  # the extension codes of a shared value
_SHARED_FIELDS = {
    requests.EngineRequest: ("prompt", "stop"),
    requests.Sampling: ("stop_token_ids", "logits_processors", "prediction"),
}
_SHORT = 8  # a list of at most this length is cheaper to repeat


def encode(message: object) -> bytes:
    """Encode a message, or a list of them."""
    return _Encoder().pack(message)


def decode(data: bytes) -> Any:
    return _Decoder().unpack(data)


def encode_outputs(outputs: list[requests.EngineOutput]) -> bytes:
    """Encode outputs. Most hold only tokens and a prediction, and go as plain lists, which take far less time."""
    return encode([(each.request_id, each.token_ids, each.remaining) if each.is_plain else each for each in outputs])


def decode_outputs(data: bytes) -> list[requests.EngineOutput]:
    output = requests.EngineOutput
    return [output(each[0], each[1], remaining=each[2]) if type(each) is list else each for each in decode(data)]


class _Encoder:
    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def pack(self, message: object) -> bytes:
        return msgpack.packb(message, default=self._extension)

    def _extension(self, message: object) -> msgpack.ExtType:
        if isinstance(message, np.ndarray):
            head = _ARRAY_HEAD.pack(message.dtype.char.encode(), message.ndim, len(message))
            return msgpack.ExtType(_ARRAY, head + message.tobytes())
        kind: type = type(message)
        code, read, shared = _schema(kind)
        values = read(message)
        for index in shared:
            if (value := values[index]) and (isinstance(value, PackedLogitsProcessors) or len(value) > _SHORT):
                values = (*values[:index], self._share(value), *values[index + 1 :])
        return msgpack.ExtType(code, self.pack(values))

    def _share(self, value: object) -> msgpack.ExtType:
        identity = value.key if isinstance(value, PackedLogitsProcessors) else id(value)
        if identity in self._numbers:
            return msgpack.ExtType(_LATER_USE, self.pack(self._numbers[identity]))
        number = self._numbers[identity] = len(self._numbers)
        return msgpack.ExtType(_FIRST_USE, self.pack((number, value)))


class _Decoder:
    def __init__(self) -> None:
        self._shared: dict[int, object] = {}

    def unpack(self, data: bytes) -> Any:
        return msgpack.unpackb(data, ext_hook=self._extension, strict_map_key=False)

    def _extension(self, code: int, data: bytes) -> object:
        if code == _ARRAY:
            dtype, dimensions, rows = _ARRAY_HEAD.unpack_from(data)
            values = np.frombuffer(data, chr(dtype[0]), offset=_ARRAY_HEAD.size).copy()
            return values if dimensions == 1 else values.reshape(rows, len(values) // max(1, rows))
        content = self.unpack(data)
        if code < _FIRST_USE:
            return _MESSAGES[code](*content)
        return self._shared[content] if code == _LATER_USE else self._shared.setdefault(*content)


@functools.cache
def _schema(kind: type) -> tuple[int, Callable[[object], tuple[Any, ...]], list[int]]:
    """A message's extension code, a reader of its fields, and the indices of those that are shared."""
    names = [each.name for each in dataclasses.fields(kind)]
    read = operator.attrgetter(*names)
    shared = [names.index(name) for name in _SHARED_FIELDS.get(kind, ())]
    return _MESSAGES.index(kind), read if len(names) > 1 else lambda message: (read(message),), shared
