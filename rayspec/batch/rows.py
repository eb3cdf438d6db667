"""Reads the rows of a Parquet input as the lines that they stand for, and refuses those that Parquet has altered."""

import contextlib
import json
from collections.abc import Iterator
from typing import IO, Any

from rayspec.batch.lines import REQUEST_FIELDS, has_envelope
from rayspec.errors import ConfigError
from rayspec.files.parquet import read_rows
from rayspec.files.records import Record

# Text is no valid value for these fields, so it can only be their JSON. `guided_json` takes JSON text anywhere.
_JSON_FIELDS = ("messages", "tools", "response_format", "structured_outputs", "chat_template_kwargs", "logit_bias")

# The places in a request that hold JSON of any shape. A path leads through every item of a list.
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
_STRUCT_LOSSES = "as a Parquet struct, which keeps neither its nulls nor the order of its keys"


def read_request_rows(file: IO[bytes], name: str) -> Iterator[Record]:
    for record in read_rows(file, name, lists={*REQUEST_FIELDS, "body"}):
        _require_unaltered(record.value, f"{name}, row {record.line}")
        yield Record(record.line, _with_json_parsed(record.value))


def _require_unaltered(row: dict[str, Any], place: str) -> None:
    """Refuse a row whose request may differ from the one that its author wrote.

    All the rows of a column share one struct type. The file does not show whether that has changed a given row.
    """
    is_enveloped = has_envelope(row)
    request = row["body"] if is_enveloped else row
    for path in _SCHEMA_PATHS:
        keys = path.split(".")
        # On a plain line, `text` is a column of the data set's own.
        if (is_enveloped or keys[0] in REQUEST_FIELDS) and _has_object_at(request, keys):
            column = "body" if is_enveloped else keys[0]
            raise ConfigError(
                f"{place}: {path} holds a schema {_STRUCT_LOSSES}. Store the column {column!r} as JSON text. "
                f"In pandas: df[{column!r}].map(json.dumps, na_action='ignore')."
            )
    if any(_has_object_at(request, path.split(".")) for path in _ARGUMENT_PATHS):
        raise ConfigError(
            f"{place}: a tool call holds an object {_STRUCT_LOSSES}. Store each call's arguments as JSON text."
        )
    if "messages" not in row and _has_object_at(row, ["prompt"]) and "base64" in row["prompt"]:
        raise ConfigError(f"{place}: the column 'prompt' holds bytes. Cast it to string, and write the file again.")


def _has_object_at(value: Any, keys: list[str]) -> bool:
    if isinstance(value, list):
        return any(_has_object_at(item, keys) for item in value)
    if not isinstance(value, dict):
        return False
    return not keys or _has_object_at(value.get(keys[0]), keys[1:])


def _with_json_parsed(row: dict[str, Any]) -> dict[str, Any]:
    """Parse the columns that hold JSON text. Text that is not JSON stays, and its line then gets the usual error."""
    columns = ("body",) if has_envelope(row) else _JSON_FIELDS
    parsed = dict(row)
    for column in columns:
        if isinstance(row.get(column), str):
            with contextlib.suppress(ValueError, RecursionError):
                parsed[column] = json.loads(row[column])
    return parsed
