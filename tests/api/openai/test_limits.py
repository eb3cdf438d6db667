"""The work on a request, counted: it is done once for all its sequences, and stops at a limit or a hang-up."""

import json
import threading
from types import SimpleNamespace

import pydantic
import pytest

from rayspec import RequestError
from rayspec.api.bodies import parse_json
from rayspec.api.service import Service
from rayspec.config import validation
from rayspec.frontend.cancellation import Cancelled, cancelled_by
from rayspec.protocol import decode, encode
from rayspec.sampling import logits_processors
from tests.support.rig import Rig, encoder

WORDS = [f"{n} {'word ' * 20}" for n in range(256)]


@pytest.fixture
def service(models):
    handle = SimpleNamespace(model="tiny", encoder=encoder(models.target), sampling_defaults={}, fingerprint="")
    return Service(handle)


@pytest.fixture
def tokenized(models, monkeypatch):
    """The length of each text that was tokenized."""
    lengths = []
    tokenizer = encoder(models.target).tokenizer
    original = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **rest: lengths.append(len(text)) or original(text, **rest))
    return lengths


def test_settings_are_tokenized_and_sent_once(service, tokenized):
    body = {"prompt": ["hi " * 99] * 4, "n": 32, "bad_words": WORDS, "stop": WORDS, "stop_token_ids": [*range(300)]}
    requests = service.completion(body).requests
    assert len(tokenized) == 4 + 2 * len(WORDS)
    assert len(encode(requests)) < 1.5 * len(encode(requests[:1]))
    first, second, *_, last = received = decode(encode(requests))
    assert received == requests and first.prompt is second.prompt and first.stop is last.stop
    assert (
        first.sampling.logits_processors is last.sampling.logits_processors
        and last.sampling.logits_processors.unpack().bad_words
    )


def test_a_worker_compiles_a_requests_rules_once(models, monkeypatch):
    made = []
    original = logits_processors.LogitsProcessors
    monkeypatch.setattr(
        logits_processors, "LogitsProcessors", lambda *arguments: made.append(0) or original(*arguments)
    )
    Rig(models.target).respond("/v1/completions", {"prompt": ["a", "b"], "n": 8, "guided_regex": "[a-z]+"})
    assert len(made) == 1


def test_preparing_stops_at_a_hang_up(service, tokenized, monkeypatch):
    hung_up = threading.Event()
    monkeypatch.setattr(hung_up, "is_set", lambda: len(tokenized) >= 3)
    with cancelled_by(hung_up), pytest.raises(Cancelled):
        service.completion({"prompt": ["hi"] * 4096})
    assert len(tokenized) == 3


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("completion", {"prompt": "1" * 1_600_000}, "maximum context length"),
        ("completion", {"prompt": "1" * 3_000_000, "truncate_prompt_tokens": 9}, "the limit for one is"),
        ("completion", {"prompt": [[5] * 900] * 4096, "truncate_prompt_tokens": 9}, "tokens in all"),
        ("completion", {"prompt": [5] * 400, "n": 128, "prompt_logprobs": 100}, "logprobs would be"),
        ("chat", {"messages": [{"role": "user", "content": "hi"}] * 10_000}, "maximum context length"),
        ("chat", {"messages": [{"role": "user", "content": "hi"}] * 100_000}, "at most 16384"),
        ("tokenize", {"prompt": "1" * (16 << 20)}, "the limit for one is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_much_is_refused_after_little_tokenizing(service, tokenized, route, body, message):
    with pytest.raises(RequestError, match=message):
        getattr(service, route)(body)
    assert sum(tokenized) < 100_000


@pytest.mark.parametrize(
    ("item", "millions", "kind"), [(b"1,", 3, "values"), (b"[],", 1, "lists"), (b'"a":1,', 1, "keys")]
)
def test_a_body_with_millions_of_values_is_not_parsed(monkeypatch, item, millions, kind):
    monkeypatch.delattr(json, "loads")
    with pytest.raises(RequestError, match=f"more than \\d+ {kind}"):
        parse_json(item * millions * 10**6)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("detokenize", {"tokens": ["a"] * 9999}),
        ("chat", {"messages": [1] * 9999}),
        ("chat", {"tools": [{"function": dict.fromkeys(map(str, range(9999)), 1)}]}),
        *(("completion", {"prompt": "a", key: [[]] * 9999}) for key in ("stop", "bad_words", "guided_choice")),
        *(("completion", {"prompt": "a", key: ["a"] * 9999}) for key in ("stop_token_ids", "allowed_token_ids")),
        ("completion", {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(9999)), "a")}),
        ("completion", dict.fromkeys(map(str, range(9999)), 1)),
    ],
)
def test_many_wrong_values_make_few_errors(service, monkeypatch, route, body):
    counts = []
    errors = pydantic.ValidationError.errors
    for module in "rayspec.api.bodies", "rayspec.config.sampling_params":
        monkeypatch.setattr(
            f"{module}.explain", lambda e, *rest: counts.append(len(errors(e))) or validation.explain(e, *rest)
        )
    with pytest.raises(RequestError):
        getattr(service, route)(body)
    assert 0 < counts[0] < 300
