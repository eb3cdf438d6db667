"""Decides when to add or remove a replica, from the predicted work that is outstanding."""

import math
from dataclasses import dataclass

_SLACK = 0.5  # a replica goes only if the others would then have under this share of their work


@dataclass(slots=True)
class Autoscaler:
    min_replicas: int
    max_replicas: int
    work_per_replica: float
    up_seconds: float
    down_seconds: float
    _direction: int = 0
    _since: float = 0.0

    def step(self, now: float, work: float, replicas: int) -> int:
        """Return 1 to add a replica, -1 to remove one, or 0.

        The need must have lasted `up_seconds` or `down_seconds`. `replicas` counts those that are still starting.
        """
        wanted = min(self.max_replicas, max(self.min_replicas, math.ceil(work / self.work_per_replica)))
        if wanted and not replicas:  # requests are waiting, and nothing serves them
            self._direction = 0
            return 1
        spare = replicas > self.max_replicas or not work or work < _SLACK * self.work_per_replica * (replicas - 1)
        direction = 1 if wanted > replicas else -1 if wanted < replicas and spare else 0
        if direction != self._direction:
            self._direction, self._since = direction, now
        if not direction or now - self._since < (self.up_seconds if direction > 0 else self.down_seconds):
            return 0
        self._since = now
        return direction
