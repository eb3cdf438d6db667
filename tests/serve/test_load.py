"""Hang-ups, overload and failures."""

import contextlib
import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import KEY, RAY_SERVE
from tests.support.waiting import eventually

ENDLESS = {"prompt": "the", "max_tokens": 65000, "ignore_eos": True}


@contextlib.contextmanager
def asking(server, **body):
    """Hangs up at the end."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(ENDLESS | body), {"Authorization": f"Bearer {KEY}"})
        yield


@pytest.mark.usefixtures("only_uvicorn")
def test_until_the_engine_is_ready_health_says_starting(server):
    *before, last = server.start_statuses
    assert (set(before), last) == ({(503, "starting")}, (200, "ok"))


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_frees_a_request_running_or_queued(server, stream):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with asking(server, n=8, stream=stream):
        eventually(lambda: server.metric("num_requests_running") == 8)
        with asking(server, stream=stream):
            eventually(lambda: server.metric("num_requests_waiting") == 1)
        eventually(lambda: server.metric("num_requests_waiting") == 0)
    eventually(server.idle)
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 9


def test_a_full_queue_answers_429_and_then_recovers(server):
    with asking(server, n=32):
        eventually(lambda: server.metric("num_requests_waiting") == 24)
        status, headers, text = server.request("/v1/completions", {"prompt": "a", "stream": True})
    assert (status, headers["retry-after"], json.loads(text)["error"]["type"]) == (429, "1", "rate_limit_error")
    eventually(server.idle)
    assert server.request("/v1/completions", {"prompt": "a"})[0] == 200


def test_a_call_with_thousands_of_sequences_enters_the_engine_a_part_at_a_time(server):
    with asking(server, prompt=["the"] * 32, n=128):
        eventually(lambda: server.metric("num_requests_running") == 8)
        assert server.metric("num_requests_waiting") == 120
    eventually(server.idle)
    _, _, text = server.request("/v1/completions", {"prompt": ["a", "b", "c"], "n": 100, "max_tokens": 1, "seed": 0})
    assert [(each["index"], each["seed"]) for each in json.loads(text)["choices"]] == [(n, n % 100) for n in range(300)]


def test_two_hundred_clients_are_each_answered_or_refused(server):
    body = ENDLESS | {"max_tokens": 100, "seed": 1}
    with ThreadPoolExecutor(200) as pool:
        replies = list(pool.map(lambda _: server.request("/v1/completions", body), range(200)))
    answers = [json.loads(text)["choices"][0]["text"] for status, _, text in replies if status == 200]
    assert {status for status, *_ in replies} <= {200, 429}
    assert len(answers) >= 32 and len(set(answers)) == 1
    assert server.idle()


@pytest.mark.usefixtures("only_uvicorn")
def test_no_process_listens_or_connects_beyond_loopback(server):
    assert server.request("/v1/completions", {"prompt": "a", "guided_regex": "a+"})[0] == 200  # It starts a process.
    listening = server.command.listening_addresses()
    assert ("127.0.0.1", server.port) in listening and len(listening) > 5
    assert {address for address, _ in listening} <= {"127.0.0.1", "::1"}
    assert server.command.outside_sockets() == []


def test_streams_and_health_through_failures_and_sigterm(server):
    """It ends the server, so it comes last."""

    def stream(tokens):
        options = {"max_tokens": tokens, "seed": 1, "stream": True, "extra_body": {"ignore_eos": True}}
        chunks = server.client.completions.create(model="", prompt="a", **options)
        return next(chunks).choices[0].text, chunks

    def rest(first, chunks):
        return first + "".join(each.choices[0].text for each in chunks)

    expected = rest(*stream(800))
    started = stream(800)
    os.kill(*server.pids("WorkerActor"), signal.SIGKILL)
    assert eventually(lambda: json.loads(server.request("/health")[2]).get("error"))["type"] == "server_error"
    assert (server.metric("healthy"), server.metric("replicas", state="recovering")) == (0, 1)
    assert rest(*started) == expected and server.healthy() and server.metric("replays_total") == 1

    started = stream(800)
    os.kill(*server.pids("Router"), signal.SIGKILL)
    assert rest(*started) == expected
    eventually(server.healthy, 90)

    if server.backend == RAY_SERVE:
        started = stream(65000)
        os.kill(*server.pids("ServeReplica"), signal.SIGKILL)
        with pytest.raises(Exception):  # noqa: B017 (the connection breaks)
            rest(*started)
        eventually(server.healthy, 90)
        return

    started = stream(800)
    os.killpg(server.command.process.pid, signal.SIGTERM)
    assert rest(*started) == expected and server.command.process.wait(90) == 0
    eventually(lambda: not server.command.family(), 5)
