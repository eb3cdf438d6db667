"""Keeps one replica alive, inside the router: starts it, carries its commands and outputs, and rebuilds it."""

import asyncio
import dataclasses
import logging
import time

import ray

from rayspec.actors.replica.coordinator import Coordinator
from rayspec.actors.replica.messages import Command, Loaded, ReplicaSetup, WantedModels
from rayspec.actors.replica.status import ReplicaInfo, ReplicaLoad
from rayspec.actors.router.actor_supervisor import ActorSupervisor
from rayspec.actors.router.state import RouterState
from rayspec.actors.worker.pool_actor import PoolActor
from rayspec.cluster.calls import POLL_SECONDS, Call, Handle, Result, actor_died, await_result, logging_failure, remote
from rayspec.cluster.placement_groups import DetachedActor, remove_orphaned_groups, reserve_for_detached_actor
from rayspec.errors import RayspecError
from rayspec.planning.fingerprint import FingerprintParts, require_same
from rayspec.planning.model_state import ModelState
from rayspec.planning.topology import Topology
from rayspec.protocol import BLOCK_SIZE, decode_outputs, encode
from rayspec.router.dispatcher import Commands
from rayspec.router.replica import Replica
from rayspec.scheduler.engine_core import Failure
from rayspec.scheduler.totals import Totals

logger = logging.getLogger("rayspec")

_HEALTHY_SECONDS = 10
_REPORT_SECONDS = 2.0
# Polls are at least this far apart. Faster rounds are reported together, which leaves the cores to the model.
_MIN_POLL_INTERVAL_SECONDS = 0.02


class ReplicaSupervisor(ActorSupervisor[Coordinator]):
    """Supervises one replica through its coordinator."""

    def __init__(self, router: RouterState, replica_id: int, prefill_only: bool) -> None:
        super().__init__(router, _HEALTHY_SECONDS)
        self.id = replica_id
        self.prefill_only = prefill_only
        # This is the actor of the draft pool that the replica is to use.
        self.pool_actor: Handle[PoolActor] | None = None
        # A replica is up once it is loaded and this incarnation of the router has adopted it.
        self.is_up = False
        self.num_restarts = 0
        # These are the totals of the present coordinator, as of its last poll.
        self.totals = Totals()

        self._last_load = ReplicaLoad()
        # An event in this queue is set once all the commands before it have been sent.
        self._outbox: asyncio.Queue[Commands | asyncio.Event] = asyncio.Queue()
        self._pool_actor_lock = asyncio.Lock()

    @property
    def coordinator(self) -> Handle[Coordinator]:
        if self.actor is None:
            raise actor_died(f"running replica {self.id}")
        return self.actor.handle

    async def await_call(self, call: Call[Result], seconds: float | None = None) -> Result:
        """Await a call to the coordinator. The default time limit suits a call that does not wait for a load."""
        seconds = seconds or self._timeouts.stall + POLL_SECONDS
        return await await_result(call, seconds, f"running replica {self.id}")

    # Starting. The engine's first replicas go through these stages together, so that they agree on the cache's size.

    async def start_workers(self) -> None:
        """Reserve the ranks' devices, start the coordinator in the first rank's bundle, and have it start the rest."""
        remove_orphaned_groups()
        router = self._router
        topology = self._topology_for(router.wanted)
        bundles = [topology.rank_bundle] * topology.target.ranks
        group = await reserve_for_detached_actor(bundles, topology.strategy, self._timeouts.placement)

        router_actor_id = ray.get_runtime_context().get_actor_id()
        setup = ReplicaSetup(self.id, router.config, topology, router.vocabulary, router.store, router_actor_id)
        handle = ray.remote(Coordinator).options(**group.actor_options({"CPU": 0})).remote(setup, group.reservation)
        self.actor = DetachedActor(handle, group)

        seconds = 2 * self._timeouts.placement + self._timeouts.job
        await self.await_call(remote(self.coordinator, Coordinator.start_workers), seconds)

    async def estimate_blocks(self) -> int:
        """Estimate how many KV blocks fit on the replica's devices."""
        call = remote(self.coordinator, Coordinator.estimate_blocks)
        return await self.await_call(call, self._timeouts.job + POLL_SECONDS)

    async def load(self) -> int:
        """Load the models, and return how many KV blocks fit beside them."""
        await self._router.wait_until_awake()
        # The adapters are loaded later, when the replica is adopted.
        models = dataclasses.replace(self._router.wanted, adapters={})
        self.models = models
        topology = self._topology_for(models)
        call = remote(self.coordinator, Coordinator.load, self._router.num_blocks, topology, models.fingerprint_parts)
        return await self.await_call(call, self._load_seconds)

    async def warm_up(self) -> Loaded:
        """Allocate the KV caches, and give the replica to the dispatcher."""
        assert self.models is not None
        expected = self.models.fingerprint_parts
        call = remote(self.coordinator, Coordinator.warm_up, self._router.num_blocks, expected)
        loaded = await self.await_call(call, self._load_seconds)
        self._merge_fingerprint(expected, loaded.fingerprint_parts)
        self.is_loaded = True

        await self.send_pool_actor()
        await self._adopt()
        return loaded

    async def build(self) -> Loaded:
        """Start the replica beside others that are already serving."""
        try:
            await self.start_workers()
            await self.load()
            return await self.warm_up()
        except BaseException:
            self.kill()
            raise

    # Supervision

    async def start(self) -> None:
        loaded = await self.build()
        for warning in loaded.warnings:
            logger.warning("Replica %d: %s", self.id, warning)
        if self.num_restarts:
            logger.info("Replica %d is up again.", self.id)
        else:
            logger.info("Replica %d is up.", self.id)

    async def check(self) -> Failure:
        """Carry the replica's commands, outputs and reloads, until one of those shows a failure."""
        tasks: list[asyncio.Task[Failure]] = []
        try:
            if not self.is_up:
                await self._adopt()
            for loop in self._poll_outputs(), self._send_commands(), self._follow_wanted_models():
                tasks.append(asyncio.create_task(loop))
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return ended.pop().result()
        except RayspecError as error:
            logger.info("A call to replica %d failed.", self.id, exc_info=True)
            return Failure(str(error))
        finally:
            for task in tasks:
                task.cancel()

    def stop(self, failure: Failure) -> None:
        logger.warning("Replica %d failed: %s", self.id, failure.cause)
        self.num_restarts += 1
        self._record_failure(failure.cause)
        self._router.dispatcher.replica_lost(self.id, failure.cause, failure.request_ids)
        self.kill()

    def note_failed_start(self, error: RayspecError) -> None:
        logger.warning("Replica %d did not start, and will be tried again: %s", self.id, error, exc_info=error)
        self._record_failure(str(error))

    def kill(self) -> None:
        """End the replica. Any requests that it still has go back to the dispatcher, and none of them is blamed."""
        router = self._router
        self.is_up = False
        router.dispatcher.replica_lost(self.id, "", [])
        router.flush()

        router.retired_totals.add(self.totals)
        self.totals = Totals()
        self._last_load = ReplicaLoad()
        had_actor = self.actor is not None
        super().kill()
        if had_actor:
            router.save()

    # Calls from the rest of the router

    def send(self, commands: Commands) -> None:
        self._outbox.put_nowait(commands)

    async def send_pool_actor(self) -> None:
        """Tell the coordinator which actor of the pool to use. If this call fails, so will the next poll."""
        async with self._pool_actor_lock:
            if self.is_loaded and self._topology_for(self._router.wanted).pool:
                with logging_failure(f"Replica {self.id} could not be given its draft actor."):
                    await self.await_call(remote(self.coordinator, Coordinator.use_pool_actor, self.pool_actor))

    async def collect_timeline(self) -> None:
        """Fetch the replica's latest steps, and have it go on recording only if a trace is being taken."""
        recordings = self._router.recordings
        with logging_failure(f"The latest steps of replica {self.id} are missing from the trace."):
            call = remote(self.coordinator, Coordinator.take_timeline, keep_recording=recordings.is_recording)
            recordings.add(self.id, await self.await_call(call))

    async def report_load(self) -> ReplicaLoad:
        """Ask the replica for its load. A coordinator that is slow to answer is reported as it last was."""
        if not self.is_up:
            return ReplicaLoad()
        asked = self.actor
        with logging_failure(f"Replica {self.id} did not report its load."):
            load = await self.await_call(remote(self.coordinator, Coordinator.report_load), _REPORT_SECONDS)
            if asked is self.actor:
                self._last_load = load
        return self._last_load

    def info(self) -> ReplicaInfo:
        """Describe the replica, as of its last `report_load`."""
        error = self.error or self._last_load.draft_error
        if self.is_up:
            state = "degraded" if error else "up"
        else:
            state = "recovering" if error else "starting"

        replica = self._router.dispatcher.replicas.get(self.id)
        return ReplicaInfo(
            id=self.id,
            role="prefill" if self.prefill_only else "decode",
            state=state,
            requests=len(replica.requests) if replica else 0,
            restarts=self.num_restarts,
            error=error,
        )

    @property
    def _load_seconds(self) -> float:
        return self._timeouts.load + self._timeouts.job

    def _topology_for(self, models: ModelState) -> Topology:
        if self.prefill_only:
            return models.topology.for_prefill()
        return models.topology

    def _merge_fingerprint(self, expected: FingerprintParts, found: FingerprintParts) -> None:
        """Check a replica's fingerprint parts. The first replica to load fills in the parts that were unknown."""
        require_same(expected, found, f"Replica {self.id}", "the engine's other replicas")
        expected.update(found)

    async def _adopt(self) -> None:
        """Take the coordinator over for this incarnation of the router, and give the replica to the dispatcher."""
        router = self._router
        call = remote(self.coordinator, Coordinator.adopt, router.incarnation_id, router.recordings.is_recording)
        adoption = await self.await_call(call)
        # This is the last await, so that no change can be rolled back between it and the replica's first request.
        await self._load_wanted_models()

        self.is_up = True
        self.error = None
        self._outbox = asyncio.Queue()
        max_running = router.config.scheduler.max_running
        replica = Replica(self.id, router.num_blocks * BLOCK_SIZE, max_running, self.prefill_only)
        router.dispatcher.replica_up(replica, adoption.capacity, adoption.dropped_request_ids)
        router.flush()
        router.save()

    async def _reload(self, models: ModelState) -> None:
        if self.is_up:
            # Send the earlier commands first. Otherwise a request that has been taken back could still start, in
            # the middle of the loading. The time limits of those calls bound this wait.
            commands_sent = asyncio.Event()
            self._outbox.put_nowait(commands_sent)
            await commands_sent.wait()

        topology = None
        if not models.asleep:
            topology = self._topology_for(models)
        wanted = WantedModels(topology, models.fingerprint_parts, models.adapters)
        found = await self.await_call(remote(self.coordinator, Coordinator.reload, wanted), self._load_seconds)
        if found is None:
            return  # Only adapters have changed.

        self._merge_fingerprint(models.fingerprint_parts, found)
        replica = self._router.dispatcher.replicas.get(self.id)
        if replica:
            replica.forget_prefixes()

    async def _poll_outputs(self) -> Failure:
        router = self._router
        while True:
            next_poll_time = time.monotonic() + _MIN_POLL_INTERVAL_SECONDS
            poll = await self.await_call(remote(self.coordinator, Coordinator.poll, router.incarnation_id))
            assert poll, "Only a later incarnation of the router can have adopted the replica."

            self.totals = poll.totals
            router.recordings.add(self.id, poll.intervals)
            router.log.add(poll.log)
            router.dispatcher.receive(self.id, decode_outputs(poll.outputs), poll.capacity, poll.saved_kv)
            router.flush()
            if poll.failure:
                return poll.failure

            seconds_early = next_poll_time - time.monotonic()
            if seconds_early > 0:
                await asyncio.sleep(seconds_early)

    async def _send_commands(self) -> Failure:
        """Pass on the dispatcher's commands, one call at a time, since an async actor may run calls out of order."""
        while True:
            commands = await self._outbox.get()
            if isinstance(commands, asyncio.Event):
                commands.set()
                continue
            command = Command(commands.stops, commands.give_back, encode(commands.starts), commands.saved_kv)
            await self.await_call(remote(self.coordinator, Coordinator.command, self._router.incarnation_id, command))

    async def _follow_wanted_models(self) -> Failure:
        while True:
            await self._load_wanted_models()
            await self._router.wanted_changed.wait()
