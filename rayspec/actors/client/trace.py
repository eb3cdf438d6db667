"""Writes timelines in the Chrome trace format, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rayspec.scheduler.timeline import Interval

TRACE_FORMAT = "rayspec-trace"


def by_replica(timelines: Mapping[int, Sequence[Interval]]) -> dict[str, Sequence[Interval]]:
    return {f"replica {number}": timeline for number, timeline in timelines.items()}


def write_trace(path: Path, timelines: Mapping[str, Sequence[Interval]]) -> None:
    path.write_text(json.dumps(trace_of(timelines)))


def trace_of(timelines: Mapping[str, Sequence[Interval]]) -> dict[str, Any]:
    """Make a trace in which each timeline is a process, with a track for each actor."""
    origin = min((interval.began for timeline in timelines.values() for interval in timeline), default=0.0)
    events: list[dict[str, Any]] = []
    for process, (title, timeline) in enumerate(timelines.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for thread, actor in enumerate(("target", "drafter"), 2 * process):
            track = {"pid": process, "tid": thread}
            events.append(track | {"ph": "M", "name": "thread_name", "args": {"name": actor}})
            events += [track | each for each in _slices([each for each in timeline if each.actor == actor], origin)]
    return {"otherData": {"format": TRACE_FORMAT, "version": 1}, "traceEvents": events}


def _slices(intervals: list[Interval], origin: float) -> Iterator[dict[str, Any]]:
    free_since = None
    for interval in sorted(intervals, key=lambda each: each.began):
        start, length = max(free_since or 0, round((interval.began - origin) * 1e6)), round(interval.seconds * 1e6)
        if free_since is not None and start > free_since:
            yield {"ph": "X", "name": "idle", "ts": free_since, "dur": start - free_since}
        rows = [shape.rows for shape in interval.shapes]
        details = {"requests": interval.requests, "rows": rows, "request_ids": interval.request_ids}
        yield {"ph": "X", "name": interval.name, "ts": start, "dur": length, "args": details}
        free_since = start + length
