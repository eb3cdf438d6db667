"""The routes that pause a server and change its weights, and adapters chosen by `model`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.commands import run
from tests.support.rig import Rig
from tests.support.server import KEY, serving
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def adapter(roomy, tmp_path_factory):
    return save_adapter(roomy, tmp_path_factory.mktemp("adapter"), size=0.3)


@pytest.fixture(scope="module")
def server(roomy, adapter, backend):
    limits = "--max-queued", 0, "--set", "scheduler.max_running=2"
    with serving(
        "--target", roomy, "--enable-controls", "--set", f"lora.sql.v1={adapter}", *limits, backend=backend
    ) as started:
        yield started


def post(server, path, body=None, key=KEY):
    status, _, text = server.request(path, body, key, "POST")
    return status, json.loads(text)


def chat(server, **fields):
    status, body = post(server, "/v1/chat/completions", CHAT | fields)
    assert status == 200, body
    return body


def test_the_model_field_chooses_an_adapter_in_every_protocol(server, adapter, roomy):
    base = chat(server)
    adapted = chat(server, model="sql.v1")
    text = adapted["choices"][0]["message"]["content"]
    assert (
        text != base["choices"][0]["message"]["content"] and adapted["system_fingerprint"] != base["system_fingerprint"]
    )
    assert post(server, "/v1/messages", CHAT | {"model": "sql.v1"})[1]["content"][0]["text"] == text
    answer = server.client.responses.create(model="sql.v1", input="hello", max_output_tokens=12, temperature=0)
    assert (answer.output_text, answer.system_fingerprint) == (text, adapted["system_fingerprint"])

    load = {"lora_name": "again", "lora_path": adapter}
    assert post(server, "/v1/load_lora_adapter", load) == (200, {"success": True})
    assert chat(server, model="again")["system_fingerprint"] == adapted["system_fingerprint"]
    assert [(e.id, getattr(e, "parent", None)) for e in server.client.models.list()] == [
        (roomy, None),
        ("sql.v1", roomy),
        ("again", roomy),
    ]
    assert [post(server, "/v1/load_lora_adapter", load | {"load_inplace": each})[0] for each in (False, True)] == [
        400,
        200,
    ]
    assert [post(server, "/v1/unload_lora_adapter", {"lora_name": "again"})[0] for _ in "ab"] == [200, 400]
    assert post(server, "/v1/completions", {"model": "again", "prompt": "a"})[0] == 404


def test_a_full_and_paused_server_takes_an_update_and_resumes(server, tmp_path):
    new = tiny.save(tiny.model(1, max_position_embeddings=65536), tmp_path)
    before = chat(server)
    assert post(server, "/pause?mode=keep")[0] == 200
    with ThreadPoolExecutor(2) as threads:
        held = [threads.submit(chat, server) for _ in "ab"]
        eventually(lambda: server.metric("num_requests_waiting") == 2)
        assert post(server, "/v1/chat/completions", CHAT)[0] == 429
        update = {"model_path": new, "weight_version": "7"}
        assert post(server, "/update_weights_from_disk", update) == (200, {"success": True, "weights_version": 7})
        health = json.loads(server.request("/health")[2])
        assert (health["status"], health["weights_version"], post(server, "/resume")[0]) == ("paused", 7, 200)
        after = held[0].result(60)
    assert (before["weights_version"], after["weights_version"]) == (0, 7)
    assert after["choices"][0]["message"]["content"] == Rig(new).one(CHAT["messages"], max_tokens=12).text
    assert after["system_fingerprint"] != before["system_fingerprint"]


@pytest.mark.parametrize(
    ("path", "limit", "ending"),
    [
        ("/v1/chat/completions", "max_tokens", lambda body: body["choices"][0]["finish_reason"] == "abort"),
        ("/v1/messages", "max_tokens", lambda body: body["stop_reason"] == "pause_turn"),
    ],
)
def test_an_abort_returns_the_answer_so_far(server, path, limit, ending):
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(post, server, path, CHAT | {limit: 60_000, "ignore_eos": True})
        eventually(lambda: server.metric("num_requests_running"))
        assert post(server, "/pause", {"mode": "abort"})[0] == post(server, "/resume")[0] == 200
        status, body = running.result(60)
    assert status == 200 and ending(body)


def test_a_call_with_more_prompts_than_run_at_once_is_one_unit(server, adapter, roomy, tmp_path):
    body = {"model": "unit", "prompt": ["hello"] * 140, "max_tokens": 60, "temperature": 0, "ignore_eos": True}
    load = {"lora_name": "unit", "lora_path": adapter, "load_inplace": True}
    other = load | {"lora_path": save_adapter(roomy, tmp_path, seed=5, size=0.3)}
    for path, fields in ("/v1/load_lora_adapter", other), ("/v1/unload_lora_adapter", {"lora_name": "unit"}):
        assert post(server, "/v1/load_lora_adapter", load)[0] == 200
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(post, server, "/v1/completions", body)
            eventually(lambda: server.metric("num_requests_running"))
            assert post(server, path, fields)[0] == 200
            status, answer = running.result(120)
        assert status == 200
        assert len({choice["text"] for choice in answer["choices"]}) == 1


def test_a_sleeping_server_is_healthy_and_says_why_it_does_not_answer(server):
    before = chat(server)["choices"][0]["message"]
    assert post(server, "/sleep?level=2")[0] == 200 and json.loads(server.request("/health")[2])["status"] == "asleep"
    status, body = post(server, "/v1/chat/completions", CHAT)
    assert status == 503 and "asleep" in body["error"]["message"]
    assert post(server, "/wake_up")[0] == 200 and chat(server)["choices"][0]["message"] == before


def test_the_controls_need_the_key_and_refuse_what_is_wrong(server):
    paths = (
        "pause",
        "resume",
        "sleep",
        "wake_up",
        "update_weights_from_disk",
        "v1/load_lora_adapter",
        "v1/unload_lora_adapter",
    )
    assert {post(server, f"/{path}", key="wrong")[0] for path in paths} == {401}
    for path, body, message in [
        ("/pause?mode=later", None, "mode: should be 'wait', 'abort' or 'keep'"),
        ("/resume", {"now": 1}, "now: rayspec does not support this key"),
        ("/update_weights_from_disk", {"model_path": "/nowhere"}, "/nowhere is not a folder"),
        ("/update_weights_from_disk", {"model_path": "a\0b"}, "is not a folder"),
        ("/v1/load_lora_adapter", {"lora_name": "a\nb", "lora_path": "x"}, "printable name"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/nowhere"}, "no folder with adapter_config.json"),
    ]:
        status, answer = post(server, path, body)
        assert status == 400 and message in answer["error"]["message"]


def test_the_flag_is_refused_without_a_key(roomy):
    result = run("serve", "--target", roomy, "--enable-controls", env={"RAYSPEC_API_KEY": ""})
    assert result.returncode == 1 and "they need an API key" in result.stderr
