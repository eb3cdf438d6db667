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
from typing import Protocol

import ray

from rayspec.cluster.calls import Call, Handle, logging_failure, remote, result
from rayspec.files.log_output import log_to_stderr

logger = logging.getLogger("rayspec")

_MAX_KEPT_LINES = 20_000
_RELAY_INTERVAL_SECONDS = 0.5
_CALL_SECONDS = 2


@dataclass(slots=True, frozen=True)
class LogLine:
    created: float
    level: int
    text: str


@dataclass(slots=True, frozen=True)
class LogPosition:
    """How far a reader has read the router's log. A router that is restarted begins a new log."""

    incarnation_id: str
    num_lines: int


class LogCollector(Protocol):
    """The methods by which the router takes log lines and hands them out."""

    async def write_log(self, lines: list[LogLine]) -> None: ...

    async def read_log(self, position: LogPosition | None) -> tuple[list[LogLine], LogPosition]: ...


class LogBuffer(logging.Handler):
    """Keeps the latest log lines. Each reader counts how many lines it has had."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[LogLine] = deque(maxlen=_MAX_KEPT_LINES)
        self._num_lines = 0
        self._lines_lock = threading.Lock()

    @classmethod
    def of_actor(cls, level: str = "info") -> "LogBuffer":
        """Set up an actor's logging, and return the buffer that gets its records."""
        log_to_stderr(level)
        buffer = cls()
        logger.addHandler(buffer)
        return buffer

    def emit(self, record: logging.LogRecord) -> None:
        line = LogLine(record.created, record.levelno, self.format(record))
        self.add([line])

    def add(self, lines: list[LogLine]) -> None:
        with self._lines_lock:
            self._lines.extend(lines)
            self._num_lines += len(lines)

    def since(self, num_read: int | None) -> tuple[list[LogLine], int]:
        """Return the lines after the first `num_read`, and the number to give next time. None skips all lines."""
        with self._lines_lock:
            if num_read is None:
                return [], self._num_lines
            lines = list(itertools.islice(reversed(self._lines), self._num_lines - num_read))
            lines.reverse()
            return lines, self._num_lines


class Relay:
    """Calls `move_lines` on a thread at intervals, and once more when closed. A move that fails is tried again."""

    def __init__(self, move_lines: Callable[[], None]) -> None:
        self._move_lines = move_lines
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rayspec-log", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._thread:
            # Wait for the last move, because Ray must not shut down under a waiting call.
            self._thread.join(2 * _CALL_SECONDS + 1)

    def _run(self) -> None:
        while True:
            is_last_move = self._closed.wait(_RELAY_INTERVAL_SECONDS)
            if not ray.is_initialized():
                return
            with logging_failure("The router's log is out of reach.", logging.DEBUG):
                self._move_lines()
            if is_last_move:
                return


def follow(router: Handle[LogCollector], from_start: bool) -> Relay:
    """Log in this process the lines that the router collects."""
    position = None
    if from_start:
        position = LogPosition(incarnation_id="", num_lines=0)
    unanswered: Call[tuple[list[LogLine], LogPosition]] | None = None

    def read_lines() -> None:
        nonlocal position, unanswered
        # A call that has no answer yet is waited for again, so that calls do not pile up behind a router that hangs.
        call = unanswered or remote(router, LogCollector.read_log, position)
        answered, _ = ray.wait([call], timeout=_CALL_SECONDS)
        if not answered:
            unanswered = call
            return
        unanswered = None
        lines, position = result(call, _CALL_SECONDS, "reading the log")
        for line in lines:
            _log_here(line)

    return Relay(read_lines)


def forward(buffer: LogBuffer, router: Handle[LogCollector]) -> Relay:
    """Pass an actor's log lines to the router."""
    num_forwarded = 0

    def write_lines() -> None:
        nonlocal num_forwarded
        lines, num_lines = buffer.since(num_forwarded)
        if lines:
            result(remote(router, LogCollector.write_log, lines), _CALL_SECONDS, "writing the log")
        num_forwarded = num_lines

    return Relay(write_lines)


def _log_here(line: LogLine) -> None:
    """Log another process's line, with the time at which it was written."""
    if not logger.isEnabledFor(line.level):
        return
    record = logger.makeRecord(logger.name, line.level, fn="", lno=0, msg=line.text, args=(), exc_info=None)
    record.created = line.created
    record.msecs = int(line.created % 1 * 1000)
    logger.handle(record)
