"""Weight updates, pauses, sleep and adapters on real actors, against engines that start from those weights."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayspec import ConfigError, Engine, EngineError, ModelError, RequestError
from rayspec.actors.router.actor import Router
from rayspec.frontend.outputs import gather
from tests.support.adapters import peft_logits, save_adapter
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
    model,
    streaming,
)
from tests.support.rig import answer
from tests.support.suspension import in_router
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("cluster")


def test_an_update_gives_the_new_weights_answers_and_nothing_of_the_old_cache(engine, folders, answers):
    first = ask(engine)
    assert (first.fingerprint, ask(engine).stats.cached_tokens) == (engine._connection.handle.fingerprint, 48)
    assert engine.update_weights(folders[1]) == 1
    second = ask(engine)
    assert engine.update_weights(model(2).named_parameters(), version=7) == 7
    third = ask(engine)
    assert [*map(answer, (first, second, third))] == answers and not second.stats.cached_tokens
    assert [(e.weights_version, e.weights_spans) for e in (first, second, third)] == [(v, [(v, 30)]) for v in (0, 1, 7)]
    assert len({each.fingerprint for each in (first, second, third)}) == 3
    assert keeps_files(engine, 2) and not engine.replicas()[0].restarts  # the target's file, and the drafter's


def test_a_drafters_update_changes_the_acceptance_and_no_answer(engine, folders):
    before = ask(engine)
    assert engine.update_weights(folders[1], model="draft") == 1
    after = ask(engine, cache_salt="no history")
    assert (answer(after), after.fingerprint, after.weights_version) == (answer(before), before.fingerprint, 0)
    assert before.stats.acceptance > 0.7 > 0.2 > after.stats.acceptance


def test_a_wrong_update_changes_nothing(engine, answers):
    tensors = model(1).state_dict()
    with pytest.raises(ModelError, match=r"lm_head.weight has the shape \[330, 72\]"):
        engine.update_weights(tensors | {"lm_head.weight": tensors["lm_head.weight"][1:]})
    for wrong in {"model": "reward"}, {"version": -1}, {"version": True}:
        with pytest.raises(ConfigError):
            engine.update_weights(tensors, **wrong)
    assert (answer(output := ask(engine)), output.weights_version) == (answers[0], 0) and keeps_files(engine, 2)


def test_partial_updates_add_up_and_their_files_do_not(engine, answers):
    tensors = model(1).state_dict()
    for part in "layers.0", "layers.1", "layers.0", "layers.0", "norm.weight", "embed", "lm_head":
        engine.update_weights({name: each for name, each in tensors.items() if part in name})
    assert answer(ask(engine)) == answers[1] and keeps_files(engine, 6)


def test_kept_requests_go_on_with_the_new_weights_and_say_where(engine, folders):
    with streaming(engine) as (pieces, future):
        engine.pause("keep")
        engine.update_weights(folders[1])
        engine.resume()
        eventually(lambda: sum(len(each.token_ids) for each in pieces if each.weights_version) > 9)
        engine.pause("abort")
        output = future.result(60)
    (_, cut), _ = output.weights_spans
    assert (output.finish_reason, output.weights_version, output.stats.replays) == ("abort", 1, 0)
    assert output.fingerprint not in {each.fingerprint for each in pieces}
    rest = engine.generate([PROMPT + output.token_ids[:cut]], LONG.model_copy(update={"max_tokens": 9}))[0]
    engine.update_weights(folders[0])
    assert output.token_ids[cut:][:9] == rest.token_ids
    assert output.token_ids[:cut] == engine.generate([PROMPT], LONG.model_copy(update={"max_tokens": cut}))[0].token_ids


def test_without_a_pause_an_answer_has_one_version_and_a_later_request_waits_for_the_next(engine, folders, answers):
    with streaming(engine, MEDIUM) as (_, future), ThreadPoolExecutor(1) as thread:
        engine.update_weights(folders[1])
        assert future.result(60).weights_spans == [(0, 1500)]
        engine.pause()
        later = thread.submit(ask, engine)
        eventually(lambda: engine._connection.ask(Router.status).waiting)
        engine.update_weights(folders[2])
        assert not later.done() and engine._connection.ask(Router.status).state == "paused"
        engine.resume()
        assert answer(later.result(60)) == answers[2]


def test_a_sleeping_engine_refuses_requests_and_wakes_with_its_drafter_and_the_latest_weights(engine, folders, answers):
    engine.sleep()
    with pytest.raises(EngineError, match=r"asleep. Wake it first"):
        ask(engine)
    with pytest.raises(ConfigError, match="asleep"):
        engine.add_replica()
    for name in "target", "draft":
        engine.update_weights(folders[1], name)
    engine.wake()
    assert answer(output := ask(engine)) == answers[1] and output.stats.acceptance > 0.7


def test_a_request_that_comes_while_the_engine_falls_asleep_is_refused(engine):
    with ThreadPoolExecutor(2) as threads, streaming(engine):
        threads.submit(engine.sleep)
        eventually(lambda: holds_requests(engine))
        with pytest.raises(EngineError, match="asleep"):
            threads.submit(ask, engine).result(20)


def test_a_pause_waits_for_the_answers_that_a_drafters_update_has_taken_back(engine, folders):
    in_the_next_load(engine._connection.ask(Router.workers)[0][0], lambda: time.sleep(1))
    with ThreadPoolExecutor(1) as thread, streaming(engine, MEDIUM) as (_, future):
        thread.submit(engine.update_weights, folders[0], "draft")
        eventually(lambda: holds_requests(engine))
        engine.pause()
        assert future.result(10).finish_reason == "length"


def test_samples_have_consecutive_seeds_and_share_their_prefill(engine):
    outputs = engine.generate([PROMPT, PROMPT[1:]], [PARAMS.model_copy(update={"n": 3}), PARAMS])
    assert [(e.index, e.seed, e.stats.cached_tokens) for e in outputs] == [(0, 1, 0), (1, 2, 48), (2, 3, 48), (0, 1, 0)]
    assert [*map(answer, outputs[:3])] == [answer(ask(engine, seed=seed)) for seed in (1, 2, 3)]
    assert {each.index for each in engine.stream(PROMPT, PARAMS.model_copy(update={"n": 2}))} == {0, 1}


def test_adapters_come_and_go_while_a_request_runs_on_the_one_it_began_with(engine, folders, answers, tmp_path):
    first, second = (save_adapter(folders[0], tmp_path / str(seed), seed, 0.02) for seed in (1, 2))
    with pytest.raises(RequestError, match=r"lora: The engine has no adapter named 'sql.v1'"):
        ask(engine, lora="sql.v1")
    engine.add_lora("sql.v1", first)
    before = ask(engine, lora="sql.v1")
    theirs = peft_logits(folders[0], first, PROMPT + before.token_ids)[len(PROMPT) - 1 : -1].log_softmax(1)
    assert [e.logprob for e in before.logprobs] == pytest.approx(theirs[range(30), before.token_ids].tolist(), abs=0.05)
    with streaming(engine, LONG.model_copy(update={"lora": "sql.v1"})) as (pieces, _):
        engine.add_lora("sql.v1", second)
        after = ask(engine, lora="sql.v1")
        count = len(pieces)
        engine.pause("keep")
        engine.resume()
        eventually(lambda: len(pieces) > count + 3)
    assert {each.fingerprint for each in pieces} == {before.fingerprint} and answer(ask(engine)) == answers[0]
    assert len({before.fingerprint, after.fingerprint, ask(engine).fingerprint}) == 3 and not after.stats.cached_tokens
    engine.update_weights(folders[0])
    assert answer(ask(engine, lora="sql.v1")) == answer(after) != answer(before)
    engine.remove_lora("sql.v1")
    with pytest.raises(ConfigError, match="no adapter named"):
        engine.remove_lora("sql.v1")
    assert keeps_files(engine, 2)


def test_a_removed_adapter_is_freed_when_its_last_request_ends(engine, folders, tmp_path):
    engine.add_lora("a", save_adapter(folders[0], tmp_path))
    with streaming(engine, LONG.model_copy(update={"lora": "a"})):
        engine.remove_lora("a")
        assert in_router(engine, lambda router: len(router._state.committed.adapters)) == 1
    assert keeps_files(engine, 2)
    assert in_router(engine, lambda router: router._state.committed.adapters) == {}


def during_a_large_call(engine, control, **changes):
    """Return the answers of a call of which two requests run at a time, with `control` called at its first token."""
    params = PARAMS.model_copy(update={"max_tokens": 100, "n": 12} | changes)
    requests = engine._requests([PROMPT], params)

    async def run():
        pieces = []
        async for piece in engine._connection.apieces(requests, window=2):
            if not pieces:
                await asyncio.to_thread(control)
            pieces.append(piece)
        return gather(len(requests), pieces)

    return asyncio.run(asyncio.wait_for(run(), 60))


@pytest.mark.parametrize("control", ["pause", "sleep", "update", "replace", "remove"])
def test_a_large_call_finishes_on_the_weights_and_the_adapter_that_it_began_with(engine, folders, tmp_path, control):
    engine.add_lora("a", save_adapter(folders[0], tmp_path / "first", seed=1))
    second = save_adapter(folders[0], tmp_path / "second", seed=2)
    expected = ask(engine, lora="a").fingerprint
    controls = {
        "pause": engine.pause,
        "sleep": engine.sleep,
        "update": lambda: engine.update_weights(folders[1]),
        "replace": lambda: engine.add_lora("a", second),
        "remove": lambda: engine.remove_lora("a"),
    }
    outputs = during_a_large_call(engine, controls[control], lora="a")
    assert {(each.finish_reason, each.fingerprint) for each in outputs} == {("length", expected)}
    if control != "remove":
        engine.remove_lora("a")


def test_an_abort_ends_all_of_a_large_call(engine):
    outputs = during_a_large_call(engine, lambda: engine.pause("abort"), max_tokens=30_000)
    assert {each.finish_reason for each in outputs} == {"abort"}


@pytest.mark.slow
def test_waits_have_their_time_limit(folders):
    with Engine(folders[0], timeouts={"pause": 1}, **SETTINGS) as engine, streaming(engine) as (_, future):
        for change in engine.pause, engine.sleep, lambda: engine.update_weights(folders[1]):
            with pytest.raises(EngineError, match="1 requests have not finished in 1 s, and nothing was changed"):
                change()
        assert ask(engine).weights_version == 0 and keeps_files(engine, 0)
        engine.pause("keep")
        with pytest.raises(EngineError, match="has been paused for 1 s"):
            future.result(60)
    for call in engine.pause, engine.replicas, engine.add_replica:
        with pytest.raises(EngineError, match="closed"):
            call()
    with pytest.raises(EngineError, match="shut down"):  # as another program's connection to a named engine
        engine._connection.controls.update_weights(folders[1], "target", None)
    assert not engine._connection.handle.store.folder.exists()


def test_updates_among_requests_that_come_and_are_taken_back_cost_no_replica(engine, folders, answers):
    def requests():
        while not done.is_set():
            outputs.extend(engine.generate([PROMPT] * 3, PARAMS))

    done = threading.Event()
    outputs = []
    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(requests) for _ in range(3)]
        try:
            for version in range(1, 7):
                engine.update_weights(folders[version % 3], "draft")
                engine.update_weights(folders[version % 3], version=version)
        finally:
            done.set()
        [each.result(60) for each in running]
    assert all(answer(each) == answers[each.weights_version % 3] for each in outputs)
    assert len({each.weights_version for each in outputs}) > 3 and not engine.replicas()[0].restarts
