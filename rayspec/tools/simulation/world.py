"""A virtual clock that drives the real dispatcher and each replica's real scheduler and workers."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rayspec.protocol import EngineOutput, EngineRequest
from rayspec.router.dispatcher import Dispatcher
from rayspec.router.length_prediction import Predictor
from rayspec.router.replica import Replica
from rayspec.router.settings import Routing
from rayspec.scheduler.engine_core import EngineCore
from rayspec.scheduler.executors.executor import Executor, PendingStep
from rayspec.tools.simulation.transfers import TimedConnector
from rayspec.tools.simulation.workers import DeviceClock
from rayspec.workers.gathering import Gathering
from rayspec.workers.in_process import LocalWorkers
from rayspec.workers.pool import PoolWorker


@dataclass(slots=True, eq=False)
class PoolSite:
    """One simulated actor of the draft pool."""

    worker: PoolWorker
    clock: DeviceClock
    queue: list[tuple["Site", PendingStep]] = field(default_factory=list)
    gathering: Gathering = field(default_factory=Gathering)
    # This is the earliest start of the next batch, before any wait for more steps.
    earliest_start: float = 0.0


@dataclass(slots=True, eq=False)
class Site:
    """One simulated replica, from its start until it is lost."""

    replica: Replica
    core: EngineCore
    workers: LocalWorkers
    clock: DeviceClock
    # A step and its output spend this long on their way to the workers and back.
    round_trip_seconds: float
    connector: TimedConnector
    pool: PoolSite | None = None
    # These are the times from which the target's device and a dedicated drafter's device are free.
    target_free_at: float = 0.0
    drafter_free_at: float = 0.0

    @property
    def executor(self) -> Executor:
        return self.core.executor

    @property
    def has_dedicated_drafter(self) -> bool:
        return self.workers.drafter is not self.workers.target

    @property
    def one_way_seconds(self) -> float:
        return self.round_trip_seconds / 2

    def run_step(self, pending: PendingStep, arrival_time: float) -> Any:
        """Run a step as soon as its device is free, and return its output. The clock is left at the step's end."""
        if pending.role == "drafter" and self.has_dedicated_drafter:
            self.clock.now = max(arrival_time, self.drafter_free_at)
            output = self.workers.run(pending)
            self.drafter_free_at = self.clock.now
        else:
            self.clock.now = max(arrival_time, self.target_free_at) + self.connector.take_seconds()
            output = self.workers.run(pending)
            self.target_free_at = self.clock.now
        return output


class World:
    """A discrete-event simulation of the router and its replicas. `listener` gets every output."""

    def __init__(self, routing: Routing, predictor: Predictor, listener: Callable[[EngineOutput], None]) -> None:
        self.now = 0.0
        self.dispatcher = Dispatcher(routing, predictor, self.clock)
        self.sites: dict[int, Site] = {}
        self._listener = listener
        # This is a heap of (time, sequence number, action), so events of the same time keep their order.
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._sequence_numbers = itertools.count()

    def clock(self) -> float:
        return self.now

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (max(time, self.now), next(self._sequence_numbers), action))

    def submit(self, time: float, request: EngineRequest) -> None:
        self.at(time, lambda: self.dispatcher.add(request))

    def open(self, site: Site) -> None:
        self.sites[site.replica.id] = site
        self.dispatcher.replica_up(site.replica, site.core.capacity())

    def run(self) -> None:
        """Run until nothing is left to happen."""
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
            self._run_commands()
            for output in self.dispatcher.take_outputs():
                self._listener(output)

    def _is_up(self, site: Site) -> bool:
        """This is false once the replica is lost or rebuilt. Its remaining events then do nothing."""
        return self.sites.get(site.replica.id) is site

    def _run_commands(self) -> None:
        for replica_id, commands in self.dispatcher.take_commands().items():
            site = self.sites[replica_id]
            site.core.execute(commands.stops, commands.give_back, commands.starts)
            for request in commands.starts:
                site.connector.fetch(request.id, commands.saved_kv.get(request.id))
                site.core.admit(request.id)
            self._send_steps(site)
            if not site.executor.in_flight["target"]:
                self.at(self.now, partial(self._report, site))

    def _report(self, site: Site) -> None:
        """Send a replica's report to the router. An output whose KV goes to another replica arrives later."""
        if not self._is_up(site):
            return
        saved_kv, transfer_seconds = site.connector.take_sent()
        report = site.core.take_report()
        outputs_without_kv = [output for output in report.outputs if output.request_id not in saved_kv]
        outputs_with_kv = [output for output in report.outputs if output.request_id in saved_kv]

        self.dispatcher.receive(site.replica.id, outputs_without_kv, report.capacity)
        if outputs_with_kv:
            self.at(self.now + transfer_seconds, partial(self._deliver_kv, site, outputs_with_kv, saved_kv))

    def _deliver_kv(self, site: Site, outputs: list[EngineOutput], saved_kv: dict[str, Any]) -> None:
        if self._is_up(site):
            self.dispatcher.receive(site.replica.id, outputs, None, saved_kv)

    def _send_steps(self, site: Site) -> None:
        """Run the steps that a replica can send now, and schedule the arrival of their outputs."""
        arrival_time = self.now + site.one_way_seconds
        for pending in site.executor.next_steps():
            if site.pool and pending.role == "drafter":
                self.at(arrival_time, partial(self._ask_pool, site.pool, site, pending))
            else:
                output = site.run_step(pending, arrival_time)
                self.at(site.clock.now + site.one_way_seconds, partial(self._finish, site, pending, output))

        deadline = site.executor.deadline
        if deadline is not None:
            self.at(deadline, partial(self._on_deadline, site, deadline))

    def _on_deadline(self, site: Site, deadline: float) -> None:
        if self._is_up(site) and site.executor.deadline == deadline:
            self._send_steps(site)

    def _finish(self, site: Site, pending: PendingStep, output: Any) -> None:
        if not self._is_up(site):
            return
        site.executor.complete(pending, output)
        self._send_steps(site)
        if pending.role == "target" or not site.executor.in_flight["target"]:
            self._report(site)

    def _ask_pool(self, pool: PoolSite, site: Site, pending: PendingStep) -> None:
        if not pool.queue:
            pool.earliest_start = max(self.now, pool.clock.now)
        pool.queue.append((site, pending))
        self._run_pool(pool)

    def _run_pool(self, pool: PoolSite) -> None:
        """Run the steps that wait for a pool actor as one batch, once the actor is free and has waited for more."""
        if not pool.queue:
            return
        clients = [str(site.replica.id) for site, _ in pool.queue]
        start_time = pool.earliest_start + pool.gathering.patience(clients)
        if self.now < start_time:
            self.at(start_time, partial(self._run_pool, pool))
            return

        batch = pool.queue
        pool.queue = []
        pool.clock.now = self.now
        outputs = pool.worker.draft([(str(site.replica.id), pending.message) for site, pending in batch])
        pool.gathering.note_batch(clients, pool.clock.now - self.now)
        for (site, pending), output in zip(batch, outputs, strict=True):
            self.at(pool.clock.now + site.one_way_seconds, partial(self._finish, site, pending, output))
