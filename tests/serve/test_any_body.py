"""Whatever the body, the server answers it or refuses it as the client's fault."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.support.bodies import body_for

ROUTES = [*["/v1/completions", "/v1/chat/completions"] * 4, "/tokenize", "/detokenize"]
ROUTES += [*["/v1/responses", "/v1/messages"] * 2, "/v1/messages/count_tokens"]
ENDINGS = r"(data: \[DONE]|event: (response\.(completed|incomplete|failed)|message_stop|error)\n.*)\n\n$"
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
        bodies = [json.loads(part, parse_constant=refuse_constant) for part in parts]
        errors = [each.get("error") or each.get("response", {}).get("error") or {} for each in bodies]
        sound = status < 500 and not any(e.get("type", e.get("code")) in ("server_error", "api_error") for e in errors)
        whole = not streamed or re.search(ENDINGS, text)
        return status if sound and whole else f"{route} {body!r:.600} {text:.300}"

    with ThreadPoolExecutor(6) as clients:
        statuses = Counter(clients.map(outcome, SEEDS))
    assert [each for each in statuses if isinstance(each, str)] == []
    assert min(statuses[200], statuses[400]) > len(SEEDS) / 5
    assert json.loads(server.request("/health")[2])["replicas"][0]["restarts"] == 0
