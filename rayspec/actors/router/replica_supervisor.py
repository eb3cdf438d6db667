"""Keeps one replica alive, inside the router: starts it, carries its commands and outputs, and rebuilds it."""

import asyncio
import dataclasses
import logging
import sys
import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from rayspec.actors.replica.coordinator import Coordinator, Failure, PollResult
from rayspec.actors.replica.model_loader import Loaded
from rayspec.actors.replica.status import Load, ReplicaInfo
from rayspec.actors.router.base_supervisor import BaseSupervisor
from rayspec.actors.router.state import RouterState
from rayspec.cluster.calls import POLL_SECONDS, actor_died, logging_failure, results
from rayspec.cluster.placement_groups import DetachedActor, sweep
from rayspec.cluster.tasks import back_off
from rayspec.errors import RayspecError
from rayspec.planning.fingerprint import FingerprintParts, require_same
from rayspec.planning.model_state import ModelState
from rayspec.planning.topology import Topology
from rayspec.protocol import BLOCK_SIZE, decode_outputs, encode
from rayspec.router.dispatcher import Commands
from rayspec.router.replica import Replica
from rayspec.scheduler.timeline import Interval
from rayspec.scheduler.totals import Totals

logger = logging.getLogger("rayspec")

_REPORT_SECONDS = 2.0
_POLL_INTERVAL = 0.02  # the least time between polls: faster rounds are reported together, which saves the cores
_HEALTHY_SECONDS = 10  # a replica that lasted so long is rebuilt without a pause


class Supervisor(BaseSupervisor):
    """Supervises one replica. Its `actor` is the coordinator."""

    def __init__(self, shared: RouterState, replica_id: int, prefill_only: bool) -> None:
        super().__init__(shared)
        self.id = replica_id
        self.prefill_only = prefill_only
        self.drafter: DetachedActor | None = None  # the actor of the pool that it is to use
        self.up = False  # it is loaded, and this run of the router has adopted it
        self.restarts = 0
        self.totals = Totals()  # of its present coordinator, as of the last poll
        self._timeouts = shared.config.timeouts
        self._load = Load()
        self._commands: asyncio.Queue[Commands | asyncio.Event] = asyncio.Queue()
        self._naming = asyncio.Lock()

    async def place(self) -> int:
        """Reserve the devices, and estimate how many KV blocks fit on them."""
        await self._create()
        return await self.call("place", seconds=2 * self._timeouts.placement + self._timeouts.job)

    async def load(self) -> int:
        """Load the models, and return how many KV blocks fit beside them."""
        state = await self._shared.awake()
        self.holds, seconds = dataclasses.replace(state, adapters={}), self._timeouts.load + self._timeouts.job
        return await self.call(
            "load", self._shared.blocks, self._topology_of(state), state.fingerprint_parts, seconds=seconds
        )

    async def warm_up(self) -> Loaded:
        assert self.holds is not None
        fingerprint_parts, seconds = self.holds.fingerprint_parts, self._timeouts.load + self._timeouts.job
        loaded: Loaded = await self.call("serve", self._shared.blocks, fingerprint_parts, seconds=seconds)
        self._agree(fingerprint_parts, loaded.fingerprint_parts)
        self.loaded = True
        await self.name_drafter()
        await self._adopt()
        return loaded

    async def build(self) -> Loaded:
        try:
            await self._create()
            await self.call("start", seconds=2 * self._timeouts.placement + self._timeouts.job)
            await self.load()
            return await self.warm_up()
        except BaseException:
            self.stop()
            raise

    async def supervise(self) -> None:
        pauses = back_off()
        while True:
            if self.loaded:
                since, failure = time.monotonic(), await self._serve()
                logger.warning("Replica %d failed: %s", self.id, failure.cause)
                pauses = back_off() if time.monotonic() - since > _HEALTHY_SECONDS else pauses
                self.error, self.restarts, self.failures = failure.cause, self.restarts + 1, self.failures + 1
                self.stop(failure)
            await self._shared.next_change(next(pauses))
            await self._shared.awake()
            try:
                for warning in (await self.build()).warnings:
                    logger.warning("Replica %d: %s", self.id, warning)
                logger.info("Replica %d is up%s.", self.id, " again" * bool(self.restarts))
            except RayspecError as error:
                logger.warning("Replica %d did not start, and will be tried again: %s", self.id, error, exc_info=True)
                self.error, self.failures = str(error), self.failures + 1

    def send(self, commands: Commands) -> None:
        self._commands.put_nowait(commands)

    def stop(self, failure: Failure | None = None) -> None:
        """Stop the replica. Its requests go back to the dispatcher. Without a failure, none of them is to blame."""
        shared, actor, self.actor, self.up, self.loaded = self._shared, self.actor, None, False, False
        shared.dispatcher.replica_lost(self.id, failure.cause if failure else "", failure.running if failure else [])
        shared.retired.add(self.totals)
        self._load, self.totals, self.holds = Load(), Totals(), None
        shared.flush()
        if actor:
            actor.stop()
            shared.save()

    async def name_drafter(self) -> None:
        """Tell the coordinator which actor of the pool to use. If that fails, so will its next poll."""
        async with self._naming:
            if self.loaded and self._topology_of(self._shared.wanted).pool:
                with logging_failure(f"Replica {self.id} could not be given its draft actor."):
                    await self.call("use_drafter", self.drafter and self.drafter.handle)

    async def record(self) -> None:
        """Fetch the latest steps, and have more recorded only if a trace is being taken."""
        with logging_failure(f"The latest steps of replica {self.id} are missing from the trace."):
            self._keep(await self.call("record", bool(self._shared.recordings)))

    async def report(self) -> tuple[ReplicaInfo, Load]:
        """Return the replica's status. A coordinator that is slow to answer is reported as it last was."""
        with logging_failure(f"Replica {self.id} did not report its load."):
            asked, load = self.actor, await self.call("report", seconds=_REPORT_SECONDS) if self.up else Load()
            self._load = load if asked is self.actor else self._load
        error, replica = self.error or self._load.draft_error, self._shared.dispatcher.replicas.get(self.id)
        state = ("degraded" if error else "up") if self.up else "recovering" if error else "starting"
        role, requests = "prefill" if self.prefill_only else "decode", len(replica.requests) if replica else 0
        return ReplicaInfo(self.id, role, state, requests, self.restarts, error), self._load

    async def call(self, method: str, *arguments: object, seconds: float | None = None) -> Any:
        doing = f"running replica {self.id}"
        if self.actor is None:
            raise actor_died(doing)
        calls = [getattr(self.actor.handle, method).remote(*arguments)]
        return (await results(calls, seconds or self._timeouts.stall + POLL_SECONDS, doing))[0]

    async def _create(self) -> None:
        """Reserve the ranks' devices, and start the coordinator in the first one's bundle."""
        sweep()
        shared, router = self._shared, ray.get_runtime_context().get_actor_id()
        topology = self._topology_of(shared.wanted)

        def create(options: dict[str, Any], reservation: PlacementGroup) -> Any:
            actor = ray.remote(Coordinator).options(**options)
            return actor.remote(shared.config, topology, shared.vocabulary, reservation, self.id, router, shared.store)

        bundles = [topology.rank_bundle] * topology.target.ranks
        self.actor = await DetachedActor.start(create, bundles, {"CPU": 0}, topology.strategy, self._timeouts.placement)

    def _topology_of(self, state: ModelState) -> Topology:
        return state.topology.for_prefill() if self.prefill_only else state.topology

    def _agree(self, fingerprint_parts: FingerprintParts, found: FingerprintParts) -> None:
        require_same(fingerprint_parts, found, f"Replica {self.id}", "the engine's other replicas")
        fingerprint_parts |= found

    async def _hold(self, state: ModelState) -> None:
        if self.up:  # or a request that has been taken back could still start, in the middle of the loading
            self._commands.put_nowait(sent := asyncio.Event())
            await sent.wait()  # the calls before it have their time limits
        topology = None if state.asleep else self._topology_of(state)
        seconds = self._timeouts.load + self._timeouts.job
        found = await self.call("hold", topology, state.fingerprint_parts, state.adapters, seconds=seconds)
        if found is not None:  # it has loaded or freed a model
            self._agree(state.fingerprint_parts, found)
            if replica := self._shared.dispatcher.replicas.get(self.id):
                replica.forget_prefixes()

    async def _follow_changes(self) -> Failure:
        while True:
            await self._catch_up()
            await self._shared.next_change()

    async def _adopt(self) -> None:
        """Take the coordinator over for this run of the router, and offer the replica to the dispatcher."""
        shared, dispatcher = self._shared, self._shared.dispatcher
        dropped, room = await self.call("adopt", shared.life, bool(shared.recordings))
        await self._catch_up()  # last, so that no change can be rolled back between this and its first request
        self.up, self.error, self._commands = True, None, asyncio.Queue()
        most = shared.config.scheduler.max_running
        dispatcher.replica_up(Replica(self.id, shared.blocks * BLOCK_SIZE, most, self.prefill_only), room, dropped)
        shared.flush()
        shared.save()

    async def _serve(self) -> Failure:
        loops: list[asyncio.Task[Failure]] = []
        try:
            if not self.up:
                await self._adopt()
            loops = [*map(asyncio.create_task, (self._listen(), self._send_commands(), self._follow_changes()))]
            done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except RayspecError as error:
            logger.info("A call to replica %d failed.", self.id, exc_info=True)
            return Failure(str(error), None)
        finally:
            for loop in loops:
                loop.cancel()

    async def _listen(self) -> Failure:
        shared = self._shared
        while True:
            began = time.monotonic()
            result: PollResult = await self.call("poll", shared.life)
            self.totals = result.totals
            self._keep(result.intervals)
            shared.log.add(result.log)
            shared.dispatcher.receive(self.id, decode_outputs(result.outputs), result.room, result.saved_kv)
            shared.flush()
            if result.failure:
                return result.failure
            if (early := began + _POLL_INTERVAL - time.monotonic()) > 0:
                await asyncio.sleep(early)

    def _keep(self, intervals: list[Interval]) -> None:
        for interval in intervals:  # or each step would hold a copy of each id
            interval.request_ids[:] = map(sys.intern, interval.request_ids)
        for recording in self._shared.recordings.values():
            recording[self.id] += intervals

    async def _send_commands(self) -> Failure:
        """Pass on the dispatcher's commands. One call at a time, since an async actor may run calls out of order."""
        while True:
            if isinstance(commands := await self._commands.get(), asyncio.Event):
                commands.set()
                continue
            starts = encode(commands.starts)
            await self.call("command", self._shared.life, commands.stops, commands.give_back, starts, commands.saved_kv)
