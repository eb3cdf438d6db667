"""Keeps one actor of the draft pool alive, inside the router."""

import logging
import time
from collections.abc import Callable
from typing import Any

import ray

from rayspec.actors.router.base_supervisor import BaseSupervisor
from rayspec.actors.router.state import RouterState
from rayspec.actors.worker.pool_actor import PoolActor
from rayspec.cluster.calls import results
from rayspec.cluster.placement_groups import DetachedActor
from rayspec.cluster.tasks import back_off
from rayspec.errors import RayspecError
from rayspec.models.specs.manifest import TensorManifest
from rayspec.planning.kv_sizing import pool_blocks
from rayspec.planning.model_state import ModelState

logger = logging.getLogger("rayspec")

_HEALTH_CHECK_SECONDS = 1.0
_HEALTHY_SECONDS = 60  # an actor that lasted so long is replaced without a pause
_THREADS = 1000  # Ray starts them as calls need them; each replica's draft step holds one


class PoolSupervisor(BaseSupervisor):
    """Supervises one `PoolActor`."""

    def __init__(self, shared: RouterState, changed: Callable[[], None]) -> None:
        """`changed` is called when the actor has come up or gone down."""
        super().__init__(shared)
        self.replicas: list[int] = []  # those that it serves
        self._config, self._changed = shared.config, changed
        self._blocks = 0

    async def place(self) -> None:
        """Reserve the device, and size the KV cache. Fails before any weights are fetched if they cannot fit."""
        config, topology, timeouts = self._config, self._shared.wanted.topology, self._config.timeouts
        assert topology.draft and topology.draft_bundle
        actor, bundle = ray.remote(max_concurrency=_THREADS)(PoolActor), topology.draft_bundle

        def create(options: dict[str, Any], _: object) -> Any:
            return actor.options(**options).remote(timeouts.job)

        self.actor = await DetachedActor.start(create, [bundle], bundle, "PACK", timeouts.placement)
        memory = await self._call("memory", timeouts.job, topology.draft.device)
        self._blocks = pool_blocks(config, memory, topology.draft, topology.pool, topology.sharing)

    async def load(self) -> tuple[str, ...]:
        """Load the model, and return the warnings."""
        state = self.holds = await self._shared.awake()
        plan, seconds = state.topology.draft, self._config.timeouts.load
        assert plan is not None
        await self._call("fetch", seconds, self._shared.store, plan.spec.updates)
        _, warnings = await self._call("load_draft", seconds, plan, self._shared.vocabulary, self._blocks)
        if memory := await self._call("measure", seconds):
            self._blocks = pool_blocks(self._config, memory, plan, state.topology.pool)
        await self._call("allocate", seconds, self._blocks, self._blocks)
        self.loaded, self.error = True, None
        self._changed()
        return tuple(warnings)

    async def supervise(self) -> None:
        pauses = back_off()
        while True:
            since, was_up = time.monotonic(), self.loaded
            try:
                while self.loaded:
                    await self._call("check", self._config.timeouts.stall, self.replicas)
                    await self._catch_up()
                    await self._shared.next_change(_HEALTH_CHECK_SECONDS)
                await self._shared.next_change(next(pauses))
                await self._shared.awake()
                await self.place()
                await self.load()
                logger.info("A draft actor of the pool is up.")
            except RayspecError as error:
                logger.warning("A draft actor of the pool failed: %s", error, exc_info=True)
                pauses = back_off() if was_up and time.monotonic() - since > _HEALTHY_SECONDS else pauses
                self.error, self.failures = str(error), self.failures + 1
                self.stop()
                self._changed()

    def stop(self) -> None:
        actor, self.actor, self.loaded, self.holds = self.actor, None, False, None
        if actor:
            actor.stop()

    async def manifest(self) -> TensorManifest:
        return await self._call("manifest", self._config.timeouts.job, "drafter")

    async def _hold(self, state: ModelState) -> None:
        plan, shared = None if state.asleep else state.topology.draft, self._shared
        await self._call("hold", self._config.timeouts.load, plan, shared.vocabulary, shared.store)

    async def _call(self, method: str, seconds: float, *arguments: object) -> Any:
        assert self.actor
        return (await results([getattr(self.actor.handle, method).remote(*arguments)], seconds, "drafting"))[0]
