"""Reads a traffic trace: a CSV file of arrival times, prompt lengths and answer lengths."""

import csv
import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from rayspec.errors import ConfigError
from rayspec.files.access import open_text

# A heading is compared with these names in lower case, and without its spaces and punctuation.
_TIME_HEADINGS = ("timestamp", "arrival", "time")
_PROMPT_HEADINGS = ("contexttokens", "prompttokens", "inputtokens", "requesttokens", "inputlength")
_OUTPUT_HEADINGS = ("generatedtokens", "outputtokens", "completiontokens", "responsetokens", "outputlength")

# A count can end in .0 or .00, as spreadsheets write it. It cannot end in .000, since 1.000 could be a thousand.
_TOKEN_COUNT = re.compile(r"\+?(\d{1,8})(?:[.,]00?)?")
_SECONDS = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(slots=True, frozen=True)
class Arrival:
    """One request of a trace."""

    time: float  # The request arrives this many seconds after the first request.
    prompt: int  # The prompt has this many tokens.
    output: int  # The answer has this many tokens.


@dataclass(slots=True, frozen=True)
class _Row:
    place: str  # Messages name the row by this path and line.
    cells: list[str]


def read_traffic(path: Path, limit: int | None) -> list[Arrival]:
    """Read the earliest `limit` requests of a trace. A length of zero counts as one."""
    try:
        with path.open("rb") as file:
            # Only digits and dates are read, so a byte that cannot be decoded in another column does no harm.
            arrivals = _read_arrivals(open_text(file, errors="replace"), path)
    except OSError as error:
        raise ConfigError(f"Cannot read the trace {path}: {error}. Give a CSV file.") from None

    arrivals.sort(key=lambda arrival: arrival.time)
    arrivals = arrivals[:limit]
    if not arrivals:
        raise ConfigError(f"{path} has no requests. Give a row for each, under the headings.")

    start = arrivals[0].time
    return [dataclasses.replace(arrival, time=arrival.time - start) for arrival in arrivals]


def _read_arrivals(text: IO[str], path: Path) -> list[Arrival]:
    """Return the requests in the order of the file, with the times that the file gives."""
    rows = _read_rows(text, path)
    header = next(rows, None)
    if header is None:
        return []
    time_column = _find_column(header, _TIME_HEADINGS)
    prompt_column = _find_column(header, _PROMPT_HEADINGS)
    output_column = _find_column(header, _OUTPUT_HEADINGS)

    arrivals = []
    for row in rows:
        if row.cells == header.cells:  # Files that were joined repeat their headings.
            continue
        _require_aligned(row, num_columns=len(header.cells))
        arrival = Arrival(
            time=_parse_time(row.cells[time_column], row.place),
            prompt=_parse_token_count(row.cells[prompt_column], row.place),
            output=_parse_token_count(row.cells[output_column], row.place),
        )
        arrivals.append(arrival)
    return arrivals


def _read_rows(text: IO[str], path: Path) -> Iterator[_Row]:
    """Yield the rows that are not blank. A quoted cell can span lines, so a row is named by its first line."""
    reader = csv.reader(text, skipinitialspace=True, strict=True)
    first_line = 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield _Row(f"{path}, line {first_line}", cells)
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {first_line}: this is not valid CSV ({error}). "
            "Put commas between the cells, and close each quote at the end of its cell."
        ) from None


def _find_column(header: _Row, known_headings: tuple[str, ...]) -> int:
    """Return the index of the one column that has one of these headings."""
    columns = []
    for column, heading in enumerate(header.cells):
        if re.sub(r"[\W_]", "", heading).lower() in known_headings:
            columns.append(column)

    if not columns:
        raise ConfigError(
            f"{header.place} lacks the headings: it reads {','.join(header.cells)!r:.80}. "
            "Save the trace as CSV with commas between the cells, and not semicolons or tabs. "
            "Start it with TIMESTAMP,ContextTokens,GeneratedTokens, with no title above."
        )
    if len(columns) > 1:
        headings = " and ".join(header.cells[column] for column in columns)
        raise ConfigError(f"{header.place}: the headings {headings:.200} mean the same. Rename all but one.")
    return columns[0]


def _require_aligned(row: _Row, num_columns: int) -> None:
    """Refuse a row whose values may have shifted into other columns, or that hides another row.

    A decimal comma, a thousands separator or a missing cell changes the number of cells. Two stray quotes are valid
    CSV, but the cell between them takes in the commas and the token counts of a whole row.
    """
    if len(row.cells) != num_columns:
        raise ConfigError(
            f"{row.place}: it has {len(row.cells)} cells, under {num_columns} headings. "
            "Give each row one cell for each heading, and write numbers like 0.5 and 1200."
        )

    for cell in row.cells:
        if "\n" not in cell or cell.count(",") < num_columns - 1:
            continue
        token_counts = [part for part in re.split("[,\n]", cell) if _TOKEN_COUNT.fullmatch(part.strip())]
        if len(token_counts) >= 2:
            raise ConfigError(f"{row.place}: a quote takes in the rows that follow. Close the quote, or remove it.")


def _parse_token_count(cell: str, place: str) -> int:
    match = _TOKEN_COUNT.fullmatch(cell)
    if match is None:
        raise ConfigError(f"{place}: {cell!r:.80} is not a token count. Write a plain whole number, like 1200.")
    return max(1, int(match[1]))


def _parse_time(cell: str, place: str) -> float:
    """Return a time in seconds. A date without a time zone is taken to be in UTC."""
    try:
        if _SECONDS.fullmatch(cell) and math.isfinite(float(cell)):
            return float(cell)
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise ConfigError(
            f"{place}: {cell!r:.80} is no time. Write seconds, like 12.5, or 2024-05-31 18:15:46.5."
        ) from None

    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return moment.timestamp()
