"""The agents' routes through their SDKs, and what an operator sees. A grammar makes the random model call a tool."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import anthropic
import openai
import psutil
import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.chats import TEMPLATES, save_model
from tests.support.server import KEY, serving
from tests.support.waiting import eventually

SECRET = "my secret words"
HELLO = [{"role": "user", "content": SECRET}]
PARAMETERS = {"type": "object", "properties": {"unit": {"const": "°C"}}, "required": ["unit"], "maxProperties": 1}
EXTRA = {"seed": 1, "thinking_token_budget": 6}
RESPONSES = {"tools": [{"type": "function", "name": "f", "parameters": PARAMETERS}], "input": HELLO}
RESPONSES |= {"model": "tiny", "tool_choice": {"type": "function", "name": "f"}}
MESSAGES = {"tools": [{"name": "f", "input_schema": PARAMETERS}], "messages": HELLO}
MESSAGES |= {"model": "tiny", "tool_choice": {"type": "tool", "name": "f"}}
ORIGIN = "https://chat.example.com"


@pytest.fixture(scope="module")
def server(tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("agents")
    model = save_model(folder / "model", "plain", True, max_position_embeddings=65536)
    (folder / "template.jinja").write_text(TEMPLATES["always thinks"])
    flags = "--chat-template", folder / "template.jinja", "--allowed-origins", f"{ORIGIN}/", "--metric-prefix", "vllm"
    with serving(
        "--target", model, "--draft", model, "--served-model-name", "tiny", *flags, backend=backend
    ) as started:
        started.prefix = "vllm:"
        yield started


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, timeout=120)


def line_of(server, request_id):
    return eventually(
        lambda: re.search(rf"^\d+-\d+-\d+ [\d:,]+ \w+ Request id={request_id} (.*)$", server.log(), re.M)
    )[1]


def test_the_sdks_get_one_answer_streamed_or_not(server, claude):
    with server.client.responses.stream(**RESPONSES, extra_body=EXTRA) as stream:
        responses = [stream.get_final_response(), server.client.responses.create(**RESPONSES, extra_body=EXTRA)]
    with claude.messages.stream(**MESSAGES, max_tokens=200, extra_body=EXTRA) as stream:
        messages = [stream.get_final_message(), claude.messages.create(**MESSAGES, max_tokens=200, extra_body=EXTRA)]
    found = [(r.output[0].content[0].text, json.loads(r.output[1].arguments), r.usage.output_tokens) for r in responses]
    found += [(m.content[0].thinking, m.content[1].input, m.usage.output_tokens) for m in messages]
    assert found == [(found[0][0], {"unit": "°C"}, found[0][2])] * 4
    assert claude.messages.count_tokens(**MESSAGES).input_tokens == responses[0].usage.input_tokens


@pytest.mark.parametrize(
    ("route", "body", "kind"),
    [("/v1/responses", RESPONSES, ResponseStreamEvent), ("/v1/messages", MESSAGES, RawMessageStreamEvent)],
)
def test_each_event_on_the_wire_is_named_by_its_type(server, route, body, kind):
    text = server.request(route, body | EXTRA | {"stream": True})[2]
    events = [re.fullmatch(r"event: (\S+)\ndata: (.*)", each) for each in text.removesuffix("\n\n").split("\n\n")]
    assert [TypeAdapter(kind).validate_json(each[2]).type for each in events] == [each[1] for each in events]
    assert events[-1][1] in ("response.completed", "message_stop")


def test_each_protocol_has_its_own_errors(server, claude):
    for client, changes, kind, name in [
        (claude.with_options(api_key="wrong"), {}, anthropic.AuthenticationError, "authentication_error"),
        (claude, {"model": "other"}, anthropic.NotFoundError, "not_found_error"),
        (claude, {"system": "a " * 70_000}, anthropic.BadRequestError, "invalid_request_error"),
    ]:
        with pytest.raises(kind) as caught:
            client.messages.create(**MESSAGES | changes, max_tokens=5)
        assert (error := ErrorResponse.model_validate(caught.value.body).error).type == name
    assert error.message.startswith("prompt is too long")
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.responses.create(**RESPONSES, previous_response_id="resp_1")
    assert caught.value.param == "previous_response_id"


def test_the_start_line_describes_the_server_and_suggests_the_flag(server):
    fingerprint = server.client.responses.create(**RESPONSES, extra_body=EXTRA).system_fingerprint
    fields = dict(re.findall(r"(\w+)=(\S+)", eventually(lambda: re.search("INFO Started .*", server.log()))[0]))
    assert fields["model"] == fields["drafter"] and int(fields["kv_cache_tokens"]) >= int(fields["context"]) > 0
    assert (fields["dtype"], fields["tool_format"], fields["fingerprint"]) == ("bfloat16", "hermes", fingerprint)
    assert "raylet.out" in os.listdir(fields["ray_logs"]) and "--reasoning-parser auto" in server.log()


def test_each_request_has_a_line_with_its_counts_and_without_its_text(server):
    response = server.client.responses.create(**RESPONSES, extra_body=EXTRA, extra_headers={"x-request-id": 'a" b=c'})
    usage = response.usage
    assert re.fullmatch(
        rf'route="POST /v1/responses" status=200 x_request_id="a\\" b=c" prompt_tokens={usage.input_tokens} '
        rf"cached_tokens=\d+ output_tokens={usage.output_tokens} reasoning_tokens=6 queue=[\d.]+s first_token=[\d.]+s "
        r"acceptance=\d+/\d+ total=[\d.]+s",
        line_of(server, response.id),
    )
    status, headers, text = server.request("/v1/responses", {"input": "a", "seed": SECRET})
    assert (status, SECRET in text) == (400, True) and "status=400" in line_of(server, headers["request-id"])
    assert headers.get_all("x-request-id") == [
        re.search('x_request_id="(.*?)"', line_of(server, headers["request-id"]))[1]
    ]
    headers = server.request("/a%0AINFO%20forged")[1]
    assert 'route="GET /a\\nINFO forged" status=404' in line_of(server, headers["request-id"])
    assert "secret" not in server.log()


def test_an_answer_that_was_hung_up_on_is_logged_with_its_tokens_so_far(server):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2**63, "ignore_eos": True}
    before = server.metric("generation_tokens_total")
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/messages", json.dumps(body), {"x-api-key": KEY, "x-request-id": "left"})
    eventually(lambda: server.metric("generation_tokens_total") > before + 300)
    connection.close()
    eventually(lambda: re.search(r'status=499 x_request_id="left" .* output_tokens=[1-9]', server.log()))


def test_statuses_are_counted_under_the_chosen_prefix(server):
    for _ in range(2):
        server.request("/v1/chat/completions", {}, key="wrong")
    with server.client.completions.create(
        model="tiny", prompt="a", max_tokens=60_000, stream=True, logit_bias={2: -100}
    ):
        pass
    assert server.metric("http_requests_total", route="/v1/chat/completions", status="401") == 2
    eventually(lambda: 'route="/v1/completions",status="499"' in server.request("/metrics")[2])
    assert "rayspec:" not in server.request("/metrics")[2]


def test_only_an_allowed_origin_may_call_from_a_browser(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    for origin, allowed in (ORIGIN, ORIGIN), ("https://other.example.com", None):
        before = server.request("/v1/messages", key="", method="OPTIONS", headers={"Origin": origin} | asking)
        after = server.request("/v1/messages", {}, headers={"Origin": origin})
        assert [each[1]["access-control-allow-origin"] for each in (before, after)] == [allowed] * 2


def test_a_trace_of_a_running_server_names_its_requests(server):
    assert [server.request(path, key=key)[0] for path, key in (("/trace", ""), ("/trace?seconds=nan", KEY))] == [
        401,
        400,
    ]
    options = {"model": "tiny", "prompt": "a", "max_tokens": 60_000, "stream": True, "extra_body": {"ignore_eos": True}}
    with server.client.completions.create(**options) as chunks, ThreadPoolExecutor(2) as threads:
        request_id = next(chunks).id
        for _, _, text in threads.map(server.request, ["/trace?seconds=1", "/trace?seconds=2"]):
            steps = [each for each in json.loads(text)["traceEvents"] if each["name"] == "verify"]
            assert steps and all(each["args"]["request_ids"] == [request_id] for each in steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "lines"),
    [
        ("WorkerActor", ["WARNING Replica 0 failed", "INFO Replica 0 is up again"]),
        ("Router", ["WARNING The router failed", "INFO The router is up again"]),
    ],
)
def test_a_crash_its_replay_and_the_recovery_are_logged(server, victim, lines):
    options = {"model": "tiny", "prompt": "a", "max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
    request_id = next(chunks := server.client.completions.create(**options)).id
    os.kill(*server.pids(victim), signal.SIGKILL)
    assert [*chunks][-1].choices[0].finish_reason == "length" and "replays=1" in line_of(server, request_id)
    for line in *lines, f"INFO Request {request_id} is replayed after":
        assert eventually(lambda line=line: server.log().count(line)) == 1


@pytest.mark.usefixtures("only_uvicorn")
def test_a_sigterm_ends_it_quietly_with_every_line_written(server):
    """It ends the server, so it comes last."""
    request_id = server.client.responses.create(**RESPONSES, extra_body=EXTRA).id
    live_pids = {process.pid for process in psutil.Process(server.command.process.pid).children(recursive=True)}
    server.command.process.terminate()
    assert server.command.process.wait(90) == 0

    def is_expected(line):
        # Ray holds back a notice that resembles its last one, so a worker that was killed earlier can be reported now.
        dead_worker = re.search(r"A worker died.*Worker PID: (\d+)", line)
        if dead_worker:
            return int(dead_worker[1]) not in live_pids
        return " INFO Request id=" in line

    after = server.log().partition("INFO Stopping")[2].splitlines()[1:]
    assert request_id in server.log()
    assert [line for line in after if not is_expected(line)] == []
