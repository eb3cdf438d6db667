"""Resumes a batch from the output of an earlier run."""

import codecs
import datetime
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from rayspec.api.bodies import Json
from rayspec.batch.ledger import Ledger
from rayspec.batch.lines import FORMAT_VERSION, RESULT_PREFIX
from rayspec.batch.output import OutputFile
from rayspec.errors import ConfigError


@dataclass(slots=True, frozen=True)
class _Result:
    """A parsed line of an output."""

    key: str
    is_answer: bool  # Otherwise, the result is an error.
    run_id: str
    fingerprint: str | None  # Version 1 of the format has no fingerprint.
    date: datetime.date | None  # This is the date of the batch's first run. An error may have no date.
    value: Json


@dataclass(slots=True)
class EarlierRun:
    """Checks and repairs the output that an earlier run left.

    Call `read`, `require_fingerprint` and `repair`, in that order. Only `repair` changes the output.
    """

    output: OutputFile
    ledger: Ledger
    run_id: str  # This is the id of the present run, which the earlier answers must have too.
    date: datetime.date | None = None  # `read` sets this to the date of the first run, if the output has an answer.
    _fingerprints: set[str] = field(default_factory=set)
    _needs_repair: bool = False

    def read(self) -> None:
        """Mark what is answered. Refuse an output unless every line is a result for this input and these settings."""
        location = self.output.location
        for line in self.output.lines():
            result = _parse_result(line, location)
            if self._repair_line(line, result) != line:
                self._needs_repair = True
            if result and result.is_answer:
                self._check_answer(result, location)
                self.ledger.mark_answered(result.key)

        for other_location, line in self.output.superseded_lines():
            result = _parse_result(line, other_location)
            if result and result.is_answer:
                self._check_answer(result, other_location)

    def is_continued_by(self, fingerprint: str, activations: str) -> bool:
        """Return whether an engine would have given the output's answers, as far as the output tells."""
        if self._fingerprints:
            return self._fingerprints == {fingerprint}
        # Version 1 of the format has no fingerprints, and float32 was the default in its time.
        return self.ledger.num_answered == 0 or activations == "float32"

    def require_fingerprint(self, fingerprint: str) -> None:
        """Refuse an output that holds the answers of an engine with another fingerprint."""
        other_fingerprints = self._fingerprints - {fingerprint}
        if other_fingerprints:
            raise _unrelated_output_error(
                self.output.location,
                f"holds answers with the fingerprint {min(other_fingerprints)}, and this engine has {fingerprint}: "
                "its weights, adapters, tokenizer, dtype, activations, tensor-parallel size or kernels differ",
            )

    def repair(self) -> None:
        """Drop a half-written last line and every error, and renumber the lines that have moved.

        A line that failed is always tried again, since even a 400 can depend on the engine's settings.
        """
        if self._needs_repair:
            self.output.replace(self._repaired_lines())

    def _check_answer(self, answer: _Result, location: str) -> None:
        """Refuse an answer that this run would not give. Note the answer's fingerprint and its date."""
        if not self.ledger.has(answer.key):
            raise _unrelated_output_error(location, "holds an answer to a line that the input does not have")
        if answer.run_id != self.run_id:
            raise _unrelated_output_error(location, "holds answers from another model, reward or sampling flags")

        if answer.fingerprint:
            self._fingerprints.add(answer.fingerprint)
        if answer.date and (self.date is None or answer.date < self.date):
            self.date = answer.date

    def _repaired_lines(self) -> Iterator[bytes]:
        for line in self.output.lines():
            result = _parse_result(line, self.output.location)
            yield self._repair_line(line, result)

    def _repair_line(self, line: bytes, result: _Result | None) -> bytes:
        """Return a line as the output should have it, or no bytes if the line should be dropped."""
        if result is None or not result.is_answer or not self.ledger.has(result.key):
            return b""

        label = self.ledger.label_of(result.key)
        relabelled = {**result.value, "custom_id": label.custom_id, "line": label.line_number}
        if relabelled != result.value:
            return json.dumps(relabelled).encode() + b"\n"
        if not line.endswith(b"\n"):
            return line.rstrip(b"\0").rstrip() + b"\n"
        return line


def _parse_result(line: bytes, location: str) -> _Result | None:
    """Parse a result line. Return None for a line that is blank or half-written."""
    # After a power cut, a file can end in zeros.
    text = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\0").strip()
    try:
        value = json.loads(text, parse_constant=lambda _: None)  # Version 1 of the format could hold NaN.
        provenance = value["rayspec"]
        is_from_later_release = provenance["version"] > FORMAT_VERSION
        result = _Result(
            key=value["response"]["request_id"],
            is_answer=value["response"]["status_code"] == 200,
            run_id=provenance["run"],
            fingerprint=provenance.get("fingerprint"),
            date=_date_of(value),
            value=value,
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        is_unparsable = isinstance(error, json.JSONDecodeError | UnicodeError)
        starts_as_result = RESULT_PREFIX.startswith(text[: len(RESULT_PREFIX)])
        if is_unparsable and starts_as_result:
            return None
        raise _unrelated_output_error(location, "exists and is not the output of rayspec batch") from None

    if is_from_later_release:
        raise ConfigError(f"{location} was written by a later rayspec. Upgrade, or choose another name.")
    return result


def _date_of(result: Json) -> datetime.date | None:
    """Return the date on which a result's prompt was rendered. Older results record only when they were made."""
    recorded_date = result["rayspec"].get("date")
    if recorded_date:
        return datetime.date.fromisoformat(recorded_date)

    body = result["response"]["body"]
    created = body.get("created") or body.get("created_at")
    if created:
        return datetime.date.fromtimestamp(created)
    return None


def _unrelated_output_error(location: str, problem: str) -> ConfigError:
    return ConfigError(f"{location} {problem}. It was left as it is: choose another name, or delete it.")
