"""Resumes a batch from the output of an earlier run."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rayspec.batch.ledger import Ledger
from rayspec.batch.lines import FORMAT_VERSION, RESULT_START, renumbered
from rayspec.batch.storage import OutputFile
from rayspec.errors import ConfigError


@dataclass(slots=True, frozen=True)
class _Result:
    key: str
    status: int
    run: str
    fingerprint: str | None  # version 1 has none
    value: dict[str, Any]


@dataclass(slots=True)
class EarlierRun:
    """Checks and repairs the output that an earlier run left.

    Call `read`, then `require_fingerprint` if there is more to answer. Only `repair` changes the output.
    """

    output: OutputFile
    ledger: Ledger
    run: str
    _fingerprints: set[str] = field(default_factory=set)
    _needs_repair: bool = False

    def read(self) -> None:
        """Mark what is answered. Refuse an output unless every line is a result for this input and these settings."""
        lines, matches, location = 0, 0, self.output.location
        for line in self.output.lines():
            result = _read(line, location)
            self._needs_repair |= self._repaired(line, result) != line
            if not result:
                continue
            self._require_ours(result, location)
            lines, matches = lines + 1, matches + self.ledger.has(result.key)
            if self._stands(result):
                self.ledger.mark_answered(result.key)
        if lines and not matches:
            raise _unrelated(location, "holds the results of another input")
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
        """Drop a torn last line and the errors that a rerun may not repeat. Renumber the lines that have moved."""
        if self._needs_repair:
            self.output.replace(self._repaired_lines())

    def _require_ours(self, result: _Result, location: str) -> None:
        """Refuse an answer that this run would not give. Its fingerprint is noted for `require_fingerprint`."""
        if result.status != 200:
            return
        if not self.ledger.has(result.key):
            raise _unrelated(location, "holds an answer to a line that the input does not have")
        if result.run != self.run:
            raise _unrelated(location, "holds answers from another model, reward or sampling flags")
        if result.fingerprint:
            self._fingerprints.add(result.fingerprint)

    def _repaired_lines(self) -> Iterator[bytes]:
        return (self._repaired(line, _read(line, self.output.location)) for line in self.output.lines())

    def _repaired(self, line: bytes, result: _Result | None) -> bytes:
        if not (result and self._stands(result)):
            return b""
        value = renumbered(result.value, *self.ledger.place_of(result.key))
        if value != result.value:
            return json.dumps(value).encode() + b"\n"
        return line if line.endswith(b"\n") else line.rstrip(b"\0").rstrip() + b"\n"

    def _stands(self, result: _Result) -> bool:
        """Whether a result is kept: it is an answer, or an error that its line would get again."""
        if not (result.status in (200, 400) and result.run == self.run and self.ledger.has(result.key)):
            return False
        duplicate = (result.value.get("error") or {}).get("code") == "duplicate_custom_id"
        return not duplicate or self.ledger.repeats(result.key)  # the other line may have been corrected


def _read(line: bytes, location: str) -> _Result | None:
    """Parse a result line, or return None for a blank or torn one. After a power cut, a file can end in zeros."""
    text = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\0").strip()
    try:
        value = json.loads(text, parse_constant=lambda _: None)  # version 1 could hold NaN
        ours, response = value["rayspec"], value["response"]
        later = ours["version"] > FORMAT_VERSION
        result = _Result(response["request_id"], response["status_code"], ours["run"], ours.get("fingerprint"), value)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        torn = isinstance(error, ValueError) and RESULT_START.startswith(text[: len(RESULT_START)])
        if torn:
            return None
        raise _unrelated(location, "exists and is not the output of rayspec batch") from None
    if later:
        raise ConfigError(f"{location} was written by a later rayspec. Upgrade, or choose another name.")
    return result


def _unrelated(location: str, problem: str) -> ConfigError:
    return ConfigError(f"{location} {problem}. It was left as it is: choose another name, or delete it.")
