"""Seeded schedules of faults over the real dispatcher and schedulers, on fake KV caches that check every read."""

import copy
import dataclasses
from collections import Counter, defaultdict
from functools import partial
from random import Random

import pytest

from rayspec.protocol import NO_SLOTS
from rayspec.router.autoscaling import Autoscaler
from rayspec.router.dispatcher import Dispatcher
from rayspec.router.online_predictor import OnlinePredictor
from rayspec.router.policies import ROUTING_POLICIES
from rayspec.router.replica import Replica
from rayspec.router.settings import Routing
from rayspec.scheduler.engine_core import EngineCore
from rayspec.scheduler.limits import Limits
from rayspec.speculation.control.policies import POLICIES
from rayspec.tools.simulation.workers import DeviceClock
from rayspec.tools.simulation.world import PoolSite, Site, World
from tests.scheduler.test_properties import check_answer, random_requests
from tests.support.fake_models import (
    PLAIN,
    FakeConnector,
    FakePool,
    assert_all_free,
    executor_for,
    fake_drafter,
    fake_pool,
    fake_workers,
)

POISON = 1234  # the seed of a request that kills whatever verifies it


class PassingConnector(FakeConnector):
    """The simulator runs a step as soon as it is made, so copies need not wait."""

    def _later(self, copy):
        copy()

    def fetch(self, request_id, sent):
        if sent:
            self.saved[request_id] = sent[0]

    def take_seconds(self):
        return 0.0

    def take_sent(self):
        sent = self.sent
        self.sent = {}
        return sent, 0.01


class FaultyWorld(World):
    def __init__(self, random):
        self.random = random
        self.outputs = defaultdict(list)
        self.seen = Counter()
        self.connectors = []
        policy = random.choice(list(ROUTING_POLICIES))
        max_pause = random.choice([0.5, 10])
        routing = Routing(policy, max_replays=8, head_start=random.choice([0, 2, 10]), max_pause=max_pause)
        super().__init__(routing, OnlinePredictor(), lambda output: self.outputs[output.request_id].append(output))
        self.limits = Limits(
            random.randint(7, 20),
            110,
            110,
            random.choice([1, 3, 8]),
            random.choice([16, 64]),
            proposer=PLAIN,
            predictor=random.choice([None, "target", "draft"]),
            max_pause=max_pause,
            swap_blocks=random.choice([0, 30]),
        )
        hybrid_blocks = random.choice(
            [{}, {}, {"hybrid_blocks": 16, "window": 9}, {"hybrid_blocks": 4, "state_blocks": 1}]
        )
        self.limits = dataclasses.replace(self.limits, **hybrid_blocks)
        self.speculation = {
            "policy": random.choice(list(POLICIES)),
            "overlap": random.choice(["none", "none", "batches", "ahead"]),
        }
        self.prefill_replicas = random.choice([0, 0, 1])
        self.pool = None
        if random.random() < 0.3:
            self.pool = PoolSite(fake_pool(self.limits, clock := DeviceClock(), random, 0.7), clock)

    def start(self, number):
        connector = PassingConnector()
        clock = DeviceClock()
        placement = "pool" if self.pool else None
        executor = executor_for(self.limits, self.clock, placement, connector=connector, **self.speculation)
        workers = fake_workers(executor, self.random, 0.7, clock)
        connector.target = workers.target.target
        self.connectors.append(connector)
        workers.target.target.predict = self.limits.predictor and (lambda _: self.random.uniform(0, 50))
        replica = Replica(number, 999, self.limits.max_running, number < self.prefill_replicas)
        site = Site(replica, EngineCore(executor), workers, clock, 0.001, connector, self.pool)
        self.attach(site)
        self.open(site)

    def attach(self, site):
        """As the pool's actor does, forget the replica's earlier life."""
        if self.pool:
            self.pool.worker.retain({str(number) for number in self.sites} - {str(site.replica.id)})
            site.workers.drafter = FakePool(self.pool.worker, str(site.replica.id))

    def _ask_pool(self, pool, site, pending):
        if self.sites.get(site.replica.id) is site:
            self.seen["shared"] += bool(pool.queue)
            super()._ask_pool(pool, site, pending)

    def fault(self, number, kind):
        if site := self.sites.get(number):
            self.seen[kind] += bool(site.replica.requests)
            if kind == "drafter":
                site.executor.controller.drafter_up = False
                self.at(self.now + self.random.random(), partial(self.restore_drafter, site))
            else:
                self.lose(
                    site,
                    {"rank": list(site.replica.requests)[:2], "node": None, "drain": []}[kind],
                    hang=self.random.random() < 0.3,
                )

    def lose(self, site, running, hang=False):
        """A replica that hangs is silent for a while before the watchdog finds it."""
        number = site.replica.id
        noticed = self.now + hang
        site.target_free_at = site.drafter_free_at = float("inf")
        self.sites[number] = silent = copy.copy(site)
        silent.workers = None
        self.at(noticed, lambda: self.sites.get(number) is silent and self.notice(number, running))

    def notice(self, number, running):
        del self.sites[number]
        if self.pool:
            self.pool.queue = [each for each in self.pool.queue if each[0].replica.id != number]
        self.dispatcher.replica_lost(number, "Injected.", running)
        self.at(self.now + self.random.random(), partial(self.start, number))

    def restore_drafter(self, site):
        if site.executor.in_flight["drafter"] and self.sites.get(site.replica.id) is site:
            self.at(self.now + 0.01, partial(self.restore_drafter, site))
        elif site.workers and self.sites.get(site.replica.id) is site and not site.executor.controller.drafter_up:
            if site.pool:
                self.attach(site)
            elif site.has_dedicated_drafter:
                site.workers.drafter = fake_drafter(self.limits, site.clock, self.random, 0.7)
            site.executor.restart_drafter()

    def _run_commands(self):
        super()._run_commands()
        self.seen["given back"] += any(each.leaving for each in self.dispatcher.replicas.values())

    def _send_steps(self, site):
        if site.workers:
            super()._send_steps(site)

    def _report(self, site):
        if site.workers:
            super()._report(site)

    def _finish(self, site, pending, output):
        if self.sites.get(site.replica.id) is not site:
            return
        running = site.executor.request_ids(pending)
        seeds = [site.executor.scheduler.requests[each].source.sampling.seed for each in running]
        assert pending.role == "drafter" or not output.draft_error, output.draft_error
        if pending.role == "drafter" and not site.executor.controller.drafter_up:
            super()._finish(site, pending, None)
        elif pending.role == "target" and POISON in seeds:
            self.lose(site, self.random.choice([None, running]))
        else:
            super()._finish(site, pending, output)


def run_schedule(seed):
    world = FaultyWorld(random := Random(seed))
    replicas = world.prefill_replicas + random.randint(1, 3)
    requests = random_requests(random, 110)
    if poisoned := random.random() < 0.2:
        requests[0].sampling.seed = POISON
    for number in range(replicas):
        world.start(number)
    for request in requests:
        world.submit(time := random.random(), copy.deepcopy(request))
        if random.random() < 0.1:
            world.at(time + random.random(), partial(world.dispatcher.abort, request.id))
    for _ in range(random.randint(0, 5)):
        world.at(
            1.5 * random.random(),
            partial(world.fault, random.randrange(replicas), random.choice(["drafter", "rank", "node", "drain"])),
        )
    world.run()

    for request in requests:
        outputs = world.outputs[request.id]
        check_answer(request, outputs, world.seen)
        assert outputs[-1].finish_reason != "error" or (poisoned and request is requests[0]), (
            "an innocent request failed"
        )
    assert not (world.dispatcher.requests or world.dispatcher.work)
    for site in world.sites.values() if world.pool else ():
        site.workers.drafter.apply(site.executor.draft_mirror.update(NO_SLOTS))
    for site in world.sites.values():
        assert_all_free(site.executor, site.workers)
        assert not site.connector.saved, "host memory leaked"
    return world.seen + Counter(
        replayed=world.dispatcher.num_replays, imported=sum(each.loads for each in world.connectors)
    )


@pytest.mark.parametrize("schedules", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_request_ends_once_with_the_plain_answer_and_no_block_leaks(schedules):
    seen = sum(map(run_schedule, range(schedules)), Counter())
    for situation in (
        "drafter",
        "rank",
        "node",
        "drain",
        "replayed",
        "imported",
        "abort",
        "error",
        "preempted",
        "accepted",
        "shared",
        "given back",
    ):
        assert seen[situation] > schedules / 20, f"the schedules seldom reach {situation}"


def test_a_replay_that_forgets_the_delivered_tokens_is_caught(monkeypatch):
    replay = Dispatcher._replay

    def replay_from_the_start(dispatcher, request):
        request.source.output.clear()
        replay(dispatcher, request)

    monkeypatch.setattr(Dispatcher, "_replay", replay_from_the_start)
    with pytest.raises(AssertionError):
        [run_schedule(seed) for seed in range(50)]


def test_the_autoscaler_waits_for_a_lasting_need_and_keeps_its_bounds():
    scaler = Autoscaler(1, 3, 100, up_seconds=2, down_seconds=5)
    replicas = 1
    history = []
    for now, work in enumerate([900, 0, *[900] * 9, *[150] * 9, *[0] * 15]):
        history.append(replicas := replicas + scaler.step(now, work, replicas))
    assert history == [1] * 4 + [2] * 2 + [3] * 19 + [2] * 5 + [1] * 5


def test_the_autoscaler_leaves_zero_at_once_and_returns_when_there_is_no_work():
    scaler = Autoscaler(0, 3, 100, up_seconds=9, down_seconds=2)
    replicas = 0
    history = []
    for now, work in enumerate([0, *[1] * 5, *[0] * 5]):
        history.append(replicas := replicas + scaler.step(now, work, replicas))
    assert history == [0] + [1] * 7 + [0] * 3
