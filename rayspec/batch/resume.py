"""Takes up an earlier run's output."""

import codecs
import json
from dataclasses import dataclass

from rayspec.batch.ledger import Ledger
from rayspec.batch.lines import FORMAT_VERSION, RESULT_START
from rayspec.batch.storage import OutputFile
from rayspec.errors import ConfigError


@dataclass(slots=True, frozen=True)
class _Result:
    key: str
    status: int
    run: str
    version: int


def resume(output: OutputFile, ledger: Ledger, run: str) -> None:
    """Mark what is answered. Drop a torn last line, and the errors that a rerun may not repeat.

    Nothing is changed unless every line is a result for this input and these settings.
    """
    lines = matches = dropped = 0
    for line in output.lines():
        if not (result := _read(line, output.location)):
            dropped += 1
            continue
        known = ledger.has(result.key)
        if result.version > FORMAT_VERSION:
            raise ConfigError(f"{output.location} was written by a later rayspec. Upgrade, or choose another name.")
        if result.status == 200 and not known:
            raise _unrelated(output.location, "holds an answer to a line that the input does not have")
        if result.status == 200 and result.run != run:
            raise _unrelated(output.location, "holds answers from another model, reward or sampling flags")
        lines, matches = lines + 1, matches + known
        if _stands(result, ledger, run):
            ledger.mark_answered(result.key)
        dropped += not (_stands(result, ledger, run) and line.endswith(b"\n"))
    if lines and not matches:
        raise _unrelated(output.location, "holds the results of another input")
    if dropped:
        results = ((line, _read(line, output.location)) for line in output.lines())
        output.replace(line.rstrip() + b"\n" for line, result in results if result and _stands(result, ledger, run))


def _stands(result: _Result, ledger: Ledger, run: str) -> bool:
    return result.status in (200, 400) and result.run == run and ledger.has(result.key)


def _read(line: bytes, location: str) -> _Result | None:
    """None for a blank or torn line. After a power cut, a file can end in zeros."""
    text = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\0").strip()
    try:
        value = json.loads(text)
        ours = value["rayspec"]
        return _Result(value["response"]["request_id"], value["response"]["status_code"], ours["run"], ours["version"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        torn = isinstance(error, ValueError) and RESULT_START.startswith(text[: len(RESULT_START)])
        if torn:
            return None
        raise _unrelated(location, "exists and is not the output of rayspec batch") from None


def _unrelated(location: str, problem: str) -> ConfigError:
    return ConfigError(f"{location} {problem}. It was left as it is: choose another name, or delete it.")
