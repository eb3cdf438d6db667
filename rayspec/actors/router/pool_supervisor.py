"""Keeps one actor of the draft pool alive, inside the router."""

import logging
from collections.abc import Callable

import ray

from rayspec.actors.router.actor_supervisor import ActorSupervisor
from rayspec.actors.router.state import RouterState
from rayspec.actors.worker.pool_actor import PoolActor
from rayspec.cluster.calls import Handle, await_result, remote
from rayspec.cluster.placement_groups import DetachedActor, reserve_for_detached_actor
from rayspec.errors import RayspecError
from rayspec.models.specs.manifest import TensorManifest
from rayspec.planning.model_state import ModelState
from rayspec.scheduler.engine_core import Failure

logger = logging.getLogger("rayspec")

_HEALTH_CHECK_SECONDS = 1.0
_HEALTHY_SECONDS = 60
# Each replica's draft step takes a thread of the actor while it waits. Ray starts threads only as calls need them.
_MAX_THREADS = 1000


class PoolSupervisor(ActorSupervisor[PoolActor]):
    """Supervises one `PoolActor`."""

    def __init__(self, router: RouterState, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the actor has come up or gone down."""
        super().__init__(router, _HEALTHY_SECONDS)
        # These are the replicas that the actor serves.
        self.replica_ids: list[int] = []
        self._on_change = on_change

    @property
    def handle(self) -> Handle[PoolActor]:
        assert self.actor
        return self.actor.handle

    async def start_actor(self) -> None:
        """Reserve the device, and size the KV cache. This fails before any weights are fetched if they cannot fit."""
        router = self._router
        topology = router.wanted.topology
        bundle = topology.draft_bundle
        assert bundle
        group = await reserve_for_detached_actor([bundle], "PACK", self._timeouts.placement)

        actor_class = ray.remote(max_concurrency=_MAX_THREADS)(PoolActor).options(**group.actor_options(bundle))
        handle = actor_class.remote(router.config, topology, router.vocabulary, router.store)
        self.actor = DetachedActor(handle, group)
        await await_result(remote(self.handle, PoolActor.size_cache), self._timeouts.job, "drafting")

    async def load(self) -> list[str]:
        """Load the draft model, and return the warnings."""
        await self._router.wait_until_awake()
        self.models = self._router.wanted
        warnings = await self._load(self.models)
        self.is_loaded = True
        self.error = None
        self._on_change()
        return warnings

    async def manifest(self) -> TensorManifest:
        return await await_result(remote(self.handle, PoolActor.manifest, "drafter"), self._timeouts.job, "drafting")

    async def start(self) -> None:
        await self.start_actor()
        await self.load()
        logger.info("A draft actor of the pool is up.")

    async def check(self) -> Failure:
        """Check the actor's health each second, and have it follow the wanted models."""
        try:
            while True:
                call = remote(self.handle, PoolActor.check_health, self.replica_ids)
                await await_result(call, self._timeouts.stall, "drafting")
                await self._load_wanted_models()
                await self._router.wanted_changed.wait(_HEALTH_CHECK_SECONDS)
        except RayspecError as error:
            logger.warning("A draft actor of the pool failed: %s", error, exc_info=True)
            return Failure(str(error))

    def stop(self, failure: Failure) -> None:
        self._record_failure(failure.cause)
        self.kill()
        self._on_change()

    def note_failed_start(self, error: RayspecError) -> None:
        logger.warning("A draft actor of the pool failed: %s", error, exc_info=error)
        self.stop(Failure(str(error)))

    async def _reload(self, models: ModelState) -> None:
        await self._load(models)

    async def _load(self, models: ModelState) -> list[str]:
        plan = None if models.asleep else models.topology.draft
        seconds = self._timeouts.load + self._timeouts.job
        return await await_result(remote(self.handle, PoolActor.load, plan), seconds, "drafting")
