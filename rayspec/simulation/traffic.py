"""Reads a traffic trace: a CSV file of arrival times, prompt lengths and answer lengths."""

import csv
import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from rayspec.errors import ConfigError
from rayspec.files import open_text

_HEADINGS = (
    ("timestamp", "arrival", "time"),
    ("contexttokens", "prompttokens", "inputtokens", "requesttokens", "inputlength"),
    ("generatedtokens", "outputtokens", "completiontokens", "responsetokens", "outputlength"),
)


@dataclass(slots=True, frozen=True)
class Arrival:
    time: float  # seconds from the first
    prompt: int
    output: int


def read_traffic(path: Path, limit: int | None) -> list[Arrival]:
    """The earliest `limit` requests. A length of zero counts as one."""
    try:
        with path.open("rb") as file:
            lines = open_text(file, errors="replace").read().rstrip("\x1a").split("\n")
        rows = sorted(_rows(path, lines), key=lambda row: row[0])[:limit]
    except (OSError, csv.Error) as error:
        raise ConfigError(f"Cannot read the trace {path}: {error}. Give a CSV file.") from None
    if not rows:
        raise ConfigError(f"{path} has no requests. Give a row for each, under the headings.")
    return [Arrival(time - rows[0][0], prompt, output) for time, prompt, output in rows]


def _rows(path: Path, lines: list[str]) -> list[tuple[float, int, int]]:
    for skipped, heading in enumerate(lines[:20], 1):  # a title may stand above the headings
        for delimiter in ",;\t|":
            if columns := _columns(next(csv.reader([heading], delimiter=delimiter), [])):
                reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
                return [
                    _row(f"{path}, line {skipped + reader.line_num}", cells, columns)
                    for cells in reader
                    if "".join(cells).strip() and _columns(cells) != columns
                ]
    raise ConfigError(f"{path} lacks the headings. Start it with TIMESTAMP,ContextTokens,GeneratedTokens.")


def _columns(cells: list[str]) -> list[int] | None:
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    found = [[index for index, name in enumerate(names) if name in known] for known in _HEADINGS]
    return [indices[0] for indices in found] if all(len(indices) == 1 for indices in found) else None


def _row(place: str, cells: list[str], columns: list[int]) -> tuple[float, int, int]:
    time, *lengths = (cells[index].strip() if index < len(cells) else "" for index in columns)
    counts = [re.fullmatch(r"\+?(\d{1,8})(?:[.,]00?)?", length) for length in lengths]  # 1.000 could be a thousand
    if not (counts[0] and counts[1]):
        raise ConfigError(f"{place}: {lengths} are not token counts. Write plain whole numbers, like 1200.")
    try:
        seconds = _seconds(time)
    except ValueError:
        raise ConfigError(
            f"{place}: {time!r} is no time. Write seconds, like 12.5, or 2024-05-31 18:15:46.5."
        ) from None
    return seconds, max(1, int(counts[0][1])), max(1, int(counts[1][1]))


def _seconds(text: str) -> float:
    if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", text, re.IGNORECASE) and math.isfinite(float(text)):
        return float(text)
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
