"""The Python API on real Ray actors."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
import torch

from rayspec import Engine, EngineError, RequestError, ResourceError, SamplingParams
from rayspec.actors.router.actor import Router
from rayspec.frontend.outputs import join
from tests.support import tiny
from tests.support.rig import Rig, answer
from tests.support.suspension import suspended_client
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("cluster")

PROMPTS = ["the quick brown fox", "naïve café, 你好", "def fib(n):" * 9]
CHAT = [{"role": "user", "content": "hello"}]
PARAMS = SamplingParams(temperature=0.8, seed=3, max_tokens=40, logprobs=2)
CONSTANT = {"policy": "constant"}
LONG = SamplingParams(max_tokens=None, ignore_eos=True, seed=1)


@pytest.fixture(scope="module")
def engine(cluster, models):
    with Engine(models.target, models.good, speculation=CONSTANT, progress=False) as started:
        yield started


@pytest.fixture(scope="module")
def plain(models):
    return [answer(output) for output in Rig(models.target).generate([*PROMPTS, CHAT], PARAMS)]


def idle(engine):
    status = engine._connection.ask(Router.status)
    return not (status.running or status.waiting or status.target_cache_usage or status.draft_cache_usage)


def test_generate_chat_and_stream_give_the_plain_answer(engine, plain):
    outputs = engine.generate(PROMPTS, PARAMS) + engine.chat(CHAT, PARAMS)
    assert [answer(output) for output in outputs] == plain
    assert answer(engine.generate(outputs[0].prompt_token_ids, PARAMS)[0]) == plain[0]
    pieces = list(engine.stream(CHAT, PARAMS))
    assert answer(join(pieces)) == plain[-1] and len(pieces) > 1
    stats = outputs[0].stats
    assert 0 < stats.accepted_tokens <= stats.drafted_tokens
    assert min(stats.draft_seconds, stats.target_seconds, stats.first_token_seconds) > 0
    assert engine.generate([]) == []


def test_the_async_forms_and_threads_share_one_engine(engine, plain):
    async def everything():
        streamed = join([piece async for piece in engine.astream(PROMPTS[0], PARAMS)])
        rest, chats = await asyncio.gather(engine.agenerate(PROMPTS[1:], PARAMS), engine.achat([CHAT], PARAMS))
        return [answer(output) for output in (streamed, *rest, *chats)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: asyncio.run(everything()), range(3))) == [plain] * 3


@pytest.mark.parametrize("form", ["agenerate", "achat", "astream"])
def test_the_callers_event_loop_runs_while_a_request_is_prepared(engine, plain, monkeypatch, form):
    preparing = threading.Event()
    loop_ran = threading.Event()
    encode_text = type(engine._encoder).encode_text

    def encode_once_the_loop_has_run(*arguments, **options):
        preparing.set()
        assert loop_ran.wait(10)
        return encode_text(*arguments, **options)

    async def ask():
        if form == "astream":
            return join([piece async for piece in engine.astream(CHAT, PARAMS)])
        return (await getattr(engine, form)(CHAT, PARAMS))[0]

    async def run():
        asked = asyncio.create_task(ask())
        await asyncio.to_thread(preparing.wait, 10)
        loop_ran.set()
        return await asked

    monkeypatch.setattr(type(engine._encoder), "encode_text", encode_once_the_loop_has_run)
    assert answer(asyncio.run(run())) == plain[-1]


def test_a_whole_answer_is_not_passed_on_round_by_round(engine, monkeypatch):
    client = engine._connection._client
    pieces = []
    deliver = client._deliver
    monkeypatch.setattr(client, "_deliver", lambda output: (pieces.append(output), deliver(output)))
    (output,) = engine.generate("the", LONG)
    assert 2 <= len(pieces) <= 3 + 2 * output.stats.total_seconds


def test_leaving_a_stream_aborts_its_request(engine, monkeypatch):
    aborted = []
    abort = engine._connection._client.abort
    monkeypatch.setattr(engine._connection._client, "abort", lambda ids: (aborted.extend(ids), abort(ids)))
    stream = engine.stream("the", LONG)
    next(stream)
    stream.close()
    assert len(aborted) == 1
    eventually(lambda: idle(engine))


def test_an_answer_stops_at_the_end_of_the_context(engine):
    (output,) = engine.generate([[5] * 500], LONG)
    assert (len(output.token_ids), output.finish_reason, engine.max_model_len) == (12, "length", 512)


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[5] * 512], None, "maximum context length is 512"),
        ([""], None, "empty"),
        ([[5, 331]], None, "token id 331"),
        (["a"], SamplingParams(logit_bias={999: 1}), "logit_bias"),
        (["a", "b"], [PARAMS], "one for each"),
        (["\ud800"], None, "not valid Unicode"),
        ([3.5], None, "must be a string"),
        ([[{"role": "user", "content": [{"type": "image_url"}]}]], None, "text parts"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(engine, prompts, params, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(prompts, params)


@pytest.mark.slow
def test_a_closed_engine_says_so(models):
    with Engine(models.target, "none", progress=False) as engine:
        assert [each.state for each in engine.replicas()] == ["up"]
    with pytest.raises(EngineError, match="closed"):
        engine.generate("the")


@pytest.mark.slow
@pytest.mark.parametrize("padded", ["target", "draft"])
def test_embedding_padding_may_differ_within_a_pair(models, plain, tmp_path, padded):
    wide = tiny.save(tiny.padded(tiny.model(), 128), tmp_path)
    pair = {"target": models.target, "draft": models.target} | {padded: wide}
    with Engine(**pair, speculation=CONSTANT, progress=False) as engine:
        outputs = engine.generate(PROMPTS, PARAMS)
    assert [answer(output) for output in outputs] == plain[:3]
    assert outputs[0].stats.acceptance > 0.5


@pytest.mark.slow
def test_a_drafter_with_two_ids_swapped_still_helps(models, plain, tmp_path):
    tiny.save(tiny.model(), tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"a":', '"@@":').replace('"b":', '"a":').replace('"@@":', '"b":'))
    with Engine(models.target, tmp_path, speculation=CONSTANT, progress=False) as engine:
        outputs = engine.generate(PROMPTS, PARAMS)
    assert [answer(output) for output in outputs] == plain[:3] and outputs[0].stats.acceptance > 0.3


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_read(tmp_path):
    with torch.device("meta"):
        tiny.model(hidden_size=72 * 1024, intermediate_size=10**7).config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    reserved = ray.available_resources()["CPU"]
    with pytest.raises(ResourceError, match=r"does not fit: .* needs \d+\.\d GB"):
        Engine(tmp_path, progress=False)
    eventually(lambda: ray.available_resources()["CPU"] >= reserved)


def test_a_client_whose_poll_times_out_harms_no_other_and_loses_nothing(engine, plain, monkeypatch):
    router = engine._connection.ask(Router.pid)
    wait = ray.wait
    timeouts = []

    def late_once(calls, **options):
        return wait(calls, **options) if timeouts else (timeouts.append(0) or [], calls)

    monkeypatch.setattr(ray, "wait", late_once)
    assert [answer(each) for each in engine.generate(PROMPTS, PARAMS)] == plain[:3]
    assert timeouts and engine._connection.ask(Router.pid) == router


def test_a_grammar_is_compiled_before_its_request_is_admitted_and_not_in_a_step(engine):
    (rank,), _ = engine._connection.ask(Router.workers)

    def watch(worker):
        from rayspec.sampling import logits_processors

        original = logits_processors.LogitsProcessors
        worker.threads = []
        logits_processors.LogitsProcessors = lambda *each: (
            worker.threads.append(threading.current_thread().name) or original(*each)
        )

    ray.get(rank.__ray_call__.remote(watch))
    outputs = engine.generate(PROMPTS, SamplingParams(structured_outputs={"regex": "a{3}"}))
    assert [each.text for each in outputs] == ["aaa"] * 3
    threads = ray.get(rank.__ray_call__.remote(lambda worker: worker.threads))
    assert [name.partition("_")[0] for name in threads] == ["rayspec-rules"] * 2  # the target's and the drafter's


@pytest.mark.parametrize("victim", ["worker", "router"])
def test_a_stream_outlives_a_process_that_is_killed(engine, victim):
    (expected,) = engine.generate("the", LONG)
    (rank,), _ = engine._connection.ask(Router.workers)
    worker = psutil.Process(ray.get(rank.pid.remote()))
    router = psutil.Process(engine._connection.ask(Router.pid))
    stream = engine.stream("the", LONG)
    first = next(stream)
    if victim == "worker":
        worker.kill()
    else:
        router.kill()
    output = join([first, *stream])
    assert answer(output) == answer(expected)
    assert output.stats.replays == 1


@pytest.mark.parametrize("seconds", [68, pytest.param(650, marks=pytest.mark.slow)])
def test_a_client_that_was_suspended_goes_on_where_it_was(engine, seconds):
    (expected,) = engine.generate("the", LONG)
    engine.pause("keep")  # The answer cannot end before the router has given up on its client.
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(engine.generate, "the", LONG)
        eventually(lambda: not idle(engine))
        with suspended_client(engine, seconds):
            assert idle(engine)
            engine.resume()
        (output,) = future.result(60)
    assert answer(output) == answer(expected)


@pytest.mark.slow
def test_an_exception_in_a_step_is_logged_with_the_workers_traceback(engine, plain, caplog):
    def plant_bug(actor):
        def planted_bug(step):
            raise KeyError(3)

        actor._worker.step = planted_bug

    (rank,), _ = engine._connection.ask(Router.workers)
    ray.get(rank.__ray_call__.remote(plant_bug))
    assert answer(engine.generate(PROMPTS[0], PARAMS)[0]) == plain[0]
    eventually(lambda: "in planted_bug" in caplog.text and "KeyError: 3" in caplog.text)


@pytest.mark.slow
def test_the_fingerprint_follows_what_decides_the_tokens(engine, models, tmp_path):
    def fingerprint(model, draft="none", **target):
        with Engine({"model": model, **target}, draft, progress=False) as other:
            return other.generate("a", PARAMS)[0].fingerprint

    ours = next(engine.stream("a", PARAMS)).fingerprint
    copy = shutil.copytree(models.target, tmp_path / "copy")
    assert fingerprint(copy, threads=1, kv_cache_tokens=64) == ours
    tiny.edit_json(copy / "generation_config.json", eos_token_id=[2, 3])
    assert len({ours, fingerprint(copy), fingerprint(models.target, tensor_parallel=2)}) == 3
