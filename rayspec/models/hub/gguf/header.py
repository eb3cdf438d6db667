"""Reads the header of a GGUF file, which has the file's metadata and says where its tensors are."""

import functools
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from gguf import GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType, ReaderField

from rayspec.errors import ModelError
from rayspec.models.hub.gguf.types import SUPPORTED_TYPES, unsupported_type_error

_ARRAY_HEADER = struct.Struct("<IQ")  # An array begins with its items' type and their number.
_STRING_LENGTH = struct.Struct("<Q")
_MAX_ARRAY_LENGTH = 1 << 22  # The largest vocabularies have about half a million merges.
_MAX_CACHED_HEADERS = 64


@dataclass(slots=True, frozen=True)
class TensorInfo:
    name: str
    type_name: str  # This is ggml's name for the type, such as Q4_K.
    shape: tuple[int, ...]  # The outermost dimension is first, as in torch.
    offset: int  # The tensor's data begins at this byte of the file.
    num_bytes: int


@dataclass(slots=True, frozen=True)
class StoredArray:
    """An array of the metadata, as the file has it. Only the process that builds the tokenizer decodes its arrays."""

    data: bytes

    def decode(self) -> list[Any]:
        item_type, length = _ARRAY_HEADER.unpack_from(self.data)
        if item_type != GGUFValueType.STRING:
            dtype = GGUFReader.gguf_scalar_to_np[GGUFValueType(item_type)]
            return numpy.frombuffer(self.data, dtype, length, _ARRAY_HEADER.size).tolist()

        strings = []
        start = _ARRAY_HEADER.size
        for end in _string_ends(self.data, start, length):
            strings.append(self.data[start + _STRING_LENGTH.size : end].decode(errors="replace"))
            start = end
        return strings


@dataclass(slots=True, frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]  # An array is a `StoredArray`.
    tensors: list[TensorInfo]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.metadata.get(key, default)
        if isinstance(value, StoredArray):
            return value.decode()
        return value

    def require(self, key: str) -> Any:
        if key not in self.metadata:
            raise damaged_error(self.path, f"it lacks the key {key}")
        return self.get(key)


def read_header(path: Path) -> Header:
    """Read a file's header, and refuse a file that is damaged or truncated, or that has a type which cannot run."""
    try:
        status = path.stat()
        return _read_header(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}). Check the file and its permissions.") from error
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        raise damaged_error(path, str(error)) from error


def damaged_error(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged, truncated or no GGUF file ({cause!r:.200}). Download or convert it again.")


@functools.lru_cache(_MAX_CACHED_HEADERS)
def _read_header(path: Path, file_version: object) -> Header:
    """`file_version` keeps the cache from answering for a file that has changed."""
    with numpy.errstate(over="raise"):
        reader = _Reader(path)

    metadata = {}
    for key, field in reader.fields.items():
        if field.types == [GGUFValueType.ARRAY]:
            metadata[key] = StoredArray(field.parts[-1].tobytes())
        else:
            metadata[key] = field.contents()

    tensors = []
    for tensor in reader.tensors:
        shape = tuple(reversed(tensor.shape.tolist()))
        tensors.append(TensorInfo(tensor.name, tensor.tensor_type.name, shape, tensor.data_offset, tensor.n_bytes))
    return Header(path, metadata, tensors)


class _Reader(GGUFReader):
    """The `gguf` package's reader, which keeps each array in one piece, and names a type that cannot run.

    The package makes numpy arrays for each item of an array, which takes 6 s for Qwen's vocabulary, in each process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(path)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if self.endianess != GGUFEndian.LITTLE:
            raise ModelError(f"{self._path} is for big-endian machines. Use the model's usual GGUF file.")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)

        file = self.data.data
        item_type, length = _ARRAY_HEADER.unpack_from(file, orig_offs)
        if length > _MAX_ARRAY_LENGTH:
            raise ValueError(f"an array has {length} items")

        end = orig_offs + _ARRAY_HEADER.size
        if item_type != GGUFValueType.STRING:
            end += length * numpy.dtype(self.gguf_scalar_to_np[GGUFValueType(item_type)]).itemsize
        elif length:
            end = _string_ends(file, end, length)[-1]
        if end > len(file):
            raise ValueError("it ends within its metadata")
        return end - orig_offs, [self.data[orig_offs:end]], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        type_names = {int(member): member.name for member in GGMLQuantizationType}
        for field in fields:
            *_, (type_id,), _ = field.parts
            type_name = type_names.get(type_id, f"number {type_id}")
            if type_name not in SUPPORTED_TYPES:
                raise unsupported_type_error(str(self._path), type_name)

        try:
            super()._build_tensors(start_offs, fields)
        except ValueError as error:
            raise ValueError("its tensors' data is not all there") from error


def _string_ends(data: bytes | memoryview, start: int, count: int) -> list[int]:
    """Return where each of `count` strings ends. The first begins at `start`, with its length."""
    ends = []
    end = start
    for _ in range(count):
        (length,) = _STRING_LENGTH.unpack_from(data, end)
        end += _STRING_LENGTH.size + length
        ends.append(end)
    return ends
