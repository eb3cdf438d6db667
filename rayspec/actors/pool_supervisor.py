"""Keeps one actor of the draft pool alive, inside the router."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import ray

from rayspec.actors.calls import results
from rayspec.actors.memory import pool_blocks
from rayspec.actors.pool_actor import PoolActor
from rayspec.actors.reservations import LastingActor
from rayspec.actors.tasks import back_off
from rayspec.actors.topology import Topology
from rayspec.config.settings import Config
from rayspec.errors import RayspecError
from rayspec.protocol import Vocabulary

logger = logging.getLogger("rayspec")

_HEALTH_CHECK_SECONDS = 1.0
_HEALTHY_SECONDS = 60  # an actor that lasted so long is replaced without a pause
_THREADS = 1000  # Ray starts them as calls need them; each replica's draft step holds one


class PoolSupervisor:
    def __init__(self, config: Config, topology: Topology, vocabulary: Vocabulary, changed: Callable[[], None]) -> None:
        """`changed` is called when the actor has come up or gone down."""
        self.actor: LastingActor | None = None
        self.up = False
        self.error: str | None = None
        self.replicas: list[int] = []  # those that it serves
        self._config, self._topology, self._vocabulary, self._changed = config, topology, vocabulary, changed
        self._blocks = 0

    async def place(self) -> None:
        """Reserve the device, and size the KV cache. Fails before any weights are fetched if they cannot fit."""
        config, topology, timeouts = self._config, self._topology, self._config.timeouts
        assert topology.draft and topology.draft_bundle
        actor, bundle = ray.remote(max_concurrency=_THREADS)(PoolActor), topology.draft_bundle

        def create(options: dict[str, Any], _: object) -> Any:
            return actor.options(**options).remote(timeouts.job)

        self.actor = await LastingActor.start(create, [bundle], bundle, "PACK", timeouts.placement)
        memory = await self._call("memory", timeouts.job, topology.draft.device)
        self._blocks = pool_blocks(config, memory, topology.draft, topology.pool, topology.sharing)

    async def load(self) -> tuple[str, ...]:
        """Load the model, and return the warnings."""
        plan, seconds = self._topology.draft, self._config.timeouts.load
        _, warnings = await self._call("load_draft", seconds, plan, self._vocabulary, self._blocks)
        if plan and (memory := await self._call("measure", seconds)):
            self._blocks = pool_blocks(self._config, memory, plan, self._topology.pool)
        warnings += await self._call("allocate", seconds, self._blocks, self._blocks)
        self.up, self.error = True, None
        self._changed()
        return tuple(warnings)

    async def supervise(self) -> None:
        """Check the actor, and replace it after each failure, until cancelled."""
        pauses = back_off()
        while True:
            since, was_up = time.monotonic(), self.up
            try:
                while self.up:
                    await self._call("check", self._config.timeouts.stall, self.replicas)
                    await asyncio.sleep(_HEALTH_CHECK_SECONDS)
                await asyncio.sleep(next(pauses))
                await self.place()
                await self.load()
                logger.info("A draft actor of the pool is up.")
            except RayspecError as error:
                logger.warning("A draft actor of the pool failed: %s", error)
                pauses = back_off() if was_up and time.monotonic() - since > _HEALTHY_SECONDS else pauses
                self.error = str(error)
                self.stop()
                self._changed()

    def stop(self) -> None:
        actor, self.actor, self.up = self.actor, None, False
        if actor:
            actor.stop()

    async def _call(self, method: str, seconds: float, *arguments: object) -> Any:
        assert self.actor
        return (await results([getattr(self.actor.handle, method).remote(*arguments)], seconds, "drafting"))[0]
