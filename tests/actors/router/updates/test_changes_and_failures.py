"""Weight updates, pauses and adapters while a client is suspended, or an actor crashes."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from random import Random

import psutil
import pytest
import ray

from rayspec import Engine, EngineError
from rayspec.actors.router.actor import Router
from rayspec.actors.router.messages import WeightUpdate
from rayspec.cluster.calls import remote, result
from rayspec.tools.soak.faults import Fault, inject
from tests.actors.router.test_recovery import whole
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.changes import (
    LONG,
    MEDIUM,
    PARAMS,
    PROMPT,
    SETTINGS,
    ask,
    holds_requests,
    in_the_next_load,
    keeps_files,
    streaming,
)
from tests.support.rig import answer
from tests.support.suspension import in_router, suspended_client
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["update", "adapter"])
def test_an_answer_whose_weights_were_replaced_while_its_client_was_suspended_is_aborted(
    engine, folders, tmp_path, change
):
    engine.add_lora("a", save_adapter(folders[0], tmp_path / "first", seed=1))
    with streaming(engine, LONG.model_copy(update={"lora": "a"})) as (pieces, future):
        with suspended_client(engine, seconds=68):
            if change == "update":
                engine.update_weights(folders[1])
            else:
                engine.add_lora("a", save_adapter(folders[0], tmp_path / "second", seed=2))
        output = future.result(60)
    engine.remove_lora("a")
    assert output.finish_reason == "abort"
    assert output.weights_spans == [(0, len(output.token_ids))]
    assert output.fingerprint == pieces[0].fingerprint


@pytest.mark.slow
def test_a_kept_answer_goes_on_although_its_client_was_suspended_during_the_updates(engine, folders):
    with streaming(engine) as (pieces, future):
        with suspended_client(engine, seconds=68):
            for folder in folders[1:]:
                engine.pause("keep")
                engine.update_weights(folder)
                engine.resume()
        eventually(lambda: future.done() or pieces[-1].weights_version == 2)
        assert not future.done()


@pytest.mark.slow
def test_a_crash_at_any_point_leaves_one_version_and_a_rebuilt_replica_needs_no_folder(folders, answers, tmp_path):
    adapter = save_adapter(folders[0], tmp_path / "adapter")
    with Engine(folders[0], replicas=2, lora={"a": adapter}, **SETTINGS) as engine:

        def everywhere(**changes):
            eventually(lambda: whole(engine), 120)
            outputs = engine.generate([PROMPT] * 8, PARAMS.model_copy(update=changes))
            ((found, version),) = {(str(answer(each)), each.weights_version) for each in outputs}
            return found, version

        in_the_next_load(engine._connection.ask(Router.workers)[0][0], lambda: os._exit(1))
        engine.update_weights(copy := shutil.copytree(folders[1], tmp_path / "copy"))
        shutil.rmtree(copy), shutil.rmtree(adapter)
        assert everywhere() == (str(answers[1]), 1) and sum(each.restarts for each in engine.replicas()) == 1
        adapted = everywhere(lora="a")

        router = engine._connection.ask(Router.pid)
        in_the_next_load(engine._connection.ask(Router.workers)[0][0], lambda: os.kill(router, signal.SIGKILL))
        assert engine.update_weights(folders[2]) == 2
        assert everywhere() == (str(answers[2]), 2) and engine._connection.ask(Router.pid) != router

        engine.remove_replica()
        in_the_next_load(engine._connection.ask(Router.workers)[0][0], lambda: os._exit(1))
        assert engine.update_weights(folders[1], version=1) == 1
        assert everywhere(lora="a") == adapted

        engine.sleep()
        for victim in "rank", "router":
            inject(engine, Fault(victim, "killed"), Random(0))
        engine.wake()
        engine.add_replica()
        assert everywhere(lora="a") == adapted


@pytest.mark.slow
def test_a_restart_of_the_router_cuts_no_wait_short_and_costs_no_kept_answer_its_adapter(folders, tmp_path):
    first, second = (save_adapter(folders[0], tmp_path / str(seed), seed) for seed in (1, 2))
    with Engine(folders[0], lora={"a": first}, **SETTINGS) as engine, ThreadPoolExecutor(1) as thread:
        for change in engine.pause, lambda: engine.update_weights(folders[1]):
            router = engine._connection.ask(Router.pid)
            rank = psutil.Process(ray.get(engine._connection.ask(Router.workers)[0][0].pid.remote()))
            with streaming(engine, MEDIUM) as (_, future):
                rank.suspend()  # so that the answer cannot end before the crash
                try:
                    changed = thread.submit(change)
                    eventually(lambda: holds_requests(engine))
                    os.kill(router, signal.SIGKILL)
                finally:
                    rank.resume()
                changed.result(120)
                assert future.result(10).weights_spans == [(0, 1500)]

        with streaming(engine, LONG.model_copy(update={"lora": "a"})) as (pieces, future):
            engine.pause("keep")
            inject(engine, Fault("router", "killed"), Random(0))
            engine.add_lora("a", second)
            count = len(pieces)
            engine.resume()
            eventually(lambda: future.done() or len(pieces) > count + 3)
            assert not future.done() and len({each.fingerprint for each in pieces}) == 1


@pytest.mark.slow
def test_an_update_after_a_restart_of_the_router_waits_for_the_answer_of_a_late_client(folders):
    with Engine(folders[0], **SETTINGS) as engine, ThreadPoolExecutor(1) as thread:
        router = engine._connection.ask(Router.pid)
        rank = psutil.Process(ray.get(engine._connection.ask(Router.workers)[0][0].pid.remote()))
        with streaming(engine, MEDIUM) as (_, future):
            with engine._connection._client._changed:  # without which the client cannot send its requests again
                rank.suspend()
                os.kill(router, signal.SIGKILL)
                rank.resume()
                engine._connection.controls.adapters()  # which returns once the router is up again
                changed = thread.submit(engine.update_weights, folders[1])
                wait([changed], 3)
            assert (changed.result(120), future.result(60).weights_spans) == (1, [(0, 1500)])


@pytest.mark.slow
def test_the_answer_of_a_client_that_is_too_late_for_that_update_is_aborted(folders):
    with Engine(folders[0], **SETTINGS) as engine, streaming(engine) as (_, future):
        with engine._connection._client._changed:
            os.kill(engine._connection.ask(Router.pid), signal.SIGKILL)
            assert engine.update_weights(folders[1]) == 1
        output = future.result(60)
    assert output.finish_reason == "abort"
    assert output.weights_spans == [(0, len(output.token_ids))]


@pytest.mark.slow
def test_a_change_whose_answer_a_crash_of_the_router_has_lost_succeeds_once(folders, tmp_path):
    def crash_after_the_next_change(router):
        in_turn = router._updates._in_turn

        async def crash(change):
            await in_turn(change)
            os._exit(1)

        router._updates._in_turn = crash

    with Engine(folders[0], lora={"a": save_adapter(folders[0], tmp_path)}, **SETTINGS) as engine:
        in_router(engine, crash_after_the_next_change)
        engine.remove_lora("a")
        assert engine._connection.controls.adapters() == {}
        in_router(engine, crash_after_the_next_change)
        assert engine.update_weights(folders[1]) == 1


@pytest.mark.slow
def test_a_replica_whose_dedicated_drafter_cannot_come_back_is_updated_without_it(folders, answers, tmp_path):
    draft = shutil.copytree(folders[1], tmp_path / "draft")
    with Engine(folders[0], {"model": draft, "placement": "dedicated"}, **SETTINGS) as engine:
        (draft / "model.safetensors").rename(tmp_path / "weights")
        inject(engine, Fault("drafter", "killed"), Random(0))
        eventually(lambda: "safetensors" in (engine.replicas()[0].error or ""), 120)
        engine.update_weights(folders[1])
        assert answer(ask(engine)) == answers[1] and not engine.replicas()[0].restarts
        (tmp_path / "weights").rename(draft / "model.safetensors")
        eventually(lambda: whole(engine), 120)
        assert ask(engine, cache_salt="no history").stats.acceptance > 0.7


@pytest.mark.slow
def test_weights_that_no_replica_can_load_are_taken_back(folders, answers, tmp_path):
    with Engine(folders[0], **SETTINGS) as engine:
        engine.update_weights(folders[1])
        tiny.model(intermediate_size=50).save_pretrained(tmp_path)
        files = engine._connection.handle.store.put("x", lambda _: [tmp_path / "model.safetensors"])
        update = WeightUpdate("past the checks", "target", files, is_whole=True, version=None)
        router = engine._connection.handle.actor
        with pytest.raises(EngineError, match=r"goes back to version 1\. .*has shape"):
            result(remote(router, Router.update_weights, update), 300, "updating")
        assert (answer(output := ask(engine)), output.weights_version) == (answers[1], 1) and keeps_files(engine, 1)
