"""Resumes a batch from the output of an earlier run."""

import codecs
import datetime
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rayspec.batch.ledger import Ledger
from rayspec.batch.lines import FORMAT_VERSION, RESULT_START
from rayspec.batch.storage import OutputFile
from rayspec.errors import ConfigError


@dataclass(slots=True, frozen=True)
class _Result:
    key: str
    status: int
    run: str
    fingerprint: str | None  # version 1 has none
    date: datetime.date | None  # of its batch's first run; an error may have none
    value: dict[str, Any]


@dataclass(slots=True)
class EarlierRun:
    """Checks and repairs the output that an earlier run left.

    Call `read`, `require_fingerprint` and `repair`, in that order. Only `repair` changes the output.
    """

    output: OutputFile
    ledger: Ledger
    run: str
    date: datetime.date | None = None  # of the first run, once `read` has found an answer
    _fingerprints: set[str] = field(default_factory=set)
    _needs_repair: bool = False

    def read(self) -> None:
        """Mark what is answered. Refuse an output unless every line is a result for this input and these settings."""
        location = self.output.location
        for line in self.output.lines():
            result = _read(line, location)
            self._needs_repair |= self._repaired(line, result) != line
            if not result:
                continue
            self._require_ours(result, location)
            if result.status == 200:
                self.ledger.mark_answered(result.key)
        for location, line in self.output.superseded():
            if result := _read(line, location):
                self._require_ours(result, location)

    def require_fingerprint(self, fingerprint: str) -> None:
        if others := self._fingerprints - {fingerprint}:
            raise _unrelated(
                self.output.location,
                f"holds answers with the fingerprint {min(others)}, and this engine has {fingerprint}: its weights, "
                "adapters, tokenizer, dtype, tensor-parallel size or kernels differ",
            )

    def repair(self) -> None:
        """Drop a torn last line and every error, and renumber the lines that have moved.

        A line that failed is always tried again, since even a 400 can depend on the engine's settings.
        """
        if self._needs_repair:
            self.output.replace(self._repaired_lines())

    def _require_ours(self, result: _Result, location: str) -> None:
        """Refuse an answer that this run would not give. Note its fingerprint and its date."""
        if result.status != 200:
            return
        if not self.ledger.has(result.key):
            raise _unrelated(location, "holds an answer to a line that the input does not have")
        if result.run != self.run:
            raise _unrelated(location, "holds answers from another model, reward or sampling flags")
        if result.fingerprint:
            self._fingerprints.add(result.fingerprint)
        if result.date and (self.date is None or result.date < self.date):
            self.date = result.date

    def _repaired_lines(self) -> Iterator[bytes]:
        return (self._repaired(line, _read(line, self.output.location)) for line in self.output.lines())

    def _repaired(self, line: bytes, result: _Result | None) -> bytes:
        if result is None or result.status != 200 or not self.ledger.has(result.key):
            return b""
        number, custom_id = self.ledger.place_of(result.key)
        value = result.value | {"custom_id": custom_id, "line": number}
        if value != result.value:
            return json.dumps(value).encode() + b"\n"
        return line if line.endswith(b"\n") else line.rstrip(b"\0").rstrip() + b"\n"


def _read(line: bytes, location: str) -> _Result | None:
    """Parse a result line, or return None for a blank or torn one. After a power cut, a file can end in zeros."""
    text = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\0").strip()
    try:
        value = json.loads(text, parse_constant=lambda _: None)  # version 1 could hold NaN
        ours = value["rayspec"]
        later = ours["version"] > FORMAT_VERSION
        result = _Result(
            key=value["response"]["request_id"],
            status=value["response"]["status_code"],
            run=ours["run"],
            fingerprint=ours.get("fingerprint"),
            date=_date_of(value),
            value=value,
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        torn = isinstance(error, json.JSONDecodeError | UnicodeError) and RESULT_START.startswith(
            text[: len(RESULT_START)]
        )
        if torn:
            return None
        raise _unrelated(location, "exists and is not the output of rayspec batch") from None
    if later:
        raise ConfigError(f"{location} was written by a later rayspec. Upgrade, or choose another name.")
    return result


def _date_of(result: dict[str, Any]) -> datetime.date | None:
    """Return the date on which a result's prompt was rendered. Older results record only when they were made."""
    if recorded := result["rayspec"].get("date"):
        return datetime.date.fromisoformat(recorded)
    body = result["response"]["body"]
    created = body.get("created") or body.get("created_at")
    return datetime.date.fromtimestamp(created) if created else None


def _unrelated(location: str, problem: str) -> ConfigError:
    return ConfigError(f"{location} {problem}. It was left as it is: choose another name, or delete it.")
