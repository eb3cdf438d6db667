"""Progress bars that also suit a job's log."""

import sys
from typing import Any

from tqdm import tqdm

_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_REFRESH_SECONDS = 10.0  # Each refresh adds a line to a log.


def progress_bar(title: str | None, total: int, done: int, unit: str) -> Any:
    """Return a tqdm bar that starts at `done` of `total` units."""
    refresh_seconds = _LOG_REFRESH_SECONDS
    if sys.stderr.isatty():
        refresh_seconds = _TERMINAL_REFRESH_SECONDS
    return tqdm(desc=title, total=total, initial=done, unit=unit, mininterval=refresh_seconds)
