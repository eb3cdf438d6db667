import asyncio
from random import Random
from unittest.mock import AsyncMock, Mock

from rayspec.actors.replica.coordinator import Coordinator
from rayspec.config.settings import build_config
from rayspec.protocol import encode
from rayspec.scheduler.limits import Limits
from tests.scheduler.test_scheduler import request
from tests.support.fake_models import executor_for, fake_workers


def test_a_colocated_draft_error_under_a_reward_names_the_requests_of_its_step(monkeypatch):
    """Or a request that causes it would have the replica rebuilt without end."""
    executor = executor_for(Limits(64, 100, 100), length=3)
    workers = fake_workers(executor, Random(0))
    workers.drafter.drafter.runner.draft = lambda _: 1 / 0

    async def receive(role, calls, seconds):
        return calls[0]

    group = Mock(send=lambda role, step: [workers.target.step(step)], receive=receive)
    monkeypatch.setattr("rayspec.actors.replica.coordinator.WorkerGroup", lambda *_: group)

    async def run():
        coordinator = Coordinator(build_config({"reward": {"model": "target"}}), Mock(), Mock(), None, 0, "", None)
        coordinator._executor, coordinator._sent["target"] = executor, asyncio.Queue()
        executor.deliver = coordinator._deliver
        coordinator._admit([request("a")])
        await asyncio.wait_for(coordinator._receive("target"), 30)
        return coordinator._failure

    assert asyncio.run(run()).running == ["a"]


def test_a_kv_fetch_holds_up_no_abort_and_no_other_request(monkeypatch):
    monkeypatch.setattr("rayspec.actors.replica.coordinator.WorkerGroup", Mock())

    async def run():
        arrived = asyncio.Event()
        coordinator = Coordinator(build_config(), Mock(), Mock(), None, 0, "", None)
        coordinator._executor = executor_for(Limits(64, 100, 100), length=3)
        coordinator._executor.deliver = Mock()

        async def fetch(*_):
            return await arrived.wait()

        connector = coordinator._connector = Mock(fetch=AsyncMock(side_effect=fetch))
        admitted = coordinator._executor.scheduler.requests
        starts = encode([request(name) for name in ("aborted", "moved", "running")])
        async with asyncio.timeout(30):
            await coordinator.command("", [], [], starts, {"aborted": ["kv"], "moved": ["kv"]})
            assert list(admitted) == ["running"]
            await coordinator.command("", ["aborted", "running"], [], encode([]), {})
            assert list(admitted) == []
            arrived.set()
            await asyncio.gather(*coordinator._tasks._running)
        assert list(admitted) == ["moved"]
        connector.discard.assert_called_once_with("aborted")

    asyncio.run(run())
