"""Reads a Parquet file as records, a few rows at a time."""

import base64
import contextlib
from collections.abc import Collection, Iterator
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from rayspec.errors import ConfigError
from rayspec.files.ray_columns import stored_values, unpacked
from rayspec.files.records import Record

_ROWS_PER_BATCH = 256
_BUFFER_BYTES = 1 << 20


def is_parquet(file: IO[bytes]) -> bool:
    """Return whether a file starts as Parquet does. Its name cannot tell, since the file may be a pipe's copy."""
    file.seek(0)
    return file.read(4) == b"PAR1"


def read_schema(file: IO[bytes], name: str) -> pa.Schema:
    with _explaining_errors(name):
        return parquet.read_schema(file)


def read_batches(file: IO[bytes], name: str, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the rows in batches. No batch spans two row groups, whose categories may not fit in one dictionary."""
    with _explaining_errors(name):
        reader = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        for row_group in range(reader.num_row_groups):
            yield from reader.iter_batches(_ROWS_PER_BATCH, row_groups=[row_group], columns=columns, use_threads=False)


def read_rows(file: IO[bytes], name: str, lists: Collection[str] = ()) -> Iterator[Record]:
    """Yield each row as the record that its JSON form would be. A record's `line` is the row's number, from 1.

    In the columns that are named in `lists`, Ray Data's own forms of a list are read as lists.
    """
    row_number = 0
    for batch in read_batches(file, name):
        column_names = batch.schema.names
        _require_distinct(column_names, name)
        columns = [_json_values(batch, column, name, unpack=column in lists) for column in column_names]

        for values in zip(*columns, strict=True):
            row_number += 1
            row = {column: value for column, value in zip(column_names, values, strict=True) if value is not None}
            yield Record(row_number, row)


def without_nulls(value: Any) -> Any:
    """Drop the null fields at any depth. Arrow gives each struct of a column the other structs' fields, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(field) for key, field in value.items() if field is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _require_distinct(column_names: list[str], name: str) -> None:
    if len(set(column_names)) < len(column_names):
        repeated = max(column_names, key=column_names.count)
        raise ConfigError(f"{name} has two columns named {repeated!r:.100}. Rename one.")


def _json_values(batch: pa.RecordBatch, column: str, name: str, unpack: bool) -> list[Any]:
    """Return a column's values as JSON data. With `unpack`, Ray Data's forms of a list become lists."""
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
            return {str(key): _as_json(field) for key, field in value.items()}
        case list():
            return [_as_json(item) for item in value]
        case bytes():
            return {"base64": base64.b64encode(value).decode()}
        case None | str() | int() | float():
            return value
        case _:  # The value is a date, a time, a decimal or a UUID.
            return str(value)


@contextlib.contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise ConfigError(f"Cannot read {name} as Parquet ({error!s:.200}). Write the file again.") from error
