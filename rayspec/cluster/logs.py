"""Brings the actors' log records to the programs that use the engine.

Ray keeps each actor's output in a file of its own. So coordinators and servers also pass their records to the router,
and every program that is connected reads them from there into its own `logging`.
"""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from rayspec.cluster.calls import logging_failure, result
from rayspec.files.log_output import log_to_stderr

logger = logging.getLogger("rayspec")

_KEPT = 20_000  # records
_INTERVAL = 0.5  # seconds
_CALL_SECONDS = 2


@dataclass(slots=True, frozen=True)
class LogLine:
    created: float
    level: int
    text: str


class LogBuffer(logging.Handler):
    """Keeps the latest records, for readers that each count how many they have had."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[LogLine] = deque(maxlen=_KEPT)
        self._count = 0
        self._guard = threading.Lock()

    @classmethod
    def of_actor(cls, level: str = "info") -> "LogBuffer":
        """Set up an actor's logging, and return the buffer that gets its records."""
        log_to_stderr(level)
        logger.addHandler(buffer := cls())
        return buffer

    def emit(self, record: logging.LogRecord) -> None:
        self.add([LogLine(record.created, record.levelno, self.format(record))])

    def add(self, lines: list[LogLine]) -> None:
        with self._guard:
            self._lines += lines
            self._count += len(lines)

    def since(self, count: int | None) -> tuple[list[LogLine], int]:
        """Return the lines after the first `count`, or with None no lines, and the count to give next time."""
        with self._guard:
            new = 0 if count is None else self._count - count
            return [*itertools.islice(reversed(self._lines), new)][::-1], self._count


class Relay:
    """Moves log lines at intervals on a thread, and once more when it is closed. A move that fails is tried again."""

    def __init__(self, move: Callable[[], None]) -> None:
        self._move, self._closed = move, threading.Event()
        self._thread = threading.Thread(target=self._run, name="rayspec-log", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(2 * _CALL_SECONDS + 1)  # Ray must not shut down under a waiting call

    def _run(self) -> None:
        while True:
            is_last = self._closed.wait(_INTERVAL)
            if not ray.is_initialized():
                return
            with logging_failure("The router's log is out of reach.", logging.DEBUG):
                self._move()
            if is_last:
                return


def follow(router: Any, from_start: bool) -> Relay:
    """Log here what the router collects."""
    place: tuple[str, int] | None = ("", 0) if from_start else None
    call = None

    def move() -> None:
        nonlocal place, call
        call = call or router.read_log.remote(place)
        if ray.wait([call], timeout=_CALL_SECONDS)[0]:  # calls must not pile up behind a router that hangs
            answered, call = call, None
            lines, place = result(answered, _CALL_SECONDS, "reading the log")
            for line in (each for each in lines if logger.isEnabledFor(each.level)):
                record = logger.makeRecord(logger.name, line.level, "", 0, line.text, (), None)
                record.created, record.msecs = line.created, int(line.created % 1 * 1000)
                logger.handle(record)

    return Relay(move)


def forward(buffer: LogBuffer, router: Any) -> Relay:
    """Pass an actor's records to the router."""
    count = 0

    def move() -> None:
        nonlocal count
        lines, new_count = buffer.since(count)
        if lines:
            result(router.write_log.remote(lines), _CALL_SECONDS, "writing the log")
        count = new_count

    return Relay(move)
