"""Decides when an actor of the draft pool starts on the steps that are waiting for it."""

from collections.abc import Collection

# A batch waits for more steps for at most this fraction of a batch's mean time.
_MAX_WAIT_FRACTION = 0.5

# The mean time is a moving average over about this many batches.
_AVERAGED_BATCHES = 8


class Gathering:
    """Makes a batch wait a little for the replicas that were in the previous batch.

    Without that wait, the replicas fall into groups that take turns, and each step waits for another group's whole
    batch.
    """

    def __init__(self) -> None:
        self._previous_clients: set[str] = set()
        self._mean_batch_seconds = 0.0

    def patience(self, waiting: Collection[str]) -> float:
        """Return how long a batch of these clients' steps may wait for more, in seconds from when it could begin."""
        if self._previous_clients.issubset(waiting):
            return 0.0
        return _MAX_WAIT_FRACTION * self._mean_batch_seconds

    def note_batch(self, clients: Collection[str], seconds: float) -> None:
        """Record that a batch of these clients' steps has run, and how long it took."""
        self._previous_clients = set(clients)
        self._mean_batch_seconds += (seconds - self._mean_batch_seconds) / _AVERAGED_BATCHES
