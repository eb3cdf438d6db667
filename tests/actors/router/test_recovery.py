"""Real actors are killed and paused, by the ids that they give, and every stream stays what it would have been."""

import asyncio
import contextlib
import json
import shutil
import time
from random import Random

import psutil
import pytest
import ray

from rayspec import ConfigError, Engine, EngineError, ModelError, SamplingParams
from rayspec.actors.router.actor import Router
from rayspec.frontend.outputs import join
from rayspec.tools.soak.faults import Fault, inject
from tests.support import tiny
from tests.support.rig import Rig, answer
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

PROMPTS = ["the quick brown fox " * 9, "naïve café, 你好", "def fib(n):", "1, 2, 3"]
PARAMS = [
    SamplingParams(seed=1, max_tokens=250, ignore_eos=True, logprobs=1, prompt_logprobs=0),
    SamplingParams(
        seed=2, max_tokens=250, ignore_eos=True, temperature=2, stop=["e" * 30, " t" * 9], frequency_penalty=0.3
    ),
    SamplingParams(seed=3, structured_outputs={"regex": "([a-f]{3},你好 ){25}"}),
    SamplingParams(seed=4, max_tokens=250, ignore_eos=True, temperature=0),
]
SETTINGS = {"timeouts": {"stall": 4}, "scheduler": {"prompt_chunk": 2}, "progress": False}


def disturbed(engine, action, when):
    """The answers, with `action` done in the prompt or in mid-stream."""

    async def run():
        pieces = [[] for _ in PROMPTS]

        async def read(index):
            async for piece in engine.astream(PROMPTS[index], PARAMS[index]):
                pieces[index].append(piece)

        tasks = [asyncio.create_task(read(index)) for index in range(len(PROMPTS))]
        while len(engine._connection._client._open) < len(PROMPTS):
            await asyncio.sleep(0)
        while when == "stream" and not pieces[0]:
            await asyncio.sleep(0.001)
        await asyncio.to_thread(action)
        await asyncio.gather(*tasks)
        return [join(each) for each in pieces]

    return asyncio.run(run())


def whole(engine):
    with contextlib.suppress(EngineError):  # the router is restarting
        return all(each.state == "up" for each in engine.replicas())


def survive(engine, expected, fault, when):
    hit = []
    outputs = disturbed(engine, lambda: hit.append(inject(engine, fault, Random(0))), when)
    assert [answer(each) for each in outputs] == expected
    assert any(each.stats.replays for each in outputs) == (fault.victim != "drafter")
    eventually(lambda: not (hit[0] and hit[0].is_running()) and whole(engine), 90)


@pytest.fixture(scope="module")
def plain(models):
    return [answer(each) for each in Rig(models.target).generate(PROMPTS, PARAMS)]


def test_one_replica_with_two_ranks_and_overlap(models, caplog):
    caplog.set_level("INFO", "rayspec")
    target = {"model": models.target, "tensor_parallel": 2}
    speculation = {"policy": "constant", "overlap": "batches"}
    with Engine(target, models.good, speculation=speculation, **SETTINGS) as engine:
        expected = [answer(each) for each in engine.generate(PROMPTS, PARAMS)]
        for action in "killed", "paused":
            survive(engine, expected, Fault("drafter", action), "stream")
            assert engine.generate(PROMPTS[3], PARAMS[3])[0].stats.accepted_tokens > 20
        survive(engine, expected, Fault("rank", "killed"), "prompt")
        survive(engine, expected, Fault("rank", "paused"), "stream")
        assert engine.replicas()[0].restarts == 2
    lines = "decodes without its drafter", "drafts again", "Replica 0 failed", "Replica 0 is up again"
    assert [caplog.text.count(each) for each in lines] == [2] * 4


def test_two_replicas(models, plain):
    with Engine(
        models.target, models.good, replicas=2, speculation={"policy": "constant", "length": 1}, **SETTINGS
    ) as engine:
        survive(engine, plain, Fault("coordinator", "killed"), "stream")
        survive(engine, plain, Fault("coordinator", "paused"), "prompt")
        survive(engine, plain, Fault("replica", "drained"), "stream")
        engine.remove_replica()
        with pytest.raises(ConfigError, match="last replica"):
            engine.remove_replica()
    eventually(lambda: ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"])


def worker_ids(engine):
    groups = ray.get([each.workers.remote() for each in engine._connection.ask(Router.coordinators).values()])
    return ray.get([each.pid.remote() for ranks, drafter in groups for each in (*ranks, drafter) if each])


def test_streams_and_replicas_outlive_the_router(models, plain):
    with Engine(models.target, {"model": models.good, "placement": "pool"}, replicas=2, **SETTINGS) as engine:
        workers = worker_ids(engine)
        generated = 0
        for action, when in ("killed", "stream"), ("killed", "prompt"), ("paused", "stream"):
            survive(engine, plain, Fault("router", action), when)
            before = generated
            generated = engine._connection.ask(Router.status).totals.generated_tokens
            assert generated - before >= sum(len(tokens) for tokens, *_ in plain)

        router = psutil.Process(engine._connection.ask(Router.pid))  # with no request, nothing restarts it
        router.suspend()
        time.sleep(2 * SETTINGS["timeouts"]["stall"])
        router.resume()
        assert [answer(each) for each in engine.generate(PROMPTS, PARAMS)] == plain
        assert worker_ids(engine) == workers and [each.restarts for each in engine.replicas()] == [0, 0]
    eventually(lambda: ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"])


def test_replicas_end_once_their_router_is_dead_for_good(models):
    with Engine(models.target, {"model": models.good, "placement": "pool"}, **SETTINGS) as engine:
        workers = [*map(psutil.Process, worker_ids(engine))]
        with pytest.raises(EngineError, match="has been shut down"):
            disturbed(engine, lambda: ray.kill(engine._connection.handle.actor), "stream")
        eventually(lambda: not any(each.is_running() for each in workers), 60)


def test_a_late_or_dead_actor_of_the_pool_costs_only_speed(models, plain):
    draft = {"model": models.good, "replicas": 2}
    constant = {"policy": "constant"}
    with Engine(models.target, draft, replicas=2, speculation=constant, **SETTINGS | {"timeouts": {}}) as engine:
        assert len(set(worker_ids(engine))) == 4
        hit = []  # with the default time limits, the paused actor is not replaced meanwhile
        outputs = disturbed(engine, lambda: hit.append(inject(engine, Fault("drafter", "paused"), Random(0))), "stream")
        assert [answer(each) for each in outputs] == plain and hit[0].status() == psutil.STATUS_STOPPED
        hit[0].kill()
        eventually(lambda: spread(engine), 90)
        survive(engine, plain, Fault("drafter", "killed"), "stream")
        eventually(lambda: spread(engine), 90)
        assert all(each.stats.accepted_tokens > 20 for each in engine.generate([PROMPTS[3]] * 2, PARAMS[3]))


def spread(engine):
    with contextlib.suppress(ray.exceptions.RayError):
        return len(set(worker_ids(engine))) == 4 and whole(engine)


@pytest.mark.parametrize("layout", [{"prefill_replicas": 1, "replicas": 2}, {"target.tensor_parallel": 2}])
def test_paused_requests_are_swapped_to_host_memory_and_their_answers_stay(models, layout):
    prompts = [[10 + number] * 30 for number in range(24)]
    params = SamplingParams(seed=1, max_tokens=90, ignore_eos=True, logprobs=1)
    settings = {"target.kv_cache_tokens": 256, "scheduler.swap_space": 0.01, "routing.head_start": 8} | layout
    with Engine(models.target, "ngram", scheduler={"max_running": 2}, progress=False, **settings) as engine:
        alone = [answer(engine.generate(prompt, params)[0]) for prompt in prompts]
        outputs = engine.generate(prompts, params)
        status = engine._connection.ask(Router.status)
        assert [answer(each) for each in outputs] == alone
        assert status.totals.peak_swap_bytes > 0 == status.swap_bytes == status.replays


def test_a_replica_that_cannot_start_or_has_other_weights_says_why_and_comes_back_when_it_can(tmp_path):
    model = tiny.save(tiny.model(), tmp_path)
    weights = tmp_path / "model.safetensors"
    trace = tmp_path / "trace"
    other = tiny.save(tiny.model(seed=1), tmp_path / "other")
    repeating = [5, 6, 7] * 9
    settings = {"timeouts": {"recovery": 3}, "speculation": {"policy": "constant"}, "trace": trace, "progress": False}
    with Engine(model, **settings) as engine:
        before = engine.generate([repeating], PARAMS[3])[0]
        weights.rename(tmp_path / "away")
        inject(engine, Fault("rank", "killed"), Random(0))
        eventually(lambda: "has no model.safetensors" in (engine.replicas()[0].error or ""), 60)
        with pytest.raises(EngineError, match=r"No replica could take this request for 3 s.* has no model.safetensors"):
            engine.generate("the")

        shutil.copy(f"{other}/model.safetensors", weights)
        with pytest.raises(ModelError, match="differs from the engine's earlier replicas in the target's weights"):
            engine.add_replica()
        eventually(lambda: "differs from" in (engine.replicas()[0].error or ""), 60)

        (tmp_path / "away").replace(weights)
        eventually(lambda: whole(engine), 90)
        after = engine.generate([repeating], PARAMS[3])[0]
        assert (after.token_ids, after.fingerprint) == (before.token_ids, before.fingerprint)
        drafted = engine._connection.ask(Router.status).totals.drafted_tokens
        assert drafted == before.stats.drafted_tokens + after.stats.drafted_tokens > after.stats.drafted_tokens
    steps = [each["name"] for each in json.loads(trace.read_text())["traceEvents"]]
    assert (steps.count("prompt"), steps.count("verify")) == (2, before.stats.rounds + after.stats.rounds)


def test_autoscaling_follows_the_predicted_work(models, plain):
    bounds = {"max_replicas": 2, "work_per_replica": 300, "up_seconds": 0, "down_seconds": 1}
    with Engine(models.target, autoscaling=bounds, scheduler={"max_running": 1}, progress=False) as engine:

        async def load():
            backlog = asyncio.create_task(engine.agenerate(PROMPTS[3:] * 2000, PARAMS[3]))
            await asyncio.to_thread(eventually, lambda: [each.state for each in engine.replicas()] == ["up", "up"], 90)
            await asyncio.to_thread(eventually, lambda: all(each.requests for each in engine.replicas()))
            outputs = await engine.agenerate(PROMPTS, [each.model_copy(update={"priority": -1}) for each in PARAMS])
            backlog.cancel()
            return outputs

        assert [answer(each) for each in asyncio.run(load())] == plain
        eventually(lambda: len(engine.replicas()) == 1)
