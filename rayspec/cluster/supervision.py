"""The loop that starts a part of the engine again after each failure.

Replicas, the actors of the draft pool and a replica's drafter are all kept alive by this loop.
"""

import time
from abc import ABC, abstractmethod

from rayspec.errors import RayspecError
from rayspec.scheduler.engine_core import Failure

_FIRST_DELAY_SECONDS = 1.0
_LONGEST_DELAY_SECONDS = 60.0


class Supervisor(ABC):
    """Keeps one part of the engine alive. A subclass says how to `start`, `check` and `stop` that part.

    The first attempt to start the part again is made at once. Later attempts come after delays that double from 1 s
    up to 60 s. The delays start over once the part has run for `healthy_seconds`.
    """

    def __init__(self, healthy_seconds: float) -> None:
        self._healthy_seconds = healthy_seconds
        self._delay_seconds = 0.0

    async def supervise(self) -> None:
        """Keep the part alive until this task is cancelled."""
        while True:
            if self.is_started:
                started_at = time.monotonic()
                failure = await self.check()
                if time.monotonic() - started_at > self._healthy_seconds:
                    self.reset_delay()
                self.stop(failure)

            await self.wait_before_start(self._take_delay())
            try:
                await self.start()
            except RayspecError as error:
                self.note_failed_start(error)

    def reset_delay(self) -> None:
        """Make the next attempt to start without a delay."""
        self._delay_seconds = 0.0

    @property
    @abstractmethod
    def is_started(self) -> bool:
        """Whether the part is running, as far as the supervisor knows."""

    @abstractmethod
    async def start(self) -> None:
        """Start the part, or raise the reason why it cannot start."""

    @abstractmethod
    async def check(self) -> Failure:
        """Watch the running part, and return once it has failed."""

    @abstractmethod
    def stop(self, failure: Failure) -> None:
        """Record a failure, and end what is left of the part."""

    @abstractmethod
    async def wait_before_start(self, seconds: float) -> None:
        """Wait for this long, unless something happens that makes an earlier attempt worthwhile."""

    @abstractmethod
    def note_failed_start(self, error: RayspecError) -> None:
        """Record and log why `start` failed."""

    def _take_delay(self) -> float:
        seconds = self._delay_seconds
        doubled = max(_FIRST_DELAY_SECONDS, 2 * seconds)
        self._delay_seconds = min(doubled, _LONGEST_DELAY_SECONDS)
        return seconds
