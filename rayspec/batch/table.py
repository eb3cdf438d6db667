"""A batch's output as a Parquet file.

A Parquet file cannot be appended to. So the results are gathered as JSON Lines beside the table, and the table is
written from those lines at the end. The table keeps each result whole, so a later run can get the lines back.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
from pyarrow import parquet

from rayspec.api.bodies import Json
from rayspec.batch.ledger import Ledger
from rayspec.batch.output import OutputFile
from rayspec.batch.storage import exists, open_input, read_input, require_not_input
from rayspec.errors import ConfigError
from rayspec.files.parquet import is_parquet, read_batches, read_schema
from rayspec.files.records import read_records

PARQUET_SUFFIXES = (".parquet", ".pq")

_VERSION_KEY = b"rayspec.version"  # The table's metadata holds the version under this key.
_VERSION = b"1"
_ROWS_PER_GROUP = 2048
_TEXT_COLUMNS = ("custom_id", "text", "finish_reason", "error", "result")


class TableOutput(OutputFile):
    """The JSON Lines of a run, which `finish` turns into a table."""

    def __init__(self, location: str, source: str) -> None:
        require_not_input(location, source)
        super().__init__(f"{location}.unfinished.jsonl", source)
        self._table_location = location
        self._source = source

        # While the JSON Lines have results that the table lacks, they must not be deleted.
        self._has_new_results = any(self.lines())
        if not self._has_new_results:
            try:
                self._restore_lines_from_table()
            except BaseException:
                self.close()
                raise

    def superseded_lines(self) -> Iterator[tuple[str, bytes]]:
        if not self._has_new_results:  # In that case, `lines` gives the table's own results.
            return
        for line in self._table_lines():
            yield self._table_location, line

    def append(self, line: bytes) -> None:
        self._has_new_results = True
        super().append(line)

    def finish(self, input_file: IO[bytes], ledger: Ledger) -> None:
        """Write the table, in the order of the input. Every record must have a result."""
        # If the input had changed, its rows would get the results of other rows.
        ledger.require_unchanged(read_input(input_file, self._source))

        for line in self.lines():
            key = json.loads(line)["response"]["request_id"]
            ledger.store_result(key, line)

        inputs = _read_input_column(input_file, self._source)
        self._write_under_lease(self._table_location, lambda file: _write_table(file, inputs, ledger.results()))
        self._has_new_results = False

    def close(self) -> None:
        if self._has_new_results:
            super().close()
        else:
            self.delete()

    def _restore_lines_from_table(self) -> None:
        """Fill the JSON Lines with the results of an earlier run's table, if there are any."""
        lines = self._table_lines()
        first_line = next(lines, None)
        if first_line:
            self.replace(itertools.chain([first_line], lines))
            self.location = self._table_location  # A refusal of these lines must name the table.

    def _table_lines(self) -> Iterator[bytes]:
        """Yield the result lines that the table holds, if the table exists."""
        if not exists(self._table_location):
            return

        with open_input(self._table_location) as file:
            if not is_parquet(file):  # An earlier release wrote JSON Lines under any name.
                file.seek(0)
                yield from file
                return

            _require_our_table(read_schema(file, self._table_location), self._table_location)
            for batch in read_batches(file, self._table_location, columns=["result"]):
                for result in batch["result"].to_pylist():
                    yield result.encode() + b"\n"


@dataclass(slots=True, frozen=True)
class _Answer:
    """What the table shows of a response's first choice. An error has neither field."""

    text: str | None = None
    finish_reason: str | None = None


def _require_our_table(schema: pa.Schema, location: str) -> None:
    """Refuse a table that this release could not write again without losing something."""
    metadata = schema.metadata or {}
    version = metadata.get(_VERSION_KEY)
    if version is None:
        problem = "is not the output of rayspec batch"
    elif version != _VERSION:
        problem = "was written by a later rayspec"
    elif schema.names != [*_TEXT_COLUMNS, "input"]:  # pyarrow keeps the metadata of a table that its user edits.
        problem = "has other columns than rayspec batch gave it"
    else:
        return
    raise ConfigError(f"{location} {problem}. It was left as it is: choose another name.")


def _read_input_column(input_file: IO[bytes], name: str) -> Iterator[pa.Array]:
    """Yield the column `input` in parts. It has a Parquet input's rows as structs, or any other's records as JSON."""
    if is_parquet(input_file):
        for batch in read_batches(input_file, name):
            rows = batch.to_struct_array()
            yield rows.cast(_with_wide_dictionaries(rows.type))
        return

    records = read_records(input_file, name)
    while True:
        texts = [json.dumps(record.value) for record in itertools.islice(records, _ROWS_PER_GROUP)]
        if not texts:
            return
        yield pa.array(texts)


def _with_wide_dictionaries(data_type: pa.DataType) -> pa.DataType:
    """Give each dictionary in a type 32-bit indices, since one row group of the output joins several of the input."""

    def widen(field: pa.Field) -> pa.Field:
        return field.with_type(_with_wide_dictionaries(field.type))

    if pa.types.is_dictionary(data_type):
        return pa.dictionary(pa.int32(), data_type.value_type, data_type.ordered)
    if pa.types.is_struct(data_type):
        return pa.struct([widen(field) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(widen(data_type.key_field), widen(data_type.item_field), data_type.keys_sorted)
    if pa.types.is_list(data_type):
        return pa.list_(widen(data_type.value_field))
    if pa.types.is_large_list(data_type):
        return pa.large_list(widen(data_type.value_field))
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(widen(data_type.value_field), data_type.list_size)
    return data_type


def _write_table(file: IO[bytes], inputs: Iterable[pa.Array], result_lines: Iterator[bytes]) -> None:
    """Write a row for each input and its result, with one row group in memory at a time."""
    with contextlib.ExitStack() as cleanup:
        writer = None
        for row_group in _row_groups(inputs, result_lines):
            if writer is None:  # Only the first rows show the schema.
                writer = cleanup.enter_context(parquet.ParquetWriter(file, row_group.schema))
            writer.write_table(row_group)


def _row_groups(inputs: Iterable[pa.Array], result_lines: Iterator[bytes]) -> Iterator[pa.Table]:
    batches = []
    for input_part in inputs:
        rows = [_text_cells(line) for line in itertools.islice(result_lines, len(input_part))]
        columns = {}
        for name in _TEXT_COLUMNS:
            cells = [_escape_surrogates(row[name]) for row in rows]
            columns[name] = pa.array(cells, pa.string())
        columns["input"] = input_part
        batches.append(pa.record_batch(columns, metadata={_VERSION_KEY: _VERSION}))

        if sum(len(batch) for batch in batches) >= _ROWS_PER_GROUP:
            yield pa.Table.from_batches(batches)
            batches = []

    if batches:
        yield pa.Table.from_batches(batches)


def _text_cells(line: bytes) -> dict[str, str | None]:
    """Return a result's cells in the text columns."""
    result = json.loads(line)
    answer = _first_answer(result["response"]["body"])

    custom_id = result["custom_id"]
    if not isinstance(custom_id, str):
        custom_id = json.dumps(custom_id)

    error_message = None
    if result["error"]:
        error_message = result["error"]["message"]

    return {
        "custom_id": custom_id,
        "text": answer.text,
        "finish_reason": answer.finish_reason,
        "error": error_message,
        "result": line.decode().strip(),
    }


def _first_answer(body: Json) -> _Answer:
    """Find the answer in the body of a completion, a chat or a response of the Responses API."""
    if body.get("choices"):
        choice = body["choices"][0]
        if "text" in choice:
            return _Answer(choice["text"], choice["finish_reason"])
        return _Answer(choice.get("message", {}).get("content"), choice["finish_reason"])

    if "output" not in body:
        return _Answer()

    text = ""
    for item in body["output"]:
        if item["type"] == "message":
            text += "".join(part["text"] for part in item["content"])
    if body["status"] == "completed":
        return _Answer(text, finish_reason="stop")
    return _Answer(text, finish_reason="length")


def _escape_surrogates(text: str | None) -> str | None:
    """Write half of a surrogate pair as an escape sequence. JSON can hold such a character, and Parquet cannot."""
    if text is None:
        return None
    return text.encode(errors="backslashreplace").decode()
