"""Stores an evaluation's results, each under a hash of the inputs that it depends on."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rayspec.errors import ConfigError

FORMAT = "rayspec-eval"
FORMAT_VERSION = 1


class Journal:
    """An append-only store of results, from which an evaluation resumes.

    A run with other inputs measures again only what depends on them, and keeps the earlier results.

    Each engine's fingerprint is stored when the engine starts, so the last fingerprint before an answer in the file
    is that of the engine that gave the answer.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "journal.jsonl"
        self._results: dict[str, Any] = {}
        self._results_by_fingerprint: dict[tuple[str | None, str], Any] = {}
        self._last_fingerprint: str | None = None
        self.predates_fingerprints = False  # The journal has turns from before engines had fingerprints.
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(folder / "journal.lock", timeout=0)
            self._lock.acquire()
            self._read()
        except Timeout:
            raise ConfigError(f"Another run is writing to {folder}. Wait for it, or choose another --output.") from None
        except OSError as error:
            raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from None

    def get(self, *parts: object) -> Any:
        return self._results.get(_key(parts))

    def get_under(self, fingerprint: str | None, *parts: object) -> Any:
        """Return a result that was stored under this fingerprint. The oldest journals' results are under None."""
        return self._results_by_fingerprint.get((fingerprint, _key(parts)))

    def put(self, *parts: object, result: object) -> None:
        self._remember(_key(parts), result)
        self._append({"key": _key(parts), "result": result})

    def close(self) -> None:
        self._lock.release()

    def _read(self) -> None:
        data = self._path.read_bytes() if self._path.exists() else b""
        if not data:
            self._append({"format": FORMAT, "version": FORMAT_VERSION})
            return
        whole = data[: data.rfind(b"\n") + 1]  # A crash can tear the last line.
        try:
            head, *lines = map(json.loads, whole.splitlines())
            if head["format"] != FORMAT or head["version"] > FORMAT_VERSION:
                raise ValueError(head)
            for line in lines:
                self._remember(line["key"], line["result"])
        except (ValueError, LookupError, TypeError):
            raise ConfigError(
                f"{self._path} is damaged, or no journal that this rayspec reads. Upgrade, or choose another --output."
            ) from None
        os.truncate(self._path, len(whole))

    def _remember(self, key: str, result: object) -> None:
        if isinstance(result, str) and result.startswith("fp_"):
            self._last_fingerprint = result
        if isinstance(result, dict) and "answers" in result and self._last_fingerprint is None:
            self.predates_fingerprints = True
        self._results[key] = result
        self._results_by_fingerprint[self._last_fingerprint, key] = result

    def _append(self, line: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")


def _key(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
