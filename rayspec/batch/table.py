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
from rayspec.batch.storage import OutputFile, exists, open_input, require_other, write_whole
from rayspec.errors import ConfigError
from rayspec.files.parquet import is_parquet, metadata_of, read_batches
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
        self._has_own = any(self.lines())  # results that the table lacks
        try:
            earlier = self._earlier_results() if exists(location) else iter(())
            if (first := next(earlier, None)) and not self._has_own:
                self.replace(itertools.chain([first], earlier))
                self.location = location  # which is what a refusal is about
        except BaseException:
            self.close()
            raise

    def append(self, line: bytes) -> None:
        self._has_own = True
        super().append(line)

    def finish(self, source: IO[bytes], ledger: Ledger) -> None:
        """Write the table, in the order of the input. Every record must have a result."""
        for line in self.lines():
            ledger.keep_result(json.loads(line)["response"]["request_id"], line)
        write_whole(self._destination, lambda file: _write(file, _inputs(source, self._source), ledger.results()))
        self._has_own = False

    def close(self) -> None:
        if self._has_own:
            super().close()
        else:
            self.delete()

    def _earlier_results(self) -> Iterator[bytes]:
        with open_input(self._destination) as file:
            if not is_parquet(file):  # an earlier release wrote JSON Lines under any name
                file.seek(0)
                yield from file
                return
            if (version := metadata_of(file, self._destination).get(b"rayspec.version")) != str(_VERSION).encode():
                problem = "was written by a later rayspec" if version else "is not the output of rayspec batch"
                raise ConfigError(f"{self._destination} {problem}. It was left as it is: choose another name.")
            for batch in read_batches(file, self._destination, ["result"]):
                yield from (result.encode() + b"\n" for result in batch["result"].to_pylist())


def _inputs(source: IO[bytes], name: str) -> Iterator[pa.Array]:
    """The input's rows with their own types, or its records as JSON."""
    if is_parquet(source):
        yield from (batch.to_struct_array() for batch in read_batches(source, name))
        return
    records = (json.dumps(record.value) for record in read_records(source, name))
    while some := list(itertools.islice(records, _GROUP_ROWS)):
        yield pa.array(some)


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
    name, error = result["custom_id"], result["error"]
    name, answer = name if isinstance(name, str) else json.dumps(name), _answer(result["response"]["body"])
    values = name, *answer, error and error["message"], line.decode().strip()
    # JSON can hold half of a surrogate pair, and Parquet cannot.
    return {key: e and e.encode(errors="backslashreplace").decode() for key, e in zip(_TEXTS, values, strict=True)}


def _answer(body: dict[str, Any]) -> tuple[str | None, str | None]:
    """The text and the finish reason of a response's first choice."""
    if choices := body.get("choices"):
        return choices[0].get("text", choices[0].get("message", {}).get("content")), choices[0]["finish_reason"]
    if "output" not in body:
        return None, None
    parts = (part["text"] for item in body["output"] if item["type"] == "message" for part in item["content"])
    return "".join(parts), "stop" if body["status"] == "completed" else "length"
