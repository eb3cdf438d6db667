"""Brings a replica's draft model back after a failure. Decoding goes on without it meanwhile."""

import asyncio
import logging
import time
from typing import Any

import ray

from rayspec.actors.replica.logits_processor_loader import LogitsProcessorLoader
from rayspec.actors.replica.model_loader import ModelLoader
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.cluster.calls import ping
from rayspec.cluster.tasks import Tasks, back_off, wait_for_event
from rayspec.errors import EngineError, RayspecError
from rayspec.scheduler.executors.executor import Executor

logger = logging.getLogger("rayspec")

_HEALTHY_SECONDS = 60  # a drafter that lasted so long is replaced without a pause
_NO_ACTOR = "No draft actor of the pool is up."
_MOVING = "It is moving to another draft actor of the pool."


class DrafterRecovery:
    """Replaces a dedicated drafter, tries a colocated one again as it is, or attaches to the pool's actor again."""

    def __init__(
        self,
        group: WorkerGroup,
        loader: ModelLoader,
        executor: Executor,
        logits_processors: LogitsProcessorLoader,
        tasks: Tasks,
        stall: float,
    ) -> None:
        self.error: str | None = None  # why the replica decodes without its drafter
        self.awaits_replacement = False  # a dedicated drafter has failed, and no new one has loaded its model yet
        self._group, self._loader, self._executor, self._rules = group, loader, executor, logits_processors
        self._tasks, self._stall = tasks, stall
        self._placement = group.topology.placement
        self._pauses, self._since = back_off(), time.monotonic()
        self._offered: Any = None  # the actor of the pool that the router has named
        self._new_offer = asyncio.Event()
        self._restoring: asyncio.Task[None] | None = None
        if self._placement == "pool":
            self.lose(_NO_ACTOR)

    def lose(self, cause: str) -> None:
        if not self.error:
            level = logging.INFO if cause in (_NO_ACTOR, _MOVING) else logging.WARNING  # the pool logs its own faults
            logger.log(level, "Replica %d decodes without its drafter: %s", self._group.replica, cause)
            self.error, self._executor.controller.drafter_up = cause, False
            self.awaits_replacement = self._placement == "dedicated"
            self._restoring = self._tasks.spawn(self._restore())

    async def use(self, actor: Any) -> None:
        """Draft on this actor of the pool from now on, or on none. Waits a while for that to begin."""
        if actor != self._offered:
            self._offered, self._pauses = actor, back_off()
            self._new_offer.set()
            self.lose(_MOVING if actor else _NO_ACTOR)
        if actor and self._restoring:
            await asyncio.wait([self._restoring], timeout=self._stall / 2)

    def retry(self) -> None:
        """If the drafter is down, try it again now."""
        if self.error:
            self._pauses = back_off()
            self._new_offer.set()

    async def check(self) -> str | None:
        """Return why an idle, dedicated drafter does not answer. The router checks the pool."""
        drafter = self._group.drafter
        if self._placement != "dedicated" or self._executor.in_flight["drafter"] or self.error:
            return None
        async with self._group.busy:
            cause = await ping([drafter], self._stall)
        return cause if drafter is self._group.drafter else None

    async def _restore(self) -> None:
        if self._placement == "dedicated":
            ray.kill(self._group.drafter)
        if time.monotonic() - self._since > _HEALTHY_SECONDS:
            self._pauses = back_off()
        while self.error:
            await wait_for_event(self._new_offer, next(self._pauses))
            self._new_offer.clear()
            try:
                await self._reconnect()
            except RayspecError as error:
                level = logging.DEBUG if str(error) == _NO_ACTOR else logging.INFO
                logger.log(level, "Replica %d could not get its drafter back.", self._group.replica, exc_info=True)
                self.error = str(error)
                continue
            while self._executor.in_flight["drafter"]:
                await asyncio.sleep(0.05)  # their time limits bound this
            if not self._new_offer.is_set():
                self._executor.restart_drafter()
                self.error, self._since = None, time.monotonic()
                logger.info("Replica %d drafts again.", self._group.replica)

    async def _reconnect(self) -> None:
        if self._placement == "colocated":
            return
        if self._placement == "dedicated":
            await self._loader.replace_drafter()
            self.awaits_replacement = False
        elif self._offered:
            await self._group.attach_drafter(self._offered)
        else:
            raise EngineError(_NO_ACTOR)
        await self._rules.reload(self._group.drafter)
