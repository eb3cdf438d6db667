"""Weight updates, pauses, sleep and adapters on real actors, against engines that start from those weights."""

import asyncio
import contextlib
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from random import Random

import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file, save_file

from rayspec import ConfigError, Engine, EngineError, ModelError, RequestError, SamplingParams
from rayspec.frontend.outputs import gather, join
from rayspec.models.description import describe
from rayspec.tools.soak.faults import Fault, inject
from tests.actors.test_recovery import whole
from tests.models.test_decoder import edit_tensors
from tests.support import eagle, tiny
from tests.support.adapters import peft_logits, save_adapter
from tests.support.mtp import WithMtp
from tests.support.rig import SMALL, Rig, answer
from tests.support.suspension import in_router, suspended_client
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("cluster")

PROMPT = list(range(3, 60))
PARAMS = SamplingParams(seed=1, temperature=0.7, max_tokens=30, ignore_eos=True, logprobs=0)
LONG = SamplingParams(seed=1, max_tokens=30_000, ignore_eos=True)
MEDIUM = LONG.model_copy(update={"max_tokens": 1500})
SETTINGS = {"speculation": {"policy": "constant"}, "progress": False}


def model(seed):
    return tiny.model(seed, max_position_embeddings=32768).bfloat16()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [tiny.save(model(seed), tmp_path_factory.mktemp("version")) for seed in range(3)]


@pytest.fixture(scope="module")
def answers(folders):
    return [answer(Rig(each).generate([PROMPT], PARAMS)[0]) for each in folders]


@pytest.fixture(scope="module")
def shared_engine(cluster, folders):
    with Engine(folders[0], folders[0], **SETTINGS) as started:
        yield started


@pytest.fixture
def engine(shared_engine, folders):
    shared_engine.pause("abort")
    shared_engine.wake()
    for name in "target", "draft":
        shared_engine.update_weights(folders[0], name, version=0)
    shared_engine.resume()
    return shared_engine


def ask(engine, **changes):
    return engine.generate([PROMPT], PARAMS.model_copy(update=changes))[0]


def keeps_files(engine, count):
    """The old ones are deleted in the background."""
    folder = engine._connection.launched.store.folder
    eventually(lambda: sum(len(names) for _, _, names in os.walk(folder)) == count)
    return True


def holds_requests(engine):
    """Whether a pause or a change has begun."""
    return in_router(engine, lambda router: router._dispatcher.holds)


@contextlib.contextmanager
def streaming(engine, params=LONG):
    """Gives the pieces so far of an answer that has begun, and a future of the whole."""
    pieces = []

    def read():
        for piece in engine.stream(PROMPT, params):
            pieces.append(piece)
        return join(pieces)

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(read)
        try:
            eventually(lambda: pieces)
            yield pieces, future
        finally:
            engine.pause("abort")
            engine.resume()


def test_an_update_gives_the_new_weights_answers_and_nothing_of_the_old_cache(engine, folders, answers):
    first = ask(engine)
    assert (first.fingerprint, ask(engine).stats.cached_tokens) == (engine._connection.launched.fingerprint, 48)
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
        eventually(lambda: engine._connection.ask("status").waiting)
        engine.update_weights(folders[2])
        assert not later.done() and engine._connection.ask("status").state == "paused"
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
    in_the_next_load(engine._connection.ask("workers")[0][0], lambda: time.sleep(1))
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
        after, count = ask(engine, lora="sql.v1"), len(pieces)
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
        assert in_router(engine, lambda router: len(router._shared.committed.adapters)) == 1
    assert keeps_files(engine, 2)
    assert in_router(engine, lambda router: router._shared.committed.adapters) == {}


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


def in_the_next_load(actor, action):
    """Have a rank do this once it has freed the old weights."""

    def patch(_):
        from rayspec.workers import loading

        load = loading.load_decoder

        def once(*arguments):
            loading.load_decoder = load
            action()
            return load(*arguments)

        loading.load_decoder = once

    ray.get(actor.__ray_call__.remote(patch), timeout=60)


@pytest.mark.slow
def test_a_crash_at_any_point_leaves_one_version_and_a_rebuilt_replica_needs_no_folder(folders, answers, tmp_path):
    adapter = save_adapter(folders[0], tmp_path / "adapter")
    with Engine(folders[0], replicas=2, lora={"a": adapter}, **SETTINGS) as engine:

        def everywhere(**changes):
            eventually(lambda: whole(engine), 120)
            outputs = engine.generate([PROMPT] * 8, PARAMS.model_copy(update=changes))
            ((found, version),) = {(str(answer(each)), each.weights_version) for each in outputs}
            return found, version

        in_the_next_load(engine._connection.ask("workers")[0][0], lambda: os._exit(1))
        engine.update_weights(copy := shutil.copytree(folders[1], tmp_path / "copy"))
        shutil.rmtree(copy), shutil.rmtree(adapter)
        assert everywhere() == (str(answers[1]), 1) and sum(each.restarts for each in engine.replicas()) == 1
        adapted = everywhere(lora="a")

        router = engine._connection.ask("pid")
        in_the_next_load(engine._connection.ask("workers")[0][0], lambda: os.kill(router, signal.SIGKILL))
        assert engine.update_weights(folders[2]) == 2
        assert everywhere() == (str(answers[2]), 2) and engine._connection.ask("pid") != router

        engine.remove_replica()
        in_the_next_load(engine._connection.ask("workers")[0][0], lambda: os._exit(1))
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
            router = engine._connection.ask("pid")
            rank = psutil.Process(ray.get(engine._connection.ask("workers")[0][0].pid.remote()))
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
        router = engine._connection.ask("pid")
        rank = psutil.Process(ray.get(engine._connection.ask("workers")[0][0].pid.remote()))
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
            os.kill(engine._connection.ask("pid"), signal.SIGKILL)
            assert engine.update_weights(folders[1]) == 1
        output = future.result(60)
    assert output.finish_reason == "abort"
    assert output.weights_spans == [(0, len(output.token_ids))]


@pytest.mark.slow
def test_a_change_whose_answer_a_crash_of_the_router_has_lost_succeeds_once(folders, tmp_path):
    def crash_after_the_next_change(router):
        in_turn = router._changes._in_turn

        async def crash(change):
            await in_turn(change)
            os._exit(1)

        router._changes._in_turn = crash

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
        files = engine._connection.launched.store.put("x", lambda _: [tmp_path / "model.safetensors"])
        with pytest.raises(EngineError, match=r"goes back to version 1\. .*has shape"):
            engine._connection.controls._call("change", "update", "target", files, True, None, "past the checks")
        assert (answer(output := ask(engine)), output.weights_version) == (answers[1], 1) and keeps_files(engine, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"target.tensor_parallel": 2, "draft.placement": "dedicated"},
        {"replicas": 2, "prefill_replicas": 1, "draft.placement": "pool"},
    ],
)
def test_every_layout_gives_the_answers_and_the_fingerprint_of_a_fresh_start(folders, tmp_path, layout):
    lora = {"a": save_adapter(folders[0], tmp_path)}
    params = [PARAMS.model_copy(update={"lora": name, "seed": seed}) for name in (None, "a") for seed in range(3)]
    with Engine(folders[1], folders[1], lora=lora, **SETTINGS, **layout) as fresh:
        expected = [(answer(each), each.fingerprint) for each in fresh.generate([PROMPT] * 6, params)]
    with Engine(folders[0], folders[0], **SETTINGS, **layout) as engine:
        engine.generate([PROMPT] * 6, PARAMS)
        engine.add_lora("a", lora["a"])
        for name in "target", "draft":
            engine.update_weights(folders[1], name)
        for _ in range(2):
            outputs = engine.generate([PROMPT] * 6, params)
            assert [(answer(each), each.fingerprint) for each in outputs] == expected
            assert max(each.stats.acceptance for each in outputs) > 0.7
            engine.sleep()
            engine.wake()
        assert [(each.state, each.restarts) for each in engine.replicas()] == [("up", 0)] * len(engine.replicas())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "eagle"])
def test_a_draft_head_drafts_after_an_update_as_after_a_fresh_start(tmp_path, kind):
    params = SamplingParams(seed=1, temperature=9, max_tokens=200, ignore_eos=True)
    if kind == "mtp":
        old, head = WithMtp(tmp_path / "old").folder, "mtp"
        new, new_head = shutil.copytree(old, tmp_path / "new"), head
        tensors = load_file(new / "model.safetensors")
        changed = {name: each.flip(0) for name, each in tensors.items() if "embed" in name or "mlp.up" in name}
        save_file(tensors | changed, new / "changed")
        (new / "changed").replace(new / "model.safetensors")
    else:
        old, new = (tiny.save(tiny.model(n, **eagle.TARGET), tmp_path / str(n), torch.float32) for n in (0, 1))
        head, new_head, changed = tmp_path / "head", tmp_path / "new head", new
        eagle.save_head(head, "specforge")
        edit_tensors(shutil.copytree(head, new_head), lambda t: t.update({"fc.weight": t["fc.weight"].flip(0)}))
    with Engine(new, new_head, **SETTINGS) as fresh:
        (expected,) = fresh.generate([PROMPT], params)
    with Engine(old, head, **SETTINGS) as engine:
        engine.generate([PROMPT], params)
        engine.update_weights(changed)
        with pytest.raises(ConfigError, match="part of the target") if kind == "mtp" else contextlib.nullcontext():
            engine.update_weights(new_head, "draft")
        (found,) = engine.generate([PROMPT], params)
    assert (found.token_ids, found.stats.accepted_tokens) == (expected.token_ids, expected.stats.accepted_tokens)
    assert found.stats.accepted_tokens > 5


@pytest.mark.slow
def test_sleep_gives_back_the_memory_of_the_weights_and_updates_take_no_more():
    with Engine(SMALL, SMALL, progress=False) as engine:
        (first,) = engine.generate("Hello", PARAMS)
        rank = psutil.Process(ray.get(engine._connection.ask("workers")[0][0].pid.remote()))
        awake = rank.memory_full_info().uss
        engine.sleep()
        assert awake - rank.memory_full_info().uss > 300e6
        engine.wake()
        for _ in range(4):
            engine.update_weights(describe(SMALL).folder)
        assert answer(engine.generate("Hello", PARAMS)[0]) == answer(first)
        assert rank.memory_full_info().uss - awake < 100e6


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
    assert not engine._connection.launched.store.folder.exists()


def test_updates_among_requests_that_come_and_are_taken_back_cost_no_replica(engine, folders, answers):
    def requests():
        while not done.is_set():
            outputs.extend(engine.generate([PROMPT] * 3, PARAMS))

    done, outputs = threading.Event(), []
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
