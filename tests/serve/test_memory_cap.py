"""Inputs that could take any amount of memory, against a real server whose every process is measured."""

import contextlib
import http.client
import json
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.server import KEY, serving
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MIB = 1 << 20
CHAT = "/v1/chat/completions"
LOGPROBS = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 100}
MANY_LOGPROBS = LOGPROBS | {"n": 64, "max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(roomy, backend):
    with serving("--target", roomy, "--draft", "none", backend=backend) as started:
        assert started.request(CHAT, LOGPROBS | {"max_tokens": 5})[0] == 200
        yield started


@contextlib.contextmanager
def memory_cap(server, total, proxy):
    """Fail if the server's processes together, or Serve's proxy alone, ever grow by more than so many MiB."""
    processes = server.command.family()
    proxy_pid = next(iter(server.pids("ProxyActor")), None)  # Under uvicorn there is no proxy.

    def sizes():
        found = Counter()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                found[process.pid] = process.memory_info().rss // MIB
        return found

    def watch():
        while not done.wait(0.05):
            samples.append(sizes())

    samples = [sizes()]
    done = threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    samples.append(sizes())
    growth = max(sample.total() for sample in samples) - samples[0].total()
    proxy_growth = max(sample[proxy_pid] for sample in samples) - samples[0][proxy_pid]
    print(f"The server grew by {growth} MiB, and its proxy by {proxy_growth} MiB.")
    assert growth < total
    assert proxy_growth < proxy


def connect(server, stack):
    return stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)))


def post(server, stack, body, headers=None):
    connection = connect(server, stack)
    connection.request("POST", CHAT, json.dumps(body), {"Authorization": f"Bearer {KEY}"} | (headers or {}))
    return connection


def answers_others(server):
    return server.request("/v1/completions", {"prompt": "a"})[0] == 200


@pytest.mark.parametrize("count", [1, 10])
def test_streams_that_are_never_read(server, count):
    body = LOGPROBS | {"n": 16, "max_tokens": 220, "ignore_eos": True, "stream": True}  # It is 24 MiB of events.
    generated = server.metric("generation_tokens_total")
    with contextlib.ExitStack() as stack:
        with memory_cap(server, total=100 + 60 * count, proxy=50):
            forwarded = [{"X-Forwarded-For": "127.0.0.2"} if number % 2 else {} for number in range(count)]
            connections = [post(server, stack, body, headers) for headers in forwarded]
            eventually(lambda: server.metric("generation_tokens_total") >= generated + count * 16 * 220, 300)
            assert answers_others(server)
        events = connections[-1].getresponse().read().decode().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events if event.startswith("data: {")]
    assert sum(len(chunk["choices"][0]["logprobs"]["content"]) for chunk in chunks) == 16 * 220


@pytest.mark.parametrize("count", [16, 160])
def test_many_slow_uploads(server, count):
    """Each stops before its last byte. The pages of Ray's object store count in both the proxy and the replica."""
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {16 * MIB}\r\n\r\n"
    with contextlib.ExitStack() as stack, memory_cap(server, total=1300, proxy=400):
        for _ in range(count):
            upload = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=120))
            upload.sendall(head.encode() + b" " * (16 * MIB - 1))
            assert answers_others(server)
        assert server.request("/tokenize", {"prompt": "a", "user": "x" * 15 * MIB})[0] == 200


@pytest.mark.parametrize("count", [1, 10])
def test_large_logprob_outputs(server, count):
    def status_of(_):
        with contextlib.ExitStack() as stack:
            response = post(server, stack, MANY_LOGPROBS).getresponse()
            while response.read(MIB):
                pass
            return response.status

    with memory_cap(server, total=500 if count == 1 else 1000, proxy=50), ThreadPoolExecutor(count) as pool:
        statuses = set(pool.map(status_of, range(count)))
    assert 200 in statuses
    assert statuses <= {200, 429}


@pytest.mark.parametrize("change", [{"max_tokens": 2000}, {"max_tokens": None, "ignore_eos": False}, {"n": 640}])
def test_ten_times_the_logprobs_in_one_request_are_refused_before_any_token(server, change):
    generated = server.metric("generation_tokens_total")
    assert server.request(CHAT, MANY_LOGPROBS | change)[0] == 400
    assert server.metric("generation_tokens_total") == generated
