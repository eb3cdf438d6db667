"""Reads a Parquet file as records, a few rows at a time."""

import base64
import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from rayspec.errors import ConfigError
from rayspec.files.ray_columns import stored_values, unpacked
from rayspec.files.records import Record

_ROWS = 256  # at a time


def is_parquet(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) == b"PAR1"


def schema_of(file: IO[bytes], name: str) -> pa.Schema:
    with _explained(name):
        return parquet.read_schema(file)


def read_batches(file: IO[bytes], name: str, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the rows in batches. No batch spans two row groups, whose categories may not fit in one dictionary."""
    with _explained(name):
        reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for group in range(reader.num_row_groups):
            yield from reader.iter_batches(_ROWS, row_groups=[group], columns=columns, use_threads=False)


def read_rows(file: IO[bytes], name: str, lists: Collection[str] = ()) -> Iterator[Record]:
    """Yield each row as the record that its JSON form would be. Its `line` is its number, from 1.

    In the columns that are named in `lists`, Ray Data's own forms of a list are read as lists.
    """
    numbers = itertools.count(1)
    for batch in read_batches(file, name):
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise ConfigError(f"{name} has two columns named {max(names, key=names.count)!r:.100}. Rename one.")
        columns = [_json_values(batch, column, name, unpack=column in lists) for column in names]
        for values in zip(*columns, strict=True):
            row = {column: value for column, value in zip(names, values, strict=True) if value is not None}
            yield Record(next(numbers), row)


def without_nulls(value: Any) -> Any:
    """Drop the null fields at any depth. Arrow gives each struct of a column the fields of all, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def _json_values(batch: pa.RecordBatch, column: str, name: str, unpack: bool) -> list[Any]:
    try:
        values = stored_values(batch[column])
        if unpack:
            field = batch.schema.field(column)
            values = [unpacked(value, field) for value in values]
        return [_as_json(without_nulls(value)) for value in values]
    except Exception as error:  # Each type's conversion has errors of its own, and so has a damaged pickle.
        raise ConfigError(
            f"Cannot read the column {column!r:.100} of {name}: {error!s:.200}. "
            "Store it as a string or as JSON text, or drop it."
        ) from error


def _as_json(value: Any) -> Any:
    match value:
        case dict():
            return {str(key): _as_json(each) for key, each in value.items()}
        case list():
            return [*map(_as_json, value)]
        case bytes():
            return {"base64": base64.b64encode(value).decode()}
        case None | str() | int() | float():
            return value
    return str(value)  # a date, a time, a decimal or a UUID


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise ConfigError(f"Cannot read {name} as Parquet ({error!s:.200}). Write the file again.") from error
