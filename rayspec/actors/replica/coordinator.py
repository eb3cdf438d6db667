"""The actor that drives one replica, and answers the router for it."""

import asyncio
import gc
import os
import time

from ray.util.placement_group import PlacementGroup

from rayspec.actors.replica.drafter_supervisor import DrafterSupervisor
from rayspec.actors.replica.executor_setup import executor_for
from rayspec.actors.replica.kv_transfer import WorkerConnector
from rayspec.actors.replica.logits_processor_compiler import LogitsProcessorCompiler
from rayspec.actors.replica.messages import Adoption, Command, KVParts, Loaded, PollResult, ReplicaSetup, WantedModels
from rayspec.actors.replica.model_loader import ModelLoader
from rayspec.actors.replica.pending_load import PendingLoad
from rayspec.actors.replica.status import ReplicaLoad
from rayspec.actors.replica.step_loop import StepLoop
from rayspec.actors.replica.worker_group import WorkerGroup, WorkerHandle
from rayspec.actors.worker.pool_actor import PoolActor
from rayspec.cluster.calls import POLL_SECONDS, Handle
from rayspec.cluster.logs import LogBuffer
from rayspec.cluster.ray_internals import actor_is_dead
from rayspec.models.specs.manifest import TensorManifest
from rayspec.planning.fingerprint import FingerprintParts
from rayspec.planning.reward import drafter_decides_tokens
from rayspec.planning.topology import Topology
from rayspec.protocol import EngineRequest, decode, encode_outputs
from rayspec.scheduler.engine_core import EngineCore, Failure
from rayspec.scheduler.executors.executor import Executor
from rayspec.scheduler.timeline import Interval
from rayspec.speculation.control.policies.policy import Speculation

_HEALTH_CHECK_SECONDS = 1.0
# After this long without a poll, the coordinator looks whether its router is dead for good.
_ORPHAN_SECONDS = 5


class Coordinator:
    """Runs one replica's scheduler, beside the target's first rank. The replica's workers end with it.

    The router starts it with `start_workers`, `load` and `warm_up`, and then takes it over with `adopt`. From then on
    the router sends requests with `command`, and gets their tokens with `poll`.

    The coordinator brings a failed drafter back by itself. After any other failure, the router replaces the whole
    replica. The coordinator outlives a restart of the router, whose next incarnation adopts it again.
    """

    # These are made by `warm_up`, before which the router calls nothing that needs them.
    _core: EngineCore
    _steps: StepLoop
    _compiler: LogitsProcessorCompiler
    _drafter: DrafterSupervisor

    def __init__(self, setup: ReplicaSetup, reservation: PlacementGroup) -> None:
        """The target's ranks go in `reservation`."""
        self._setup = setup
        self._timeouts = setup.config.timeouts
        self._log = LogBuffer.of_actor()
        self._num_reported_log_lines = 0
        self._group = WorkerGroup(setup.config, setup.topology, reservation, setup.replica_id)
        self._loader = ModelLoader(self._group, setup.config, setup.vocabulary, setup.store)
        self._connector = WorkerConnector(self._group, self._timeouts.job)
        # The coordinator obeys only the incarnation of the router that has last adopted it.
        self._router_incarnation_id = ""

    # Starting

    async def start_workers(self) -> None:
        await self._group.start()

    async def estimate_blocks(self) -> int:
        return await self._loader.estimate_blocks()

    async def load(self, num_blocks: int, topology: Topology, fingerprint_parts: FingerprintParts) -> int:
        """Load the models, and return how many KV blocks fit beside them."""
        self._loader.num_blocks = num_blocks
        self._group.topology = topology
        return await self._loader.load(fingerprint_parts)

    async def warm_up(self, num_blocks: int, fingerprint_parts: FingerprintParts) -> Loaded:
        """Allocate KV caches of this size, warm the models up, and start the scheduler."""
        group = self._group
        loaded = await self._loader.warm_up(num_blocks, fingerprint_parts)
        await group.open_channels([*group.ranks, group.drafter])
        free_host_bytes = await group.free_host_bytes()
        setup = self._setup
        self._run(
            executor_for(setup.config, group.topology, setup.vocabulary, loaded, self._connector, free_host_bytes)
        )

        # Without this, each full collection would walk all that was imported, in the middle of a round.
        gc.freeze()
        return loaded

    async def manifests(self) -> dict[str, TensorManifest]:
        return await self._loader.manifests()

    async def adopt(self, incarnation_id: str, is_traced: bool) -> Adoption:
        """Serve this incarnation of the router, and drop the requests of any earlier one."""
        self._router_incarnation_id = incarnation_id
        dropped_request_ids = self._core.reset()
        self._connector.take_sent()
        await self.take_timeline(keep_recording=is_traced)
        return Adoption(dropped_request_ids, self._core.capacity())

    # Requests

    async def command(self, incarnation_id: str, command: Command) -> None:
        """Carry out a command of the router, which sends one at a time."""
        if incarnation_id != self._router_incarnation_id:
            return
        requests: list[EngineRequest] = decode(command.starts)
        self._core.execute(command.stops, command.give_back, requests)

        for request in requests:
            kv_parts = command.saved_kv.get(request.id)
            if kv_parts is None:
                request.kv_source = None
            compiling = self._compiler.start(request)
            if kv_parts is None and compiling is None:
                self._core.admit(request.id)
            else:
                self._steps.tasks.spawn(self._admit_when_ready(request, kv_parts, compiling))
        self._send_steps()

        # The router learns of a start with the next step's output, if a step is running.
        if command.stops or command.give_back or not self._core.executor.in_flight["target"]:
            self._steps.request_report()

    async def poll(self, incarnation_id: str) -> PollResult | None:
        """Return what has happened since the last poll, after waiting up to `POLL_SECONDS` for something to happen.

        The poll of an earlier incarnation of the router gets None.
        """
        await self._steps.wait_for_report(POLL_SECONDS)
        if incarnation_id != self._router_incarnation_id:
            return None
        self._steps.note_report()

        report = self._core.take_report()
        is_traced = self._core.executor.timeline is not None
        log_lines, self._num_reported_log_lines = self._log.since(self._num_reported_log_lines)
        return PollResult(
            outputs=encode_outputs(report.outputs),
            capacity=report.capacity,
            saved_kv=self._connector.take_sent(),
            failure=self._steps.failure,
            totals=self._core.scheduler.totals.copy(),  # Ray encodes the result later, on another thread.
            intervals=await self.take_timeline(keep_recording=is_traced),
            log=log_lines,
        )

    # Weights, adapters and the draft pool

    async def check_load(self, load: PendingLoad) -> None:
        """Raise if the replica could not load this. It goes on serving with what it has loaded."""
        await self._loader.check(load, skip_drafter=self._drafter.awaits_replacement)

    async def reload(self, wanted: WantedModels) -> FingerprintParts | None:
        """Load these models and adapters in place of the present ones.

        If that loads or frees a model, the requests are dropped, and the new fingerprint parts are returned.
        """
        fingerprint_parts = None
        async with self._group.loading_lock:
            if wanted.topology != self._loader.loaded_topology:
                self._core.stop_all()
                await self._steps.drain(*self._core.executor.in_flight)
                fingerprint_parts = await self._loader.reload(
                    wanted.topology, wanted.fingerprint_parts, skip_drafter=self._drafter.awaits_replacement
                )
                self._core.scheduler.clear_prefix_cache()
                self._drafter.retry()
            if wanted.topology:
                await self._loader.load_adapters(wanted.adapters)
        return fingerprint_parts

    async def use_pool_actor(self, actor: Handle[PoolActor] | None) -> None:
        """Draft on this actor of the pool, or on none."""
        await self._drafter.use_pool_actor(actor, self._timeouts.stall / 2)

    # Status and traces

    async def report_load(self) -> ReplicaLoad:
        executor = self._core.executor
        scheduler = self._core.scheduler
        num_admitted = len(scheduler.table.requests)
        num_swapped = int(scheduler.table.swapped.sum())
        num_running = min(scheduler.limits.max_running, num_admitted - num_swapped)

        # A worker frees the drafter's blocks only with its next step, so an idle replica's last figure is stale.
        draft_cache_usage = executor.draft_cache_usage if num_running else 0.0
        drafting_off = None
        if num_running or self._drafter.error:
            drafting_off = executor.controller.off_reason
        return ReplicaLoad(
            running=num_running,
            paused=num_admitted - num_running,
            target_cache_usage=scheduler.kv.cache.usage,
            draft_cache_usage=draft_cache_usage,
            swap_bytes=scheduler.kv.num_swapped * scheduler.limits.block_bytes,
            draft_error=self._drafter.error,
            drafting_off=drafting_off,
        )

    async def take_timeline(self, keep_recording: bool) -> list[Interval]:
        """Return the recorded steps that no poll has reported, and then start or stop recording."""
        executor = self._core.executor
        intervals = executor.timeline or []
        executor.timeline = [] if keep_recording else None
        return intervals

    # For rayspec's own tools

    async def retune(self, speculation: Speculation) -> None:
        self._core.executor.controller.tune(speculation)
        self._core.scheduler.totals.peak_swap_bytes = 0

    async def workers(self) -> tuple[list[WorkerHandle], WorkerHandle | None]:
        """Return the target's ranks, and the drafter."""
        return self._group.ranks, self._group.drafter

    async def pid(self) -> int:
        return os.getpid()

    def _run(self, executor: Executor) -> None:
        """Start the background tasks that drive this executor."""
        config = self._setup.config
        self._core = EngineCore(executor)
        self._steps = StepLoop(executor, self._group, self._connector, self._timeouts)
        self._compiler = LogitsProcessorCompiler(
            self._sampling_workers, self._steps.tasks, self._timeouts.stall, self._setup.replica_id
        )
        self._drafter = DrafterSupervisor(
            self._group, self._loader, self._steps, self._compiler, decides_tokens=drafter_decides_tokens(config)
        )
        self._steps.start(on_drafter_failure=self._drafter.report_failure)
        self._steps.tasks.spawn(self._drafter.supervise())
        self._steps.tasks.spawn(self._check_health())

    async def _admit_when_ready(
        self, request: EngineRequest, kv_parts: KVParts | None, compiling: asyncio.Task[None] | None
    ) -> None:
        """Admit a request once its KV has come from another replica and its grammar is compiled."""
        if kv_parts is not None:
            has_arrived = await self._connector.fetch(request.id, kv_parts, self._timeouts.stall / 2)
            if not has_arrived:
                request.kv_source = None
        if compiling:
            await asyncio.wait([compiling])

        if not self._core.is_deferred(request.id):  # The router has stopped the request meanwhile.
            if request.kv_source:
                self._connector.discard(request.id)
            return
        self._core.admit(request.id)
        await asyncio.sleep(0)  # Let the other requests with this grammar be admitted, so that they share a step.
        self._send_steps()

    def _send_steps(self) -> None:
        self._steps.send_steps()
        if self._core.has_refusals:
            self._steps.request_report()

    def _sampling_workers(self) -> list[WorkerHandle]:
        group = self._group
        workers = [group.ranks[0]]
        if group.drafter and group.topology.draft_bundle and not self._drafter.error:
            workers.append(group.drafter)
        return workers

    async def _check_health(self) -> None:
        """Find a rank that has died or hung with no step to show it, and end the replica if its engine is gone."""
        while True:
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            if not self._compiler.is_empty:
                self._compiler.drop_unused(self._core.requests)

            seconds_since_poll = time.monotonic() - self._steps.last_report_time
            if seconds_since_poll > _ORPHAN_SECONDS and actor_is_dead(self._setup.router_actor_id):
                self._group.stop()  # This also ends the coordinator, which lives in the ranks' placement group.

            is_busy = self._core.executor.in_flight["target"] or self._group.loading_lock.locked()
            if is_busy or self._steps.failure:
                continue
            cause = await self._group.ping(self._group.ranks)
            if cause:
                self._steps.fail(Failure(cause, request_ids=[]))
