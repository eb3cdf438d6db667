"""Which lines a file has and which are answered. It is kept on disk, so that memory is flat in the file's size."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from rayspec.batch.lines import Line, content_digest, given_id
from rayspec.errors import ConfigError
from rayspec.files.records import Record


class Ledger:
    def __init__(self, source: str) -> None:
        self._source = source
        self.total = self.answered = 0
        self._database = sqlite3.connect("")  # a temporary file
        self._database.executescript(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, key TEXT UNIQUE, line INTEGER, custom_id TEXT,"
            " repeats INTEGER, answered INTEGER);"
            "CREATE TABLE copies (digest TEXT PRIMARY KEY, count INTEGER);"
            "CREATE TABLE names (custom_id TEXT PRIMARY KEY, line INTEGER);"
            "CREATE TABLE results (key TEXT PRIMARY KEY, result BLOB);"
        )

    def add(self, record: Record) -> None:
        """Add the input's next record. Its key is the digest of its content, and its number among equal records."""
        run, digest, given, repeats = self._database.execute, content_digest(record), given_id(record), None
        self.total += 1
        run("INSERT INTO copies VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET count = count + 1", (digest,))
        (copy,) = run("SELECT count FROM copies WHERE digest = ?", (digest,)).fetchone()
        name = json.dumps(f"request-{self.total}" if given is None else given)
        if not run("INSERT OR IGNORE INTO names VALUES (?, ?)", (name, record.line)).rowcount:
            (repeats,) = run("SELECT line FROM names WHERE custom_id = ?", (name,)).fetchone()
        run("INSERT INTO lines VALUES (?, ?, ?, ?, ?, 0)", (self.total, f"{digest}_{copy}", record.line, name, repeats))

    def has(self, key: str) -> bool:
        return self._database.execute("SELECT 1 FROM lines WHERE key = ?", (key,)).fetchone() is not None

    def place_of(self, key: str) -> tuple[int, Any]:
        """The line number and the `custom_id` of the record with this key."""
        line, name = self._database.execute("SELECT line, custom_id FROM lines WHERE key = ?", (key,)).fetchone()
        return line, json.loads(name)

    def mark_answered(self, key: str) -> None:
        update = "UPDATE lines SET answered = 1 WHERE key = ? AND NOT answered"
        self.answered += self._database.execute(update, (key,)).rowcount

    def unanswered(self, records: Iterable[Record]) -> Iterator[Line]:
        """Yield the lines that lack an answer, from another reading of the input. Refuse an input that has changed."""
        query = "SELECT key, custom_id, repeats, answered FROM lines WHERE number = ?"
        changed = ConfigError(f"{self._source} changed while it was read. Run the command again to go on.")
        number = 0
        for number, record in enumerate(records, 1):
            row = self._database.execute(query, (number,)).fetchone()
            if row is None or not row[0].startswith(content_digest(record)):
                raise changed
            key, name, repeats, answered = row
            if not answered:
                yield Line(record, json.loads(name), key, repeats)
        if number < self.total:
            raise changed

    def require_unchanged(self, records: Iterable[Record]) -> None:
        for _ in self.unanswered(records):
            pass

    def keep_result(self, key: str, result: bytes) -> None:
        self._database.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", (key, result))

    def results(self) -> Iterator[bytes]:
        """The kept results, in the order of their records."""
        rows = self._database.execute("SELECT result FROM lines CROSS JOIN results USING (key) ORDER BY number")
        return (result for (result,) in rows)

    def close(self) -> None:
        self._database.close()
