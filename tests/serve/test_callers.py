"""Whatever another caller has sent, a request's whole response is the same under a fixed draft length."""

from random import Random

import pytest

from rayspec.frontend.structured_output import grammars
from rayspec.sampling import logits_processors
from tests.support import tiny
from tests.support.asgi import LocalServer
from tests.support.rig import Rig

TEXT = "the quick brown fox jumps over the lazy dog, and then it counts 1, 2, 3, 4, 5. " * 3
CHAT = [{"role": "user", "content": TEXT}]
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 24},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 24},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 24},
    "/v1/messages": {"messages": CHAT, "max_tokens": 24},
}
NAMES = [
    {"cache_salt": "a"},
    {"user": "b"},
    {"safety_identifier": "c"},
    {"metadata": {"user_id": "d"}},
    {"prompt_cache_key": "e"},
]
CALLERS = [(key, name) for key in ("one", "two") for name in (*NAMES, {})]


def server_for(models, draft=None, limits=None, **options):
    rig = Rig(models.target, draft, speculation={"lookups": ("ngram", "suffix")}, **limits or {})
    return LocalServer.on(rig, api_key=["one", "two"], **options)


def ask(server, key="one", route="/v1/completions", **fields):
    status, response = server.post(route, BODIES[route] | {"temperature": 0, "seed": 0} | fields, key)
    assert status == 200, response
    return without_ids(response)


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(each) for each in value]
    if isinstance(value, dict):
        varying = "id", "created", "created_at", "completed_at"
        return {key: without_ids(each) for key, each in value.items() if key not in varying}
    return value


def shared(response):
    """Whether the prompt came from the prefix cache, and whether the answer came from the history."""
    usage = response["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return cached > 0, usage["completion_tokens_details"]["accepted_prediction_tokens"] > 12


@pytest.mark.parametrize("route", BODIES)
def test_no_caller_can_tell_that_others_have_sent_the_same_request(models, route):
    server = server_for(models)
    first, *others = (ask(server, key, route, **name) for key, name in CALLERS)
    assert others == [first] * len(others)
    assert ask(server, "one", route, **NAMES[0]) != first  # The counts do show a caller's own earlier request.


def random_request(random):
    route = random.choice(list(BODIES))
    fields = {"seed": random.randrange(2), "temperature": random.choice([0, 0.3])}
    if route == "/v1/completions":
        phrases = random.choices(tiny.CORPUS[0].split(), k=6)
        fields["prompt"] = " ".join(random.choices(phrases, k=30))
        fields["guided_regex"] = random.choice([None, "( the| fox| dog)+", "( the quick brown fox){9}"])
        fields["prediction"] = random.choice([None, " the fox the dog" * 9])
        fields["n"] = random.choice([1, 2])
    return {"route": route} | fields


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
@pytest.mark.parametrize("draft", [None, "good"])
def test_responses_are_the_same_whatever_other_callers_have_sent(models, draft, seed):
    random = Random(seed)
    (key, name), *others = random.sample(CALLERS, len(CALLERS))
    requests = [random_request(random) for _ in range(3)]
    own = random.choices(requests, k=4)

    def responses(num_others):
        server = server_for(models, draft and models.good)
        for request in own:
            for others_key, others_name in random.choices(others, k=num_others):
                ask(server, others_key, **others_name, **random.choice([*requests, random_request(random)]))
            yield ask(server, key, **name, **request)

    assert list(responses(num_others=2)) == list(responses(num_others=0))


@pytest.mark.parametrize(("victim", "guesser"), [({}, {}), ({"user": "victim"}, {}), ({}, {"user": "guesser"})])
def test_guessing_the_next_digit_of_anothers_answer_shows_nothing(models, victim, guesser):
    def guesses(code):
        server = server_for(models)
        ask(server, prompt="Thank you.", guided_choice=[f" Your door code is {code}."], max_tokens=40, **victim)
        prompt = "Thank you. Your door code is "
        return [ask(server, prompt=prompt, guided_choice=[f"{digit}#"], max_tokens=9, **guesser) for digit in "78"]

    assert guesses(7305) == guesses(8416)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        *((name, name, (True, True)) for name in NAMES),
        ({}, {}, (True, False)),
        ({}, {"user": "", "metadata": {"topic": "a"}, "cache_salt": None}, (True, False)),
        ({"user": "a"}, {"metadata": {"user_id": "a"}}, (True, True)),
        ({"user": "a"}, {"cache_salt": "a"}, (False, False)),
        ({"user": 7}, {"user": 8}, (False, False)),
        ({"cache_salt": "a", "user": "b"}, {"cache_salt": "a", "user": "c"}, (True, True)),
        ({"user": "a", "safety_identifier": "b"}, {"user": "a", "safety_identifier": "c"}, (True, True)),
        ({"safety_identifier": "a", "metadata": {"user_id": "b"}}, {"safety_identifier": "a"}, (True, True)),
        ({"metadata": {"user_id": "a"}, "prompt_cache_key": "b"}, {"prompt_cache_key": "b"}, (False, False)),
    ],
    ids=str,
)
def test_the_first_name_that_a_request_gives_decides_what_it_shares(models, first, second, expected):
    server = server_for(models)
    assert shared(ask(server, **first)) == (False, False)
    assert shared(ask(server, **second)) == expected


def test_the_choices_of_a_request_that_names_no_caller_draft_from_each_other(models):
    server = server_for(models, limits={"max_running": 1})
    first = ask(server, n=2)
    again = ask(server, n=2)
    assert shared(first) == (False, True)
    assert again["usage"]["completion_tokens_details"] == first["usage"]["completion_tokens_details"]


def test_a_server_with_one_owner_shares_all_but_what_a_salt_separates(models):
    server = server_for(models, share_between_callers=True)
    ask(server, "one", user="a")
    assert shared(ask(server, "two", user="b")) == (True, True)
    assert shared(ask(server, "two")) == (True, True)
    assert shared(ask(server, "one", user="a", cache_salt="mine")) == (False, False)


def test_a_worker_compiles_each_callers_grammar_apart(models, monkeypatch):
    compiled = []
    original = logits_processors.LogitsProcessors
    monkeypatch.setattr(
        logits_processors, "LogitsProcessors", lambda *arguments: compiled.append(0) or original(*arguments)
    )
    server = server_for(models)
    for user in "a", "b", "a":
        ask(server, user=user, guided_choice=["the door code"])
    assert len(compiled) == 2


def test_the_front_end_compiles_each_callers_grammar_apart(models, monkeypatch):
    compiled = []
    original = grammars._Process.ask
    monkeypatch.setattr(grammars._Process, "ask", lambda *arguments: compiled.append(0) or original(*arguments))
    server = server_for(models)
    for user in "a", "b", "a":
        ask(server, user=user, guided_choice=["another door code"])
    assert len(compiled) == 2


def test_a_wrong_key_and_a_name_that_is_no_string_are_refused(models):
    server = server_for(models)
    assert server.post("/v1/completions", {"prompt": "a"}, "three")[0] == 401
    status, response = server.post("/v1/completions", {"prompt": "a", "user": {"id": 1}}, "two")
    assert (status, response["error"]["param"]) == (400, "user")
