"""Decides when to add or remove a replica, from the predicted work that is outstanding."""

import math
from dataclasses import dataclass

_ADD = 1
_KEEP = 0
_REMOVE = -1

# A replica is removed only if the other replicas would then have less than this share of `work_per_replica` each.
_MAX_LOAD_AFTER_REMOVAL = 0.5


@dataclass(slots=True)
class Autoscaler:
    """Changes the number of replicas by one at a time, once the need for the change has lasted."""

    min_replicas: int
    max_replicas: int
    work_per_replica: float
    up_seconds: float
    down_seconds: float
    _needed_change: int = _KEEP
    _needed_since: float = 0.0

    def step(self, now: float, work: float, replicas: int) -> int:
        """Return 1 to add a replica, -1 to remove a replica, or 0.

        The need must have lasted `up_seconds` or `down_seconds`. `replicas` includes the replicas that are starting.
        """
        change = self._change_for(work, replicas)
        if change == _ADD and replicas == 0:  # Requests are waiting, and nothing serves them.
            self._needed_change = _KEEP
            return _ADD

        if change != self._needed_change:
            self._needed_change = change
            self._needed_since = now

        delay = self.up_seconds if change == _ADD else self.down_seconds
        if change == _KEEP or now - self._needed_since < delay:
            return _KEEP
        self._needed_since = now
        return change

    def _change_for(self, work: float, num_replicas: int) -> int:
        """Return the change that this much work calls for at this moment."""
        num_wanted = math.ceil(work / self.work_per_replica)
        num_wanted = min(self.max_replicas, max(self.min_replicas, num_wanted))
        if num_wanted > num_replicas:
            return _ADD
        if num_wanted == num_replicas:
            return _KEEP

        others_suffice = work < _MAX_LOAD_AFTER_REMOVAL * self.work_per_replica * (num_replicas - 1)
        if work == 0 or others_suffice or num_replicas > self.max_replicas:
            return _REMOVE
        return _KEEP
