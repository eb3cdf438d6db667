"""A coordinator, with the real scheduler and with fake workers in its own process."""

import asyncio
import math
from random import Random
from types import SimpleNamespace

from rayspec.actors.replica import step_loop
from rayspec.actors.replica.coordinator import Coordinator
from rayspec.actors.replica.messages import Command, ReplicaSetup
from rayspec.config.settings import build_config
from rayspec.protocol import decode_outputs, encode
from rayspec.scheduler.limits import Limits
from tests.scheduler.test_scheduler import request
from tests.support.fake_models import executor_for, fake_workers


class LocalGroup:
    """Stands in for a `WorkerGroup`. Without workers, no step ever ends."""

    replica_id = 0

    def __init__(self, workers=None, device="cpu", num_steps=math.inf):
        """After `num_steps` steps, no further step ends."""
        self.topology = SimpleNamespace(placement="colocated", target=SimpleNamespace(device=device))
        self._workers = workers
        self._steps_left = num_steps

    def send(self, role, step):
        return [step]

    async def receive(self, role, calls, seconds):
        if self._workers is None or self._steps_left == 0:
            await asyncio.Event().wait()
        self._steps_left -= 1
        for _ in range(20):  # A waiting poll gets its turn between two steps.
            await asyncio.sleep(0)
        return self._workers.target.step(calls[0])


class SlowConnector:
    """Stands in for a `WorkerConnector` whose fetches end only when the test lets them."""

    def __init__(self):
        self.has_arrived = asyncio.Event()
        self.discarded = []

    async def fetch(self, request_id, parts, seconds):
        return await self.has_arrived.wait()

    def discard(self, request_id):
        self.discarded.append(request_id)

    def take_copies(self):
        return []

    def take_sent(self):
        return {}


def running_coordinator(settings, executor, group, connector):
    setup = ReplicaSetup(0, build_config(settings), topology=None, vocabulary=None, store=None, router_actor_id="")
    coordinator = Coordinator(setup, reservation=None)
    coordinator._group = group
    coordinator._connector = connector
    coordinator._run(executor)
    return coordinator


def command(starts=(), stops=(), saved_kv=None):
    saved_kv = saved_kv or {}
    requests = [request(name) for name in starts]
    for started in requests:
        if started.id in saved_kv:
            started.kv_source = "an earlier attempt"
    return Command(list(stops), [], encode(requests), saved_kv)


def test_a_colocated_draft_error_under_a_reward_names_the_requests_of_its_step():
    """Otherwise a request that causes the error would have the replica rebuilt without end."""
    executor = executor_for(Limits(64, 100, 100), length=3)
    workers = fake_workers(executor, Random(0))
    workers.drafter.drafter.runner.draft = lambda _: 1 / 0

    async def poll_until_failure():
        settings = {"reward": {"model": "target"}}
        coordinator = running_coordinator(settings, executor, LocalGroup(workers), SlowConnector())
        async with asyncio.timeout(30):
            await coordinator.command("", command(starts=["a"]))
            while True:
                poll = await coordinator.poll("")
                if poll.failure:
                    return poll.failure

    assert asyncio.run(poll_until_failure()).request_ids == ["a"]


def test_a_kv_fetch_holds_up_no_abort_and_no_other_request():
    executor = executor_for(Limits(64, 100, 100), length=3)
    admitted = executor.scheduler.requests

    async def run():
        connector = SlowConnector()
        coordinator = running_coordinator({}, executor, LocalGroup(), connector)
        saved_kv = {"aborted": ["kv"], "moved": ["kv"]}
        async with asyncio.timeout(30):
            await coordinator.command("", command(starts=["aborted", "moved", "running"], saved_kv=saved_kv))
            assert list(admitted) == ["running"]

            await coordinator.command("", command(stops=["aborted", "running"]))
            assert list(admitted) == []

            connector.has_arrived.set()
            while not admitted:
                await asyncio.sleep(0)
        assert list(admitted) == ["moved"]
        assert connector.discarded == ["aborted"]

    asyncio.run(run())


def streamed_pieces(device, num_steps=math.inf):
    """Return the number of tokens in each piece of one stream, up to its end or its last step."""
    executor = executor_for(Limits(64, 100, 100), length=0)
    group = LocalGroup(fake_workers(executor, Random(0)), device, num_steps)

    async def poll_pieces():
        coordinator = running_coordinator({}, executor, group, SlowConnector())
        sizes = []
        async with asyncio.timeout(30):
            await coordinator.command("", command(starts=["a"]))
            while executor.scheduler.requests and sum(sizes) < num_steps:
                poll = await coordinator.poll("")
                sizes += [len(output.token_ids) for output in decode_outputs(poll.outputs)]
        return sizes

    return asyncio.run(poll_pieces())


def test_only_a_cpu_replica_gathers_the_tokens_of_quick_rounds(monkeypatch):
    monkeypatch.setattr(step_loop, "_CPU_STREAM_REPORT_SECONDS", 600)
    monkeypatch.setattr("rayspec.actors.replica.coordinator.POLL_SECONDS", 600)
    assert streamed_pieces("cuda") == [1] * 8
    assert streamed_pieces("cpu") == [1, 7]


def test_gathered_tokens_do_not_wait_for_a_long_step(monkeypatch):
    monkeypatch.setattr("rayspec.actors.replica.coordinator.POLL_SECONDS", 600)
    assert sum(streamed_pieces("cpu", num_steps=5)) == 5
