"""Which lines a file has and which are answered. It is kept on disk, so that memory is flat in the file's size."""

import json
import sqlite3

from rayspec.batch.lines import Line, fingerprint
from rayspec.records import Record


class Ledger:
    def __init__(self) -> None:
        self.total = self.answered = 0
        self._database = sqlite3.connect("")  # a temporary file
        self._database.executescript(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, key TEXT UNIQUE, repeats INTEGER, answered INTEGER);"
            "CREATE TABLE copies (fingerprint TEXT PRIMARY KEY, count INTEGER);"
            "CREATE TABLE names (custom_id TEXT PRIMARY KEY, line INTEGER);"
        )

    def add(self, record: Record) -> None:
        run, digest, repeats = self._database.execute, fingerprint(record), None
        run("INSERT INTO copies VALUES (?, 1) ON CONFLICT (fingerprint) DO UPDATE SET count = count + 1", (digest,))
        (copy,) = run("SELECT count FROM copies WHERE fingerprint = ?", (digest,)).fetchone()
        if record.value.get("custom_id") is not None:
            name = json.dumps(record.value["custom_id"])
            if not run("INSERT OR IGNORE INTO names VALUES (?, ?)", (name, record.line)).rowcount:
                (repeats,) = run("SELECT line FROM names WHERE custom_id = ?", (name,)).fetchone()
        self.total += 1
        run("INSERT INTO lines VALUES (?, ?, ?, 0)", (self.total, f"{digest}_{copy}", repeats))

    def has(self, key: str) -> bool:
        return self._database.execute("SELECT 1 FROM lines WHERE key = ?", (key,)).fetchone() is not None

    def mark_answered(self, key: str) -> None:
        update = "UPDATE lines SET answered = 1 WHERE key = ? AND NOT answered"
        self.answered += self._database.execute(update, (key,)).rowcount

    def unanswered(self, number: int, record: Record) -> Line | None:
        """The line for the file's record of this number. Raises LookupError if that is not the record added."""
        row = self._database.execute("SELECT key, repeats, answered FROM lines WHERE number = ?", (number,)).fetchone()
        if row is None or not row[0].startswith(fingerprint(record)):
            raise LookupError(number)
        return None if row[2] else Line(record, number, row[0], row[1])

    def close(self) -> None:
        self._database.close()
