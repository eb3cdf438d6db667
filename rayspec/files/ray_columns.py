"""Reads the column types in which Ray Data stores lists that have been through numpy."""

import io
import json
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

_PICKLED = "ray.data.arrow_pickled_object"
_RAGGED_TENSOR = "ray.data.arrow_variable_shaped_tensor"
_FIXED_TENSOR = "ray.data.arrow_tensor_v2"


@dataclass(slots=True, frozen=True)
class _Extension:
    """An Arrow extension type. A plain column has an empty name."""

    name: str
    parameters: bytes


def stored_values(column: pa.Array) -> list[Any]:
    """Return a column's values as they are stored.

    Ray Data's extension types are bypassed. If Ray Data is imported, they would load the column's pickles.
    """
    if isinstance(column.type, pa.BaseExtensionType) and column.type.extension_name.startswith("ray."):
        column = column.storage
    return column.to_pylist(maps_as_pydicts="strict")


def unpacked(value: Any, field: pa.Field) -> Any:
    """Return the plain data that one of a field's `stored_values` stands for."""
    if value is None:
        return None

    extension = _extension_of(field)
    if extension.name == _PICKLED:
        return _DataUnpickler(io.BytesIO(value)).load()
    if extension.name == _RAGGED_TENSOR:
        return np.reshape(value["data"], value["shape"]).tolist()
    if extension.name == _FIXED_TENSOR:
        shape = json.loads(extension.parameters)
        return np.reshape(value, shape).tolist()
    return value


def _extension_of(field: pa.Field) -> _Extension:
    """Return a field's extension type, whether or not Arrow knows the type."""
    if isinstance(field.type, pa.ExtensionType):
        return _Extension(field.type.extension_name, field.type.__arrow_ext_serialize__())

    metadata = field.metadata or {}
    return _Extension(
        name=metadata.get(b"ARROW:extension:name", b"").decode(),
        parameters=metadata.get(b"ARROW:extension:metadata", b""),
    )


class _ObjectArray(list[Any]):
    """Takes the place of a pickled numpy array of Python objects."""

    def __init__(self, *_: object) -> None:
        super().__init__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        items = state[-1]
        if not isinstance(items, list):
            raise pickle.UnpicklingError("it holds a pickled array of numbers")
        self.extend(items)


class _DataType:
    """Takes the place of a pickled array's dtype, which is not needed."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _DataUnpickler(pickle.Unpickler):
    """Loads only plain data and arrays of plain data. No name in the pickle is imported, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> type:
        is_numpy = module.partition(".")[0] == "numpy"
        if is_numpy and name in ("_reconstruct", "ndarray"):
            return _ObjectArray
        if is_numpy and name == "dtype":
            return _DataType
        raise pickle.UnpicklingError(f"it holds a pickle of {module}.{name}, which is not plain data")
