"""What the supervisors of replicas and of the pool's actors have in common."""

from abc import ABC, abstractmethod

from rayspec.actors.reservations import LastingActor
from rayspec.actors.served import Served
from rayspec.actors.shared import Shared


class Keeper(ABC):
    """Keeps an actor alive inside the router, with the models that are wanted."""

    def __init__(self, shared: Shared) -> None:
        self.actor: LastingActor | None = None
        self.loaded = False
        self.holds: Served | None = None  # or is loading; None while that is nothing, or is not known
        self.error: str | None = None
        self.failures = 0  # while it served, or was being started
        self._shared = shared

    @property
    def holds_wanted(self) -> bool:
        return self.loaded and self.holds is self._shared.wanted

    @property
    def is_settled(self) -> bool:
        """Whether it holds what is wanted, or nothing."""
        return self.holds_wanted or not (self.loaded or self.holds)

    @abstractmethod
    async def supervise(self) -> None:
        """Serve, and replace the actor after each failure, until cancelled."""

    async def _catch_up(self) -> None:
        while (served := self._shared.wanted) is not self.holds:
            self.holds = None  # what is wanted may go back to what it held, while it loads this
            await self._hold(served)
            self.holds = served

    @abstractmethod
    async def _hold(self, served: Served) -> None:
        """Have the actor load and free models, as far as it holds others."""
