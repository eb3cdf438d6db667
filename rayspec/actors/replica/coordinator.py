"""The actor that drives one replica: it carries the executor's steps to the workers, and holds the outputs."""

import asyncio
import functools
import gc
import logging
import os
import time
from dataclasses import dataclass
from typing import Any

from ray.util.placement_group import PlacementGroup
from tokenizers import Tokenizer

from rayspec.actors.replica.drafter_recovery import DrafterRecovery
from rayspec.actors.replica.kv_transfer import SavedKV, WorkerConnector
from rayspec.actors.replica.logits_processor_loader import LogitsProcessorLoader
from rayspec.actors.replica.model_loader import Loaded, ModelLoader
from rayspec.actors.replica.pending_load import PendingLoad
from rayspec.actors.replica.status import Load
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.cluster.calls import POLL_SECONDS, ping
from rayspec.cluster.logs import LogBuffer, LogLine
from rayspec.cluster.ray_internals import actor_is_dead
from rayspec.cluster.tasks import Tasks, wait_for_event
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.errors import RayspecError
from rayspec.models.specs.manifest import TensorManifest
from rayspec.planning.fingerprint import FingerprintParts
from rayspec.planning.hybrid_sizing import with_hybrid_blocks
from rayspec.planning.kv_sizing import with_swap
from rayspec.planning.roofline import first_estimate
from rayspec.planning.topology import Topology
from rayspec.protocol import EngineOutput, EngineRequest, Stats, Vocabulary, decode, encode_outputs
from rayspec.reward.guided import RewardGuided
from rayspec.scheduler.capacity import CapacityReport
from rayspec.scheduler.executors import build_executor
from rayspec.scheduler.executors.executor import AcceptanceRule, Executor, PendingStep
from rayspec.scheduler.timeline import Interval
from rayspec.scheduler.totals import Totals
from rayspec.speculation.control.policies.policy import Speculation

logger = logging.getLogger("rayspec")

_HEALTH_CHECK_SECONDS = 1.0
_DRAIN_SECONDS = 0.005
_SLOWNESS = 10  # times its predicted time that a step may take, beside `timeouts.stall`
_QUIET_SECONDS = 0.5  # between reports with no news. Passing one on to its callers takes about 5 ms of a core.
_ORPHAN_SECONDS = 5  # without a poll, after which it looks whether the router is dead for good


@dataclass(slots=True, frozen=True)
class Failure:
    cause: str
    running: list[str] | None  # the requests that were in the failed step, if that is known


@dataclass(slots=True, frozen=True)
class PollResult:
    """What a replica has done since the last poll.

    The counts and the timeline come with the outputs, so that a crash loses none of them.
    """

    outputs: bytes
    room: CapacityReport
    saved_kv: SavedKV
    failure: Failure | None
    totals: Totals
    intervals: list[Interval]
    log: list[LogLine]


class Coordinator:
    """Runs one replica's scheduler and executor.

    It runs beside the first rank, and its workers end with it. It mends its drafter, and the router mends all other
    faults. It outlives a restart of the router, and each run of that has to `adopt` it.
    """

    _executor: Executor
    _drafter: DrafterRecovery

    def __init__(
        self,
        config: Config,
        topology: Topology,
        vocabulary: Vocabulary,
        reservation: PlacementGroup,
        replica: int,
        router: str,
        store: WeightStore,
    ) -> None:
        """The ranks go in `reservation`. `router` is that actor's id."""
        self._log, self._num_logged = LogBuffer.of_actor(), 0
        self._config = config
        self._vocabulary = vocabulary
        self._group = WorkerGroup(config, topology, reservation, replica)
        self._loader = ModelLoader(self._group, config, vocabulary, store)
        self._connector = WorkerConnector(self._group, config.timeouts.job)
        self._tasks = Tasks(lambda error: self._break(Failure(f"The coordinator failed: {error!r}.", None)))
        self._rules = LogitsProcessorLoader(self._samplers, self._admit, self._tasks, config.timeouts.stall, replica)
        self._sent: dict[str, asyncio.Queue[tuple[PendingStep, list[Any]]]] = {}  # by role, with the calls
        self._fetching: dict[str, EngineRequest] = {}  # The requests whose KV is on its way from another replica.
        self._refused: list[EngineOutput] = []
        self._changed = asyncio.Event()  # since the last poll
        self._failure: Failure | None = None
        self._router, self._life, self._polled = router, "", time.monotonic()  # `_life` names the router's run
        self._commands = 0  # that it has carried out for that run
        self._alarm: asyncio.TimerHandle | None = None

    async def place(self) -> int:
        return await self._loader.place()

    async def start(self) -> None:
        await self._group.start()

    async def load(self, blocks: int, topology: Topology, fingerprint_parts: FingerprintParts) -> int:
        self._loader.blocks, self._group.topology = blocks, topology
        return await self._loader.load(fingerprint_parts)

    async def serve(self, blocks: int, fingerprint_parts: FingerprintParts) -> Loaded:
        """Warm up with caches of this size, and start the scheduler."""
        config, topology = self._config, self._group.topology
        loaded, cost = await self._loader.warm_up(blocks, fingerprint_parts), first_estimate(topology.target)
        await self._group.open_channels([*self._group.ranks, self._group.drafter])
        positions = loaded.max_model_len, topology.draft.max_positions if topology.draft else 0
        limits = config.limits(topology.target.device, blocks, *positions, topology.proposer, topology.predictor)
        limits = with_hybrid_blocks(limits, topology.target)
        self._executor = build_executor(
            with_swap(limits, config, cost, topology.target.kv_bytes_per_token(0), await self._group.free_host_bytes()),
            config.resolved_speculation(),
            (cost, first_estimate(topology.draft) if topology.draft else None),
            time.monotonic,
            topology.placement,
            rule=self._acceptance_rule(),
            connector=self._connector,
        )
        self._executor.deliver = self._deliver
        self._drafter = DrafterRecovery(
            self._group, self._loader, self._executor, self._rules, self._tasks, config.timeouts.stall
        )
        for role in self._executor.in_flight:
            self._sent[role] = asyncio.Queue()
            self._tasks.spawn(self._receive(role))
        self._tasks.spawn(self._check_health())
        self._tasks.spawn(self._check_drafter())
        gc.freeze()  # or each full collection would walk all that was imported, in the middle of a round
        return loaded

    async def check_load(self, load: PendingLoad) -> None:
        """Raise if the replica could not load this. It goes on with what it holds."""
        await self._loader.check(load, skip_drafter=self._drafter.awaits_replacement)

    async def hold(
        self, topology: Topology | None, fingerprint_parts: FingerprintParts, adapters: dict[int, str]
    ) -> FingerprintParts | None:
        """Hold these models and adapters in place of the present ones, or with no topology, nothing.

        If a model is loaded or freed, the requests are dropped, and the new identity is returned.
        """
        group, loader, executor, found = self._group, self._loader, self._executor, None
        async with group.busy:
            if topology != (None if loader.asleep else group.topology):
                self._stop(self._request_ids())
                while any(executor.in_flight.values()) and not self._failure:
                    await asyncio.sleep(_DRAIN_SECONDS)  # their time limits bound this
                found = await loader.reload(topology, fingerprint_parts, skip_drafter=self._drafter.awaits_replacement)
                executor.scheduler.clear_prefix_cache()
                self._drafter.retry()
            if topology:
                await loader.hold_adapters(adapters)
        return found

    async def manifests(self) -> dict[str, TensorManifest]:
        return await self._loader.manifests()

    async def adopt(self, life: str, traced: bool) -> tuple[list[str], CapacityReport]:
        """Serve this run of the router, and no earlier one. Returns the requests that it drops, and its room.

        Their callers send them again. Their KV stays in the prefix cache.
        """
        scheduler, self._life, self._commands = self._executor.scheduler, life, 0
        dropped = self._request_ids()
        self._stop(dropped)
        scheduler.outputs.take()
        self._connector.take_sent()
        await self.record(traced)
        return dropped, scheduler.admission.room()

    async def command(
        self, life: str, stops: list[str], give_back: list[str], starts: bytes, saved_kv: SavedKV
    ) -> None:
        """Carry out the router's `Commands`. It sends one at a time."""
        if life != self._life:
            return
        self._commands += 1
        self._stop(stops)
        self._executor.scheduler.give_back(give_back)
        ready = []
        for request in decode(starts):
            if request.id in saved_kv:
                self._fetching[request.id] = request
                self._tasks.spawn(self._fetch(request, saved_kv[request.id]))
            else:
                request.kv_source = None
                ready.append(request)
        self._start(ready)
        if stops or give_back or not self._executor.in_flight["target"]:  # or the next step's end reports it
            self._changed.set()

    async def poll(self, life: str) -> PollResult | None:
        """Return what has happened since the last call, after waiting up to `POLL_SECONDS` for something to."""
        await wait_for_event(self._changed, POLL_SECONDS)
        if life != self._life:
            return None
        self._changed.clear()
        scheduler, self._polled = self._executor.scheduler, time.monotonic()
        outputs, self._refused = self._refused + scheduler.outputs.take(), []
        room = scheduler.admission.room()
        room.commands, intervals = self._commands, await self.record(self._executor.timeline is not None)
        totals = scheduler.totals.copy()  # Ray encodes the answer later, on another thread
        saved, (log, self._num_logged) = self._connector.take_sent(), self._log.since(self._num_logged)
        return PollResult(encode_outputs(outputs), room, saved, self._failure, totals, intervals, log)

    async def report(self) -> Load:
        executor, scheduler, error = self._executor, self._executor.scheduler, self._drafter.error
        admitted = len(scheduler.table.requests)
        running = min(scheduler.limits.max_running, admitted - int(scheduler.table.swapped.sum()))
        return Load(
            running=running,
            paused=admitted - running,
            target_cache_usage=scheduler.kv.cache.usage,
            draft_cache_usage=executor.draft_cache_usage if running else 0.0,  # freed with the worker's next step
            swap_bytes=scheduler.kv.num_swapped * scheduler.limits.block_bytes,
            draft_error=error,
            drafting_off=executor.controller.off_reason if running or error else None,
        )

    async def use_drafter(self, actor: Any) -> None:
        """Draft on this actor of the pool, or on none."""
        await self._drafter.use(actor)

    async def retune(self, speculation: Speculation) -> None:
        self._executor.controller.tune(speculation)
        self._executor.scheduler.totals.peak_swap_bytes = 0

    async def record(self, traced: bool) -> list[Interval]:
        """Start or stop recording the steps. Returns those that no poll has reported."""
        recorded, self._executor.timeline = self._executor.timeline or [], [] if traced else None
        return recorded

    async def workers(self) -> tuple[list[Any], Any]:
        return self._group.ranks, self._group.drafter

    async def pid(self) -> int:
        return os.getpid()

    def _acceptance_rule(self) -> AcceptanceRule:
        if not self._config.reward.on:
            return AcceptanceRule()
        text = functools.partial(Tokenizer.from_str(self._vocabulary.tokenizer).decode, skip_special_tokens=False)
        return RewardGuided(text, target_scores=not self._config.reward.has_actor)

    def _samplers(self) -> list[Any]:
        drafter = [self._group.drafter] if self._group.topology.draft_bundle and not self._drafter.error else []
        return [self._group.ranks[0], *drafter]

    def _request_ids(self) -> list[str]:
        return [*self._executor.scheduler.requests, *self._rules.held, *self._fetching]

    async def _fetch(self, request: EngineRequest, parts: list[Any]) -> None:
        """Start a request once its KV has come from another replica. No other command waits for that."""
        has_arrived = await self._connector.fetch(request.id, parts, self._config.timeouts.stall / 2)
        if self._fetching.pop(request.id, None) is None:  # The request was stopped meanwhile.
            self._connector.discard(request.id)
            return
        if not has_arrived:
            request.kv_source = None
        self._start([request])

    def _start(self, requests: list[EngineRequest]) -> None:
        """Admit the requests whose sampling rules are ready. The rule loader admits the others later."""
        self._admit([each for each in requests if not self._rules.holds(each)])

    def _stop(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._executor.scheduler.abort(request_id)
            self._fetching.pop(request_id, None)
            if (held := self._rules.held.pop(request_id, None)) and held.kv_source:
                self._connector.discard(request_id)

    def _admit(self, requests: list[EngineRequest]) -> None:
        for request in requests:
            try:
                self._executor.add(request)
            except RayspecError as error:
                refusal = EngineOutput(request.id, finish_reason="error", error=str(error), bad_request=True)
                refusal.stats = Stats()
                self._refused.append(refusal)
                self._changed.set()
        self._send_steps()

    def _send_steps(self) -> None:
        if not self._failure:
            self._executor.next_steps()
        if self._alarm:
            self._alarm.cancel()
        if (deadline := self._executor.deadline) is not None and not self._failure:
            self._alarm = asyncio.get_running_loop().call_at(deadline, lambda: self._tasks.spawn(self._wake()))

    def _deliver(self, pending: PendingStep) -> None:
        calls = self._group.send(pending.role, pending.message)
        copies = self._connector.take_copies() if pending.role == "target" else []
        self._sent[pending.role].put_nowait((pending, calls + copies))

    async def _wake(self) -> None:
        self._send_steps()

    async def _receive(self, role: str) -> None:
        """Hand one worker's outputs to the executor, in the order of their steps, until the replica fails."""
        while True:
            pending, calls = await self._sent[role].get()
            try:
                output = await self._group.receive(role, calls, self._time_limit(role))
            except RayspecError as error:
                logger.warning("A step of replica %d's %s failed.", self._group.replica, role, exc_info=True)
                output = None
                if role == "drafter":
                    self._lose_drafter(str(error), self._executor.request_ids(pending))
                else:
                    self._break(Failure(str(error), self._executor.request_ids(pending)))
            if self._failure:  # a step after a failed one has run on a table that missed an update
                return
            if role == "target" and output.draft_error:
                self._lose_drafter(output.draft_error, self._executor.request_ids(pending))
            self._executor.complete(pending, output)
            self._send_steps()
            if self._executor.scheduler.has_news or time.monotonic() - self._polled > _QUIET_SECONDS:
                self._changed.set()

    def _time_limit(self, role: str) -> float:
        """The seconds to wait for a step. It allows for long prompts, and for the other steps in flight."""
        timeouts, steps = self._config.timeouts, self._executor.in_flight.values()
        if role == "reward":
            return timeouts.job
        expected = sum(pending.expected_seconds for some in steps for pending in some)
        return min(timeouts.job, timeouts.stall + _SLOWNESS * expected)

    async def _check_health(self) -> None:
        """Find a worker that has died or hung with no step to show it, and end the replica if its engine is gone."""
        in_flight = self._executor.in_flight
        while True:
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            self._rules.drop_unused(each.source for each in self._executor.scheduler.requests.values())
            if time.monotonic() - self._polled > _ORPHAN_SECONDS and actor_is_dead(self._router):
                self._group.stop()  # its last reservation holds this actor
            if not (in_flight["target"] or self._failure or self._group.busy.locked()):
                async with self._group.busy:
                    if cause := await ping(self._group.ranks, self._config.timeouts.stall):
                        self._break(Failure(cause, []))

    async def _check_drafter(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            if cause := await self._drafter.check():
                self._lose_drafter(cause, [])

    def _lose_drafter(self, cause: str, running: list[str]) -> None:
        if self._config.reward.on:  # going on without it would change the answers
            self._break(Failure(cause, running))
        else:
            self._drafter.lose(cause)

    def _break(self, failure: Failure) -> None:
        self._failure = self._failure or failure
        self._changed.set()
