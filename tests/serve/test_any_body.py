"""Whatever the body, the server answers it or refuses it as the client's fault."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.support.bodies import body_for

ROUTES = [*["/v1/completions", "/v1/chat/completions"] * 4, "/tokenize", "/detokenize"]
SEEDS = range(8000)


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@pytest.mark.slow
def test_any_body_gets_200_or_a_4xx(server):
    def outcome(seed):
        body = body_for(route := ROUTES[seed % len(ROUTES)], Random(seed))
        status, headers, text = server.request(route, json.dumps(body).encode())
        streamed = headers["content-type"] == "text/event-stream"
        parts = [line[6:] for line in text.splitlines() if line.startswith("data: {")] if streamed else [text]
        errors = [
            each["error"] for part in parts if "error" in (each := json.loads(part, parse_constant=refuse_constant))
        ]
        sound = status < 500 and all(each["type"] != "server_error" for each in errors)
        return (
            status if sound and (not streamed or text.endswith("[DONE]\n\n")) else f"{route} {body!r:.600} {text:.300}"
        )

    with ThreadPoolExecutor(6) as clients:
        statuses = Counter(clients.map(outcome, SEEDS))
    assert [each for each in statuses if isinstance(each, str)] == []
    assert min(statuses[200], statuses[400]) > len(SEEDS) / 5
    assert json.loads(server.request("/health")[2])["replicas"][0]["restarts"] == 0
