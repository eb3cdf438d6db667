"""Which lines a file has, and which are answered. The ledger is on disk, so that memory does not grow with the file."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rayspec.batch.lines import Line, content_digest, given_id
from rayspec.errors import ConfigError
from rayspec.files.records import Record

_SCHEMA = """
-- Each record of the input has a row. Every custom_id is stored as JSON, since it can have any type.
CREATE TABLE lines (
    position INTEGER PRIMARY KEY,  -- The first record is 1.
    key TEXT UNIQUE,
    line_number INTEGER,
    custom_id TEXT,
    duplicate_of INTEGER,  -- This is the number of an earlier line with the same custom_id.
    is_answered INTEGER DEFAULT 0
);
CREATE TABLE copies (digest TEXT PRIMARY KEY, num_copies INTEGER);
CREATE TABLE first_lines (custom_id TEXT PRIMARY KEY, line_number INTEGER);
CREATE TABLE results (key TEXT PRIMARY KEY, result BLOB);
"""


@dataclass(slots=True, frozen=True)
class LineLabel:
    """The fields of a result that depend on where its record stands in the input."""

    line_number: int
    custom_id: Any


class Ledger:
    """The records of one input, by their keys.

    A record's key is the digest of its content, and its number among the records with that digest. So a key stays the
    same when other lines are added, corrected or moved.
    """

    def __init__(self, source: str) -> None:
        self.num_lines = 0
        self.num_answered = 0
        self._source = source
        self._database = sqlite3.connect("")  # With an empty name, SQLite uses a temporary file.
        self._database.executescript(_SCHEMA)

    def add(self, record: Record) -> None:
        """Add the input's next record."""
        self.num_lines += 1
        key = self._new_key(record)

        custom_id = given_id(record)
        if custom_id is None:
            custom_id = f"request-{self.num_lines}"
        custom_id_json = json.dumps(custom_id)
        duplicate_of = self._claim_custom_id(custom_id_json, record.line)

        self._database.execute(
            "INSERT INTO lines (position, key, line_number, custom_id, duplicate_of) VALUES (?, ?, ?, ?, ?)",
            (self.num_lines, key, record.line, custom_id_json, duplicate_of),
        )

    def has(self, key: str) -> bool:
        return self._select_one("SELECT 1 FROM lines WHERE key = ?", key) is not None

    def label_of(self, key: str) -> LineLabel:
        line_number, custom_id_json = self._select_one("SELECT line_number, custom_id FROM lines WHERE key = ?", key)
        return LineLabel(line_number, json.loads(custom_id_json))

    def mark_answered(self, key: str) -> None:
        cursor = self._database.execute("UPDATE lines SET is_answered = 1 WHERE key = ? AND NOT is_answered", (key,))
        self.num_answered += cursor.rowcount

    def unanswered(self, records: Iterable[Record]) -> Iterator[Line]:
        """Yield the lines that lack an answer, from another reading of the input. Refuse an input that has changed."""
        query = "SELECT key, custom_id, duplicate_of, is_answered FROM lines WHERE position = ?"
        num_read = 0
        for record in records:
            num_read += 1
            if num_read > self.num_lines:
                raise self._input_changed_error()
            key, custom_id_json, duplicate_of, is_answered = self._select_one(query, num_read)
            if not key.startswith(content_digest(record)):
                raise self._input_changed_error()
            if not is_answered:
                yield Line(record, custom_id=json.loads(custom_id_json), key=key, duplicate_of=duplicate_of)

        if num_read < self.num_lines:
            raise self._input_changed_error()

    def require_unchanged(self, records: Iterable[Record]) -> None:
        """Refuse another reading of the input unless it has the same records."""
        for _ in self.unanswered(records):
            pass

    def store_result(self, key: str, result: bytes) -> None:
        self._database.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", (key, result))

    def results(self) -> Iterator[bytes]:
        """Return the stored results, in the order of their records."""
        # CROSS JOIN makes SQLite walk `lines` first, which is in order already, and so sort nothing.
        rows = self._database.execute("SELECT result FROM lines CROSS JOIN results USING (key) ORDER BY position")
        return (result for (result,) in rows)

    def close(self) -> None:
        self._database.close()

    def _new_key(self, record: Record) -> str:
        """Count one more record with this content, and return the record's key."""
        digest = content_digest(record)
        self._database.execute(
            "INSERT INTO copies VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET num_copies = num_copies + 1", (digest,)
        )
        (num_copies,) = self._select_one("SELECT num_copies FROM copies WHERE digest = ?", digest)
        return f"{digest}_{num_copies}"

    def _claim_custom_id(self, custom_id_json: str, line_number: int) -> int | None:
        """Note that this line has this id. If an earlier line has the id already, return that line's number."""
        cursor = self._database.execute(
            "INSERT OR IGNORE INTO first_lines VALUES (?, ?)", (custom_id_json, line_number)
        )
        if cursor.rowcount:
            return None
        (first_line,) = self._select_one("SELECT line_number FROM first_lines WHERE custom_id = ?", custom_id_json)
        return first_line

    def _select_one(self, query: str, argument: str | int) -> Any:
        return self._database.execute(query, (argument,)).fetchone()

    def _input_changed_error(self) -> ConfigError:
        return ConfigError(f"{self._source} changed while it was read. Run the command again to go on.")
