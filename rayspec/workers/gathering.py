"""Decides when an actor of the draft pool starts on the steps that wait for it."""

from collections.abc import Collection

_WINDOW = 0.5  # of a batch's usual time
_MEMORY = 8  # batches


class Gathering:
    """Waits a little for the replicas of the last batch.

    Without that, replicas fall into groups that take turns, and each step waits for another group's whole batch.
    """

    def __init__(self) -> None:
        self._expected: set[str] = set()
        self._seconds = 0.0

    def patience(self, waiting: Collection[str]) -> float:
        """The seconds for which a batch of these clients' steps may wait for more, from when it could have begun."""
        return _WINDOW * self._seconds if self._expected.difference(waiting) else 0.0

    def note_batch(self, clients: Collection[str], seconds: float) -> None:
        self._expected = set(clients)
        self._seconds += (seconds - self._seconds) / _MEMORY
