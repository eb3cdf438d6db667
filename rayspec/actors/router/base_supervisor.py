"""What the supervisors of replicas and of the pool's actors have in common."""

from abc import ABC, abstractmethod

from rayspec.actors.router.state import RouterState
from rayspec.cluster.placement_groups import DetachedActor
from rayspec.planning.model_state import ModelState


class BaseSupervisor(ABC):
    """Runs in the router, and keeps one actor alive and loaded with the wanted `ModelState`."""

    def __init__(self, shared: RouterState) -> None:
        self.actor: DetachedActor | None = None
        self.loaded = False
        self.holds: ModelState | None = None  # what the actor has or is first loading; None if nothing or unknown
        self.error: str | None = None
        self.failures = 0  # of the actor, and of attempts to start it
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
        """Return once the actor holds what is wanted at that moment."""
        while (state := self._shared.wanted) is not self.holds:
            self.holds = None  # or a rollback during the loading would find it settled
            await self._hold(state)
            self.holds = state

    @abstractmethod
    async def _hold(self, state: ModelState) -> None:
        """Have the actor free the models and adapters that differ from these, and load these."""
