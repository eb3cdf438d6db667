"""Collects the replicas' steps for the traces that are being taken."""

import sys
from collections import deque

from rayspec.scheduler.timeline import Interval

# This is the key of the trace that lasts as long as the engine.
ENGINE_TRACE = "engine"

_MAX_STEPS_PER_REPLICA = 100_000


class Recordings:
    """Has a recording for each trace. A recording has each replica's latest steps, over all its restarts."""

    def __init__(self) -> None:
        self._recordings: dict[str, dict[int, deque[Interval]]] = {}

    @property
    def is_recording(self) -> bool:
        return bool(self._recordings)

    def has(self, key: str) -> bool:
        return key in self._recordings

    def start(self, key: str) -> None:
        """Start a recording, unless there already is one with this key."""
        self._recordings.setdefault(key, {})

    def stop(self, key: str) -> None:
        del self._recordings[key]

    def add(self, replica_id: int, intervals: list[Interval]) -> None:
        for interval in intervals:
            # Interning keeps one copy of each request's id, where each step would otherwise have its own.
            interval.request_ids[:] = map(sys.intern, interval.request_ids)
        for recording in self._recordings.values():
            if replica_id not in recording:
                recording[replica_id] = deque(maxlen=_MAX_STEPS_PER_REPLICA)
            recording[replica_id].extend(intervals)

    def take(self, key: str) -> dict[int, list[Interval]]:
        """Return each replica's steps so far, and go on recording from now."""
        recording = self._recordings[key]
        self._recordings[key] = {}
        return {replica_id: list(recording[replica_id]) for replica_id in sorted(recording)}
