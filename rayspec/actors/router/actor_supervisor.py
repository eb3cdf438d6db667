"""What the supervisors of replicas and of the draft pool's actors have in common."""

from abc import abstractmethod
from typing import Generic

from rayspec.actors.router.state import RouterState
from rayspec.cluster.calls import Actor
from rayspec.cluster.placement_groups import DetachedActor
from rayspec.cluster.supervision import Supervisor
from rayspec.planning.model_state import ModelState


class ActorSupervisor(Supervisor, Generic[Actor]):
    """Runs in the router. It keeps one actor alive, and keeps the wanted models loaded in that actor."""

    def __init__(self, router: RouterState, healthy_seconds: float) -> None:
        super().__init__(healthy_seconds)
        self.actor: DetachedActor[Actor] | None = None
        # This is true once the actor has finished its first load.
        self.is_loaded = False
        # These are the models that the actor has, or is loading for the first time. None means none, or unknown.
        self.models: ModelState | None = None
        self.error: str | None = None
        # This counts the actor's failures, and the failed attempts to start it.
        self.num_failures = 0
        self._router = router
        self._timeouts = router.config.timeouts

    @property
    def is_started(self) -> bool:
        return self.is_loaded

    @property
    def has_wanted_models(self) -> bool:
        return self.is_loaded and self.models is self._router.wanted

    @property
    def is_settled(self) -> bool:
        """Whether the actor has either the wanted models or none at all."""
        is_empty = not self.is_loaded and self.models is None
        return is_empty or self.has_wanted_models

    @property
    def name_if_loaded(self) -> str | None:
        """The name by which a restarted router can find the actor."""
        if self.actor and self.is_loaded:
            return self.actor.group.name
        return None

    def take_over(self, actor: DetachedActor[Actor]) -> None:
        """Supervise a loaded actor that an earlier incarnation of the router started."""
        self.actor = actor
        self.is_loaded = True

    def kill(self) -> None:
        """End the actor."""
        actor = self.actor
        self.actor = None
        self.is_loaded = False
        self.models = None
        self._router.progress.notify()
        if actor:
            actor.stop()

    async def wait_before_start(self, seconds: float) -> None:
        """Wait for this long, or until other models are wanted. Nothing is started while the engine sleeps."""
        await self._router.wanted_changed.wait(seconds)
        await self._router.wait_until_awake()

    def _record_failure(self, cause: str) -> None:
        self.error = cause
        self.num_failures += 1
        self._router.progress.notify()

    async def _load_wanted_models(self) -> None:
        """Return once the actor has the models that are wanted at that moment."""
        while self.models is not self._router.wanted:
            wanted = self._router.wanted
            # Mark the models as unknown while loading, so that a rollback waits for this actor.
            self.models = None
            await self._reload(wanted)
            self.models = wanted
            self._router.progress.notify()

    @abstractmethod
    async def _reload(self, models: ModelState) -> None:
        """Have the actor free the models and adapters that differ from these, and load these."""
