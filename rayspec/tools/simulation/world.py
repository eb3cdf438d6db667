"""A virtual clock that drives the real dispatcher and each replica's real scheduler and workers."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rayspec.protocol import EngineOutput, EngineRequest
from rayspec.router.dispatcher import Dispatcher, Predictor
from rayspec.router.placement import Routing
from rayspec.router.replica import Replica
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
    could_begin: float = 0.0  # the earliest start of the next batch, before any wait for more steps


@dataclass(slots=True, eq=False)
class Site:
    """One simulated replica, from its start until it is lost: its executor, its workers and their clock."""

    replica: Replica
    executor: Executor
    workers: LocalWorkers
    clock: DeviceClock  # that of its workers
    overhead: float  # of a step, there and back
    connector: TimedConnector
    pool: PoolSite | None = None
    free_at: list[float] = field(default_factory=lambda: [0.0, 0.0])  # the target's device, and a dedicated drafter's
    commands: int = 0  # that it has carried out

    @property
    def dedicated(self) -> bool:
        return self.workers.drafter is not self.workers.target


class World:
    """A discrete-event simulation of the router and its replicas. `listener` gets every output."""

    def __init__(self, routing: Routing, predictor: Predictor, listener: Callable[[EngineOutput], None]) -> None:
        self.now = 0.0
        self.dispatcher = Dispatcher(routing, predictor, self.clock)
        self.sites: dict[int, Site] = {}
        self._listener = listener
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def clock(self) -> float:
        return self.now

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (max(time, self.now), next(self._order), action))

    def submit(self, time: float, request: EngineRequest) -> None:
        self.at(time, lambda: self.dispatcher.add(request))

    def open(self, site: Site) -> None:
        self.sites[site.replica.id] = site
        self.dispatcher.replica_up(site.replica, site.executor.scheduler.admission.room())

    def run(self) -> None:
        """Run until nothing is left to happen."""
        while self._agenda:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
            self._run_commands()
            for output in self.dispatcher.take_outputs():
                self._listener(output)

    def _is_up(self, site: Site) -> bool:
        """False once the replica is lost or rebuilt. Its events that are still on the agenda then do nothing."""
        return self.sites.get(site.replica.id) is site

    def _run_commands(self) -> None:
        for replica_id, commands in self.dispatcher.take_commands().items():
            site = self.sites[replica_id]
            site.commands += 1
            for attempt in commands.stops:
                site.executor.scheduler.abort(attempt)
            site.executor.scheduler.give_back(commands.give_back)
            for request in commands.starts:
                site.connector.fetch(request.id, commands.saved_kv.get(request.id))
                site.executor.add(request)
            self._advance(site)
            if not site.executor.in_flight["target"]:
                self.at(self.now, partial(self._report, site))

    def _report(self, site: Site) -> None:
        """Send a replica's outputs and its room to the router. KV that it passes on takes time to arrive."""
        if self._is_up(site):
            scheduler, (saved, seconds) = site.executor.scheduler, site.connector.take_sent()
            outputs, room = scheduler.outputs.take(), scheduler.admission.room()
            room.commands = site.commands
            late = [each for each in outputs if each.request_id in saved]
            self.dispatcher.receive(site.replica.id, [each for each in outputs if each.request_id not in saved], room)
            if late:
                self.at(self.now + seconds, partial(self._deliver, site, late, saved))

    def _deliver(self, site: Site, outputs: list[EngineOutput], saved: dict[str, Any]) -> None:
        if self._is_up(site):
            self.dispatcher.receive(site.replica.id, outputs, None, saved)

    def _advance(self, site: Site) -> None:
        """Run the steps that a replica can send now, and schedule the arrival of their outputs."""
        for pending in site.executor.next_steps():
            if site.pool and pending.role == "drafter":
                self.at(self.now + site.overhead / 2, partial(self._ask_pool, site.pool, site, pending))
                continue
            device = int(site.dedicated and pending.role == "drafter")
            site.clock.now = max(self.now + site.overhead / 2, site.free_at[device])
            site.clock.now += 0.0 if device else site.connector.take_seconds()
            output, site.free_at[device] = site.workers.run(pending), site.clock.now
            self.at(site.clock.now + site.overhead / 2, partial(self._finish, site, pending, output))
        if (deadline := site.executor.deadline) is not None:
            self.at(deadline, partial(self._wake, site, deadline))

    def _wake(self, site: Site, deadline: float) -> None:
        if self._is_up(site) and site.executor.deadline == deadline:
            self._advance(site)

    def _finish(self, site: Site, pending: PendingStep, output: Any) -> None:
        if self._is_up(site):
            site.executor.complete(pending, output)
            self._advance(site)
            if pending.role == "target" or not site.executor.in_flight["target"]:
                self._report(site)

    def _ask_pool(self, pool: PoolSite, site: Site, pending: PendingStep) -> None:
        pool.could_begin = pool.could_begin if pool.queue else max(self.now, pool.clock.now)
        pool.queue.append((site, pending))
        self._run_pool(pool)

    def _run_pool(self, pool: PoolSite) -> None:
        """Run all the steps that wait for a draft actor as one, once it is free and has waited for more."""
        clients = [str(site.replica.id) for site, _ in pool.queue]
        if clients and self.now < (begin := pool.could_begin + pool.gathering.patience(clients)):
            self.at(begin, partial(self._run_pool, pool))
        elif clients:
            waiting, pool.queue, pool.clock.now = pool.queue, [], self.now
            outputs = pool.worker.draft([(str(site.replica.id), pending.message) for site, pending in waiting])
            pool.gathering.note_batch(clients, pool.clock.now - self.now)
            for (site, pending), output in zip(waiting, outputs, strict=True):
                self.at(pool.clock.now + site.overhead / 2, partial(self._finish, site, pending, output))
