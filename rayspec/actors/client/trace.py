"""Writes timelines in the Chrome trace format, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rayspec.scheduler.timeline import Interval

TRACE_FORMAT = "rayspec-trace"

_ACTORS = ("target", "drafter")

Event = dict[str, Any]


def by_replica(timelines: Mapping[int, Sequence[Interval]]) -> dict[str, Sequence[Interval]]:
    return {f"replica {replica_id}": timeline for replica_id, timeline in timelines.items()}


def write_trace(path: Path, timelines: Mapping[str, Sequence[Interval]]) -> None:
    path.write_text(json.dumps(trace_of(timelines)))


def trace_of(timelines: Mapping[str, Sequence[Interval]]) -> dict[str, Any]:
    """Make a trace in which each timeline is a process, with a thread for each actor."""
    start_times = []
    for timeline in timelines.values():
        start_times += [interval.began for interval in timeline]
    origin = min(start_times, default=0.0)

    events: list[Event] = []
    for process_id, (title, timeline) in enumerate(timelines.items(), start=1):
        events.append({"ph": "M", "name": "process_name", "pid": process_id, "args": {"name": title}})
        for thread_id, actor in enumerate(_ACTORS, start=len(_ACTORS) * process_id):
            thread = {"pid": process_id, "tid": thread_id}
            events.append(thread | {"ph": "M", "name": "thread_name", "args": {"name": actor}})
            intervals = [interval for interval in timeline if interval.actor == actor]
            for event in _slices(intervals, origin):
                events.append(thread | event)
    return {"otherData": {"format": TRACE_FORMAT, "version": 1}, "traceEvents": events}


def _slices(intervals: list[Interval], origin: float) -> Iterator[Event]:
    """Yield a slice for each of one actor's steps, and an idle slice for each gap. Times are in microseconds."""
    previous_end = None
    for interval in sorted(intervals, key=lambda interval: interval.began):
        start = round((interval.began - origin) * 1e6)
        duration = round(interval.seconds * 1e6)
        if previous_end is not None:
            start = max(start, previous_end)  # Rounding must not make two slices overlap.
            if start > previous_end:
                yield {"ph": "X", "name": "idle", "ts": previous_end, "dur": start - previous_end}

        rows = [shape.rows for shape in interval.shapes]
        details = {"requests": interval.requests, "rows": rows, "request_ids": interval.request_ids}
        yield {"ph": "X", "name": interval.name, "ts": start, "dur": duration, "args": details}
        previous_end = start + duration
