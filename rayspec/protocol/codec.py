"""The msgpack encoding of this package's dataclasses, and of the arrays in them.

A dataclass is a msgpack extension. The extension's code says which class it is, and its data is the list of the
fields' values. Both ends of a connection run the same release, so the encoding is never stored and has no version.

The samples of one prompt have the same prompt and settings. A message holds each such value only once, and the
decoded requests share the value again. A typed encoder such as msgspec would copy the value for each sample.
"""

import dataclasses
import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from rayspec.protocol import (
    arrays,
    costs,
    drafts,
    forward,
    logits_processors,
    outputs,
    requests,
    reward,
    sampling,
    steps,
)
from rayspec.protocol.arrays import Array
from rayspec.protocol.logits_processors import PackedLogitsProcessors
from rayspec.protocol.outputs import EngineOutput

# Every dataclass of these modules can be encoded.
_RECORD_MODULES = (arrays, costs, drafts, forward, logits_processors, outputs, requests, reward, sampling, steps)

# The extension codes below these three are indices in `_RECORD_CLASSES`.
_ARRAY_CODE = 125  # The data is `_ARRAY_HEADER`, and then the elements of a vector or a matrix.
_FIRST_USE_CODE = 126  # The data is a new number, and the shared value that has this number from here on.
_LATER_USE_CODE = 127  # The data is the number of a shared value.

# The header holds the dtype's character, the number of dimensions and the number of rows.
_ARRAY_HEADER = struct.Struct("<7sBq")

# The fields whose values the samples of one prompt share.
_SHARED_FIELDS: dict[type, tuple[str, ...]] = {
    requests.EngineRequest: ("prompt", "stop"),
    sampling.Sampling: ("stop_token_ids", "logits_processors", "prediction"),
}

# A list of at most this length is cheaper to repeat than to share.
_MAX_REPEATED_LENGTH = 8


def encode(message: object) -> bytes:
    """Encode a dataclass of this package, an array, or plain data that contains those."""
    return _Encoder().pack(message)


def decode(data: bytes) -> Any:
    """Undo `encode`. A tuple comes back as a list."""
    return _Decoder().unpack(data)


def encode_outputs(engine_outputs: list[EngineOutput]) -> bytes:
    """Encode outputs. Most outputs are plain, and go as lists of three values, which take far less time."""
    items: list[object] = []
    for output in engine_outputs:
        if output.is_plain:
            items.append((output.request_id, output.token_ids, output.remaining))
        else:
            items.append(output)
    return encode(items)


def decode_outputs(data: bytes) -> list[EngineOutput]:
    """Undo `encode_outputs`."""
    engine_outputs = []
    for item in decode(data):
        if type(item) is list:
            request_id, token_ids, remaining = item
            engine_outputs.append(EngineOutput(request_id, token_ids, remaining=remaining))
        else:
            engine_outputs.append(item)
    return engine_outputs


class _Encoder:
    """Encodes one message, and remembers the shared values that the message holds so far."""

    def __init__(self) -> None:
        self._shared_numbers: dict[object, int] = {}

    def pack(self, message: object) -> bytes:
        return msgpack.packb(message, default=self._to_extension)

    def _to_extension(self, value: object) -> msgpack.ExtType:
        """Encode an array or a dataclass. msgpack calls this for each value whose type it does not know."""
        if isinstance(value, np.ndarray):
            header = _ARRAY_HEADER.pack(value.dtype.char.encode(), value.ndim, len(value))
            return msgpack.ExtType(_ARRAY_CODE, header + value.tobytes())

        record_class: type = type(value)
        schema = _schema_of(record_class)
        field_values = list(schema.read_fields(value))
        for index in schema.shared_indices:
            if _is_worth_sharing(field_values[index]):
                field_values[index] = self._share(field_values[index])
        return msgpack.ExtType(schema.code, self.pack(field_values))

    def _share(self, value: object) -> msgpack.ExtType:
        """Encode a value in full if the message does not hold it yet, and otherwise as a reference."""
        identity: object = id(value)
        if isinstance(value, PackedLogitsProcessors):
            identity = value.key

        if identity in self._shared_numbers:
            return msgpack.ExtType(_LATER_USE_CODE, self.pack(self._shared_numbers[identity]))

        number = len(self._shared_numbers)
        self._shared_numbers[identity] = number
        return msgpack.ExtType(_FIRST_USE_CODE, self.pack((number, value)))


class _Decoder:
    """Decodes one message, and remembers the shared values that the message has held so far."""

    def __init__(self) -> None:
        self._shared_values: dict[int, object] = {}

    def unpack(self, data: bytes) -> Any:
        return msgpack.unpackb(data, ext_hook=self._from_extension, strict_map_key=False)

    def _from_extension(self, code: int, data: bytes) -> object:
        if code == _ARRAY_CODE:
            return _decode_array(data)

        content = self.unpack(data)
        if code == _FIRST_USE_CODE:
            number, value = content
            self._shared_values[number] = value
            return value
        if code == _LATER_USE_CODE:
            return self._shared_values[content]
        return _RECORD_CLASSES[code](*content)


def _decode_array(data: bytes) -> Array:
    dtype_name, num_dimensions, num_rows = _ARRAY_HEADER.unpack_from(data)
    dtype = chr(dtype_name[0])
    values = np.frombuffer(data, dtype, offset=_ARRAY_HEADER.size).copy()  # Only a copy is writable.
    if num_dimensions == 1:
        return values

    num_columns = len(values) // max(1, num_rows)
    return values.reshape(num_rows, num_columns)


def _is_worth_sharing(value: PackedLogitsProcessors | list[Any] | None) -> bool:
    if not value:
        return False
    return isinstance(value, PackedLogitsProcessors) or len(value) > _MAX_REPEATED_LENGTH


@dataclasses.dataclass(slots=True, frozen=True)
class _Schema:
    """How one dataclass is encoded."""

    code: int  # The class's extension code.
    read_fields: Callable[[object], tuple[Any, ...]]  # This returns the values of an instance's fields, in order.
    shared_indices: list[int]  # The indices of the fields that are in `_SHARED_FIELDS`.


@functools.cache
def _schema_of(record_class: type) -> _Schema:
    names = [record_field.name for record_field in dataclasses.fields(record_class)]
    shared_names = _SHARED_FIELDS.get(record_class, ())
    return _Schema(
        code=_RECORD_CLASSES.index(record_class),
        read_fields=_field_reader(names),
        shared_indices=[names.index(name) for name in shared_names],
    )


def _field_reader(names: list[str]) -> Callable[[object], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.attrgetter(*names)
    # `attrgetter` is quicker, but it returns a tuple only for several names.
    return lambda record: tuple(getattr(record, name) for name in names)


def _find_record_classes() -> list[type]:
    record_classes: list[type] = []
    for module in _RECORD_MODULES:
        for value in vars(module).values():
            is_dataclass = isinstance(value, type) and dataclasses.is_dataclass(value)
            if is_dataclass and value.__module__ == module.__name__:
                record_classes.append(value)
    return record_classes


_RECORD_CLASSES = _find_record_classes()
