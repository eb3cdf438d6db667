"""A batch's output as a Parquet file.

Such a file cannot be appended to. So the results are gathered as JSON Lines beside it, and it is written from those
at the end. It keeps each result whole, and a later run can start from them again.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from rayspec.batch.ledger import Ledger
from rayspec.batch.storage import OutputFile, exists, open_input, read_input, require_other
from rayspec.errors import ConfigError
from rayspec.files.parquet import is_parquet, read_batches, schema_of
from rayspec.files.records import read_records

SUFFIXES = (".parquet", ".pq")

_VERSION = 1
_GROUP_ROWS = 2048
_TEXTS = ("custom_id", "text", "finish_reason", "error", "result")


class TableOutput(OutputFile):
    def __init__(self, location: str, source: str) -> None:
        require_other(location, source)
        super().__init__(f"{location}.unfinished.jsonl", source)
        self._destination, self._source = location, source
        self._has_new_results = any(self.lines())  # which the table lacks, so the JSON Lines must be kept
        try:
            if not self._has_new_results and (first := next(earlier := self._earlier_results(), None)):
                self.replace(itertools.chain([first], earlier))
                self.location = location  # the lines are the table's, so a refusal of them must name it
        except BaseException:
            self.close()
            raise

    def superseded(self) -> Iterator[tuple[str, bytes]]:
        if self._has_new_results:  # otherwise `lines` gives the table's own
            yield from ((self._destination, line) for line in self._earlier_results())

    def append(self, line: bytes) -> None:
        self._has_new_results = True
        super().append(line)

    def finish(self, source: IO[bytes], ledger: Ledger) -> None:
        """Write the table, in the order of the input. Every record must have a result."""
        ledger.require_unchanged(read_input(source, self._source))  # or rows would get the results of others
        for line in self.lines():
            ledger.keep_result(json.loads(line)["response"]["request_id"], line)
        inputs = _inputs(source, self._source)
        self._write_whole(self._destination, lambda file: _write(file, inputs, ledger.results()))
        self._has_new_results = False

    def close(self) -> None:
        if self._has_new_results:
            super().close()
        else:
            self.delete()

    def _earlier_results(self) -> Iterator[bytes]:
        """Yield the result lines that the table holds, if it exists."""
        if not exists(self._destination):
            return
        with open_input(self._destination) as file:
            if not is_parquet(file):  # an earlier release wrote JSON Lines under any name
                file.seek(0)
                yield from file
                return
            _require_replaceable(schema_of(file, self._destination), self._destination)
            for batch in read_batches(file, self._destination, ["result"]):
                yield from (result.encode() + b"\n" for result in batch["result"].to_pylist())


def _require_replaceable(schema: pa.Schema, location: str) -> None:
    if (version := (schema.metadata or {}).get(b"rayspec.version")) is None:
        problem = "is not the output of rayspec batch"
    elif version != str(_VERSION).encode():
        problem = "was written by a later rayspec"
    elif schema.names != [*_TEXTS, "input"]:  # pyarrow keeps the metadata of a table that its user edits
        problem = "has other columns than rayspec batch gave it"
    else:
        return
    raise ConfigError(f"{location} {problem}. It was left as it is: choose another name.")


def _inputs(source: IO[bytes], name: str) -> Iterator[pa.Array]:
    """The input's rows with their own types, or its records as JSON."""
    if is_parquet(source):
        for batch in read_batches(source, name):
            rows = batch.to_struct_array()
            yield rows.cast(_with_wide_categories(rows.type))
        return
    records = (json.dumps(record.value) for record in read_records(source, name))
    while some := list(itertools.islice(records, _GROUP_ROWS)):
        yield pa.array(some)


def _with_wide_categories(kind: pa.DataType) -> pa.DataType:
    """Give each dictionary in a type 32-bit indices, since one row group of the output joins several of the input."""

    def widened(field: pa.Field) -> pa.Field:
        return field.with_type(_with_wide_categories(field.type))

    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct([widened(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(widened(kind.key_field), widened(kind.item_field), kind.keys_sorted)
    if pa.types.is_list(kind):
        return pa.list_(widened(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(widened(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(widened(kind.value_field), kind.list_size)
    return kind


def _write(file: IO[bytes], inputs: Iterable[pa.Array], results: Iterator[bytes]) -> None:
    with contextlib.ExitStack() as stack:
        writer, group = None, []
        for given in inputs:
            rows = [_row(line) for line in itertools.islice(results, len(given))]
            columns = {name: pa.array([row[name] for row in rows], pa.string()) for name in _TEXTS}
            group.append(pa.record_batch(columns | {"input": given}, metadata={"rayspec.version": str(_VERSION)}))
            writer = writer or stack.enter_context(parquet.ParquetWriter(file, group[0].schema))
            if sum(map(len, group)) >= _GROUP_ROWS:
                writer.write_table(pa.Table.from_batches(group))
                group = []
        if writer and group:
            writer.write_table(pa.Table.from_batches(group))


def _row(line: bytes) -> dict[str, str | None]:
    result = json.loads(line)
    custom_id, error = result["custom_id"], result["error"]
    texts = (
        custom_id if isinstance(custom_id, str) else json.dumps(custom_id),
        *_answer(result["response"]["body"]),
        error and error["message"],
        line.decode().strip(),
    )
    # JSON can hold half of a surrogate pair, and Parquet cannot.
    return dict(zip(_TEXTS, (text and text.encode(errors="backslashreplace").decode() for text in texts), strict=True))


def _answer(body: dict[str, Any]) -> tuple[str | None, str | None]:
    """The text and the finish reason of a response's first choice."""
    if choices := body.get("choices"):
        return choices[0].get("text", choices[0].get("message", {}).get("content")), choices[0]["finish_reason"]
    if "output" not in body:
        return None, None
    parts = (part["text"] for item in body["output"] if item["type"] == "message" for part in item["content"])
    return "".join(parts), "stop" if body["status"] == "completed" else "length"
