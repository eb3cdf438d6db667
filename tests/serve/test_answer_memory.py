"""The memory of answers: what is refused at once, what is counted, and which call ends when there is too little."""

import asyncio
import dataclasses
import tracemalloc

import pytest

from rayspec.frontend.outputs import Output
from rayspec.protocol import Logprob, Stats, decode, encode
from tests.support.asgi import Client, LocalServer, until
from tests.support.rig import encoder

CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
MIB = 1 << 20


def logprobs(count, top):
    if top is None:
        return None
    made = [Logprob(300, -1 / 3, {230 + n: -(n + 1) / 7 for n in range(top)}, 1) for _ in range(count)]
    return decode(encode(made))  # Objects that arrive from the engine share nothing.


class Engine:
    """Gives each sequence `length` tokens, or its `max_tokens`, ten at a time. It waits for nobody."""

    def __init__(self, length=1 << 30):
        self.length = length
        self.running = 0

    async def apieces(self, requests, window):
        self.running += 1
        try:
            for index, request in enumerate(requests):
                length = min(self.length, request.max_tokens)
                for start in range(0, length, 10):
                    count = min(10, length - start)
                    piece = Output("a" * count, [300] * count, None, 0, None, request.prompt)
                    piece.logprobs = logprobs(count, request.sampling.logprobs)
                    if not start:
                        piece.prompt_logprobs = logprobs(len(request.prompt) - 1, request.sampling.prompt_logprobs)
                    if start + count == length:
                        piece.finish_reason = "length"
                        piece.stats = Stats()
                    yield index, piece
                    await asyncio.sleep(0)
        finally:
            self.running -= 1


def server_for(models, engine, places=320, memory=None):
    server = LocalServer(dataclasses.replace(encoder(models.target), max_model_len=1 << 17), engine.apieces, places)
    if memory:
        server.gate.answers.limit = memory
    return server


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (CHAT, HELLO | {"n": 64, "max_tokens": 2000, "logprobs": True, "top_logprobs": 100}, "top logprobs"),
        (CHAT, HELLO | {"n": 64, "logprobs": True, "top_logprobs": 100, "stream": True}, "top logprobs"),
        (COMPLETION, {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "logprobs": 100}, "top logprobs"),
        (COMPLETION, {"prompt": [[5] * 50_000] * 10, "n": 128, "return_token_ids": True}, "choices return"),
    ],
)
def test_an_answer_that_would_be_too_large_is_refused_before_it_starts(models, route, body, words):
    status, response = server_for(models, Engine(length=0)).post(route, body)
    assert status == 400
    assert words in response["error"]["message"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, HELLO | {"n": 8, "logprobs": True, "top_logprobs": 20}),
        (CHAT, HELLO | {"n": 64, "max_tokens": 200, "logprobs": True, "top_logprobs": 100}),
        (COMPLETION, {"prompt": [[5] * 256] * 16, "max_tokens": 1, "echo": True, "logprobs": 1}),
        pytest.param(
            COMPLETION,
            {"prompt": ["a"] * 256, "n": 16, "max_tokens": 16384, "logprobs": 1, "return_token_ids": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["no max_tokens", "many logprobs", "lm-eval", "rollouts"],
)
def test_ordinary_uses_of_logprobs_are_answered(models, route, body):
    server = server_for(models, Engine(length=1))
    assert server.post(route, body)[0] == 200
    assert (server.gate.answers.used, server.gate.is_busy) == (0, False)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "factor"), [(1, 2), (8, 1)])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, HELLO | {"max_tokens": 200, "logprobs": True, "top_logprobs": 20}),
        (CHAT, HELLO | {"max_tokens": 2000, "logprobs": True}),
        (CHAT, HELLO | {"max_tokens": 5000, "return_token_ids": True}),
        (COMPLETION, {"prompt": "a", "max_tokens": 2000, "logprobs": 0}),
        (COMPLETION, {"prompt": [5] * 500, "max_tokens": 1, "prompt_logprobs": 10}),
    ],
)
def test_an_answer_takes_no_more_memory_than_is_counted(models, route, body, n, factor, monkeypatch):
    """The choice that is being written takes up to twice its count."""
    server = server_for(models, Engine())
    server.post(route, body | {"max_tokens": 1})
    pool = server.gate.answers
    counted = []
    monkeypatch.setattr(pool, "evict_to_fit", lambda: counted.append(pool.used))

    async def peak():
        client = Client(server, route, body | {"n": n})
        client.reading.clear()
        tracemalloc.start()
        try:
            await until(lambda: client.status)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert asyncio.run(peak()) < factor * max(counted)


def test_an_answer_counts_in_the_queue_until_it_has_been_read(models):
    async def scenario():
        engine = Engine()
        server = server_for(models, engine, places=3)
        unread = [
            Client(server, COMPLETION, {"prompt": "a", "stream": True}),
            Client(server, COMPLETION, {"prompt": "a"}),
            Client(server, "/tokenize", {"prompt": "a"}),
        ]
        for client in unread:
            client.reading.clear()
        await until(lambda: all(client.status for client in unread) and not engine.running)
        refused = Client(server, COMPLETION, {"prompt": "a"})
        await refused.task
        assert refused.status == 429
        for client in unread:
            client.reading.set()
        await asyncio.gather(*(client.task for client in unread))
        assert not server.gate.is_busy

    asyncio.run(scenario())


@pytest.mark.parametrize("interval", [1, 100_000], ids=["unread", "held back"])
def test_a_stream_that_piles_up_ends_with_an_error_and_one_that_is_read_goes_on(models, interval):
    async def scenario():
        engine = Engine()
        server = server_for(models, engine, memory=4 * MIB)
        body = {"prompt": "a", "max_tokens": 2000, "logprobs": 10, "stream": True}  # It is counted as 11 MiB.
        piling = Client(server, COMPLETION, body | {"stream_interval": interval})
        piling.reading.clear()
        read = Client(server, COMPLETION, body)
        await read.task
        assert read.received.count(b"token_logprobs") == 200
        assert (engine.running, server.gate.answers.used) == (0, 0)
        piling.reading.set()
        await piling.task
        assert b"answer_too_large" in piling.received

    asyncio.run(scenario())


def test_large_answers_are_refused_at_once_while_others_fill_the_memory_and_small_ones_pass(models):
    async def scenario():
        engine = Engine()
        server = server_for(models, engine, memory=8 * MIB)
        large = {"prompt": "a", "max_tokens": 500, "logprobs": 20}  # It is counted as 5 MiB.
        stopped = asyncio.Event()
        engine_pieces = engine.apieces

        async def later(requests, window):
            await stopped.wait()
            async for each in engine_pieces(requests, window):
                yield each

        server.connection.apieces = later
        first = Client(server, COMPLETION, large)
        await until(lambda: server.gate.answers.shares)
        second = Client(server, COMPLETION, large)
        small = Client(server, COMPLETION, {"prompt": "a", "logprobs": 20})
        await second.task
        stopped.set()
        await asyncio.gather(first.task, small.task)
        assert [client.status for client in (first, second, small)] == [200, 429, 200]

    asyncio.run(scenario())


def test_an_answer_without_max_tokens_that_outgrows_the_memory_is_aborted(models):
    engine = Engine()
    server = server_for(models, engine, memory=8 * MIB)
    status, response = server.post(CHAT, HELLO | {"logprobs": True, "top_logprobs": 20})
    assert (status, response["error"]["code"]) == (400, "answer_too_large")
    assert (engine.running, server.gate.answers.used) == (0, 0)
