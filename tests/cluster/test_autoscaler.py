"""An engine scales from and to zero, and Ray's own autoscaler adds and removes the nodes."""

import pytest

from tests.support.head import started_head

PROGRAM = """
import asyncio, sys, ray
from rayspec import Engine, SamplingParams
from rayspec.actors.router.actor import Router
from tests.support.waiting import eventually

def workers():
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]

bounds = {"min_replicas": 0, "max_replicas": 2, "work_per_replica": 1000, "up_seconds": 0, "down_seconds": 2}
target, params = {"model": sys.argv[1], "device": "cpu"}, SamplingParams(seed=1, max_tokens=200, ignore_eos=True)
with Engine(target, autoscaling=bounds, timeouts={"placement": 120}, scheduler={"max_running": 1}) as engine:
    first = engine.generate("the", params)[0].token_ids
    eventually(lambda: not (engine.replicas() or workers()), 120)
    assert engine._connection.ask(Router.status).state == "idle"
    assert engine.generate("the", params)[0].token_ids == first

    async def load():
        backlog = asyncio.create_task(engine.agenerate(["the"] * 5000, params))
        await asyncio.to_thread(eventually, lambda: [bool(e.requests) for e in engine.replicas()] == [True] * 2, 120)
        backlog.cancel()

    asyncio.run(load())
    print(len(workers()), {node["NodeManagerAddress"] for node in workers()})
"""


@pytest.mark.slow
def test_nodes_come_with_the_work_and_go_with_it(models):
    worker = {"resources": {"CPU": 1, "object_store_memory": 100 << 20}, "labels": {"ray.io/node-group": "cpu"}}
    with started_head(worker | {"max_workers": 2}) as head:
        assert head.python(PROGRAM, models.target) == "2 {'127.0.0.1'}"
