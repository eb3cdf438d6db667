"""Brings a replica's draft model back after a failure. Decoding goes on without it meanwhile."""

import asyncio
import logging

import ray

from rayspec.actors.replica.logits_processor_compiler import LogitsProcessorCompiler
from rayspec.actors.replica.model_loader import ModelLoader
from rayspec.actors.replica.step_loop import StepLoop
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.actors.worker.pool_actor import PoolActor
from rayspec.cluster.calls import Handle
from rayspec.cluster.supervision import Supervisor
from rayspec.cluster.tasks import Condition, wait_for_event
from rayspec.errors import EngineError, RayspecError
from rayspec.scheduler.engine_core import Failure

logger = logging.getLogger("rayspec")

_HEALTH_CHECK_SECONDS = 1.0
_HEALTHY_SECONDS = 60
_NO_POOL_ACTOR = "No draft actor of the pool is up."
_MOVING = "It is moving to another draft actor of the pool."


class DrafterSupervisor(Supervisor):
    """Replaces a dedicated drafter, tries a colocated drafter again as it is, or attaches to the pool again.

    The router keeps the pool's actors alive, and says which of them this replica is to use.
    """

    def __init__(
        self,
        group: WorkerGroup,
        loader: ModelLoader,
        steps: StepLoop,
        compiler: LogitsProcessorCompiler,
        decides_tokens: bool,
    ) -> None:
        """If the drafter `decides_tokens`, as it does under a reward, the replica must not go on without it."""
        super().__init__(_HEALTHY_SECONDS)
        # This says why the replica decodes without its drafter.
        self.error: str | None = None
        # This is true from a dedicated drafter's failure until a new one has loaded its model.
        self.awaits_replacement = False

        self._group = group
        self._loader = loader
        self._steps = steps
        self._compiler = compiler
        self._decides_tokens = decides_tokens
        self._placement = group.topology.placement
        self._pool_actor: Handle[PoolActor] | None = None
        self._error_changed = Condition()
        self._retry_now = asyncio.Event()
        if self._placement == "pool":
            self._turn_off_drafting(_NO_POOL_ACTOR)

    def report_failure(self, failure: Failure) -> None:
        """Note that the drafter has failed, in a step or in a health check."""
        if self._decides_tokens:
            self._steps.fail(failure)
        else:
            self._turn_off_drafting(failure.cause)

    async def use_pool_actor(self, actor: Handle[PoolActor] | None, seconds: float) -> None:
        """Draft on this actor of the pool from now on, or on none. Waits up to `seconds` for drafting to begin."""
        if actor != self._pool_actor:
            self._pool_actor = actor
            self._turn_off_drafting(_MOVING if actor else _NO_POOL_ACTOR)
            self.retry()
        if actor:
            await self._error_changed.wait_until(lambda: self.is_started, seconds)

    def retry(self) -> None:
        """If the drafter is down, try it again now."""
        if self.error:
            self.reset_delay()
            self._retry_now.set()

    @property
    def is_started(self) -> bool:
        return self.error is None

    async def check(self) -> Failure:
        """Wait until a step reports a failure. An idle, dedicated drafter has no steps, so it is pinged."""
        while self.error is None:
            await self._error_changed.wait(_HEALTH_CHECK_SECONDS)
            is_idle = not self._steps.executor.in_flight["drafter"]
            if self._placement == "dedicated" and is_idle and self.error is None:
                assert self._group.drafter
                cause = await self._group.ping([self._group.drafter])
                if cause:
                    self.report_failure(Failure(cause, request_ids=[]))
        return Failure(self.error)

    def stop(self, failure: Failure) -> None:
        if self._placement == "dedicated":
            ray.kill(self._group.drafter)

    async def wait_before_start(self, seconds: float) -> None:
        await wait_for_event(self._retry_now, seconds)
        self._retry_now.clear()

    async def start(self) -> None:
        if self._placement != "colocated":
            await self._reconnect()
        await self._steps.drain("drafter")
        if self._retry_now.is_set() or self._steps.failure:
            return  # The router has named another actor or other weights meanwhile, or will rebuild the replica.

        self._steps.executor.restart_drafter()
        self.error = None
        self._error_changed.notify()
        logger.info("Replica %d drafts again.", self._group.replica_id)

    def note_failed_start(self, error: RayspecError) -> None:
        self.error = str(error)
        level = logging.DEBUG if self.error == _NO_POOL_ACTOR else logging.INFO
        logger.log(level, "Replica %d could not get its drafter back.", self._group.replica_id, exc_info=error)

    async def _reconnect(self) -> None:
        """Get a worker that has the draft model, and none of this replica's requests."""
        if self._placement == "dedicated":
            await self._loader.replace_drafter()
            self.awaits_replacement = False
        elif self._pool_actor:
            await self._group.attach_to_pool(self._pool_actor)
        else:
            raise EngineError(_NO_POOL_ACTOR)
        assert self._group.drafter
        await self._compiler.compile_on_new_worker(self._group.drafter)

    def _turn_off_drafting(self, cause: str) -> None:
        if self.error:
            return
        # The router logs the faults of the pool as warnings itself.
        level = logging.INFO if cause in (_NO_POOL_ACTOR, _MOVING) else logging.WARNING
        logger.log(level, "Replica %d decodes without its drafter: %s", self._group.replica_id, cause)

        self.error = cause
        self.awaits_replacement = self._placement == "dedicated"
        self._steps.executor.controller.drafter_up = False
        self._error_changed.notify()
