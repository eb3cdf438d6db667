"""Reads the rows of a Parquet input as the lines that they stand for, and refuses the rows that Parquet has altered."""

import contextlib
import json
from collections.abc import Iterator
from typing import IO, Any

from rayspec.api.bodies import Json
from rayspec.batch.lines import REQUEST_FIELDS, has_envelope
from rayspec.errors import ConfigError
from rayspec.files.parquet import read_rows
from rayspec.files.records import Record

# Plain text is no valid value for these fields, so a text in them must be JSON. `guided_json` is not listed, because
# the API itself takes it as JSON text.
_JSON_FIELDS = ("messages", "tools", "response_format", "structured_outputs", "chat_template_kwargs", "logit_bias")

# These places in a request hold JSON of any shape. A path leads through every item of a list.
_SCHEMA_PATHS = (
    "guided_json",
    "structured_outputs.json",
    "response_format.json_schema.schema",
    "text.format.schema",
    "tools.function.parameters",
    "tools.parameters",
)
_ARGUMENT_PATHS = (
    "messages.tool_calls.function.arguments",
    "messages.tool_calls.arguments",
    "prompt.tool_calls.function.arguments",
    "prompt.tool_calls.arguments",
)
_AS_LOSSY_STRUCT = "as a Parquet struct, which keeps neither its nulls nor the order of its keys"


def read_request_rows(file: IO[bytes], name: str) -> Iterator[Record]:
    """Yield each row of a Parquet input as the record that its JSON line would be."""
    for record in read_rows(file, name, lists={*REQUEST_FIELDS, "body"}):
        _require_unaltered(record.value, f"{name}, row {record.line}")
        yield Record(record.line, _with_json_parsed(record.value))


def _require_unaltered(row: Json, place: str) -> None:
    """Refuse a row whose request may differ from the one that its author wrote.

    All the rows of a column share one struct type. The file does not show whether that has changed a given row.
    """
    _require_no_schema_struct(row, place)

    request = row
    if has_envelope(row):
        request = row["body"]
    for path in _ARGUMENT_PATHS:
        if _has_object_at(request, path.split(".")):
            raise ConfigError(
                f"{place}: a tool call holds an object {_AS_LOSSY_STRUCT}. Store each call's arguments as JSON text."
            )

    # `read_rows` gives bytes as an object with the key `base64`.
    if "messages" not in row and _has_object_at(row, ["prompt"]) and "base64" in row["prompt"]:
        raise ConfigError(f"{place}: the column 'prompt' holds bytes. Cast it to string, and write the file again.")


def _require_no_schema_struct(row: Json, place: str) -> None:
    for path in _SCHEMA_PATHS:
        keys = path.split(".")
        if has_envelope(row):
            keys.insert(0, "body")
        elif keys[0] not in REQUEST_FIELDS:  # On a plain line, `text` is a column of the data set's own.
            continue

        if _has_object_at(row, keys):
            column = keys[0]
            raise ConfigError(
                f"{place}: {path} holds a schema {_AS_LOSSY_STRUCT}. Store the column {column!r} as JSON text. "
                f"In pandas: df[{column!r}].map(json.dumps, na_action='ignore')."
            )


def _has_object_at(value: Any, keys: list[str]) -> bool:
    """Return whether following these keys from a value, through every item of each list, leads to an object."""
    if isinstance(value, list):
        return any(_has_object_at(item, keys) for item in value)
    if not isinstance(value, dict):
        return False
    if not keys:
        return True
    return _has_object_at(value.get(keys[0]), keys[1:])


def _with_json_parsed(row: Json) -> Json:
    """Parse the columns that hold JSON text. Text that is not JSON stays, and its line then gets the usual error."""
    json_columns: tuple[str, ...] = _JSON_FIELDS
    if has_envelope(row):
        json_columns = ("body",)

    parsed = dict(row)
    for column in json_columns:
        if isinstance(row.get(column), str):
            with contextlib.suppress(ValueError, RecursionError):
                parsed[column] = json.loads(row[column])
    return parsed
