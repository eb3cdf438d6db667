"""A real server, driven by the real openai SDK."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.commands import run
from tests.support.rig import Rig
from tests.support.server import KEY

CHAT = [{"role": "user", "content": "hello"}]
IDS = {"return_token_ids": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green"]},
        "numbers": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "minItems": 3,
            "maxItems": 3,
        },
    },
    "required": ["colour", "numbers"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest"}},
]


@pytest.fixture(scope="module")
def plain(roomy):
    return Rig(roomy)


def chat(server, **options):
    return server.client.chat.completions.create(**{"model": "tiny", "messages": CHAT, "seed": 4} | options)


def complete(server, prompt, **options):
    return server.client.completions.create(**{"model": "tiny", "prompt": prompt, "seed": 4} | options)


def test_a_chat_gives_the_plain_answer_and_reports_its_draft_tokens(server, plain):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 30}
    response = chat(server, messages=parts, max_completion_tokens=30, user="x", stop=None, extra_body=extra | IDS)
    expected = plain.one(CHAT, temperature=1, seed=4, max_tokens=30, **extra)
    (choice,) = response.choices
    usage = response.usage
    assert (choice.message.content, choice.token_ids, choice.finish_reason) == (
        expected.text,
        expected.token_ids,
        "length",
    )
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected.prompt_token_ids), 30)
    assert usage.completion_tokens_details.accepted_prediction_tokens > 10
    assert usage.completion_tokens_details.rejected_prediction_tokens >= 0


@pytest.mark.parametrize("stop", [None, ["e", "你"]])
def test_joined_chunks_equal_the_unstreamed_answer_even_amid_broken_characters(server, stop):
    options = {"max_tokens": 60, "n": 3, "stop": stop, "logprobs": True, "top_logprobs": 2, "temperature": 2}
    whole = chat(server, **options)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **options)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert {chunk.system_fingerprint for chunk in [*chunks, last]} == {whole.system_fingerprint} != {None}
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        deltas = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content for each in deltas) == choice.message.content
        assert [entry for each in deltas for entry in each.logprobs.content] == choice.logprobs.content
        assert [each.finish_reason for each in deltas] == [None] * (len(deltas) - 1) + [choice.finish_reason]
        assert [each.delta.role for each in deltas] == ["assistant"] + [None] * (len(deltas) - 1)


@pytest.mark.parametrize("text", ["naïve 你好世界 привет", "🙂👩‍👩‍👧 مرحبا नमस्ते\u2028ไทย"])
def test_any_script_streams_whole(server, text):
    chunks = list(chat(server, stream=True, logprobs=True, extra_body={"structured_outputs": {"choice": [text]}}))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text and len(chunks) > 1
    spelled = b"".join(bytes(entry.bytes) for chunk in chunks for entry in chunk.choices[0].logprobs.content)
    assert spelled == f"{text}<|im_end|>".encode()


def test_lists_of_prompts_are_matched_by_index(server, plain):
    prompts = ["the quick", [40, 41, 42]]
    response = complete(server, prompts, n=2, extra_body=IDS)
    expected = [plain.one(p, temperature=1, seed=seed, max_tokens=16) for p in prompts for seed in (4, 5)]
    assert [(c.index, c.text, c.token_ids) for c in response.choices] == [
        (i, e.text, e.token_ids) for i, e in enumerate(expected)
    ]
    assert response.usage.prompt_tokens == len(expected[0].prompt_token_ids) + 3


def test_echo_scores_a_prompt_as_lm_eval_expects_cold_and_cached(server, plain):
    prompts = [list(range(50, 90)), list(range(50, 85))]
    for _ in range(2):
        response = complete(server, prompts, echo=True, logprobs=1, max_tokens=1, temperature=0)
        for prompt, choice in zip(prompts, response.choices, strict=True):
            expected = plain.one(prompt, max_tokens=1, logprobs=1, prompt_logprobs=1)
            got = choice.logprobs
            assert got.token_logprobs == [
                None,
                *(each.logprob for each in expected.prompt_logprobs + expected.logprobs),
            ]
            assert len(got.tokens) == len(got.top_logprobs) == len(got.text_offset) == len(prompt) + 1
            assert max(got.top_logprobs[-1].values()) == got.token_logprobs[-1]
    (alone,) = complete(server, "naïve 你好 fox", echo=True, logprobs=0, max_tokens=0).choices
    assert alone.text == "naïve 你好 fox" and alone.text[alone.logprobs.text_offset[-1] :] == alone.logprobs.tokens[-1]


def test_the_raw_stream_suits_vllm_bench_and_guidellm(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "logprobs": None, "ignore_eos": True, "stream": True, "stream_options": options}
    status, headers, text = server.request("/v1/completions", body | {"stream_interval": 8, "max_tokens": 20})
    *events, done, after = text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (status, headers["content-type"], done, after) == (200, "text/event-stream", "data: [DONE]", "")
    assert chunks[0]["usage"]["completion_tokens"] >= 8
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 20)


def test_schemas_hold_among_free_text_and_speculation_stays_exact(server, plain):
    def ask(seed):
        formats = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}
        return chat(server, seed=seed, max_tokens=90, **(formats if seed % 4 else {}))

    with ThreadPoolExecutor(12) as pool:
        for seed, response in enumerate(pool.map(ask, range(12))):
            structure = {"json": SCHEMA} if seed % 4 else None
            expected = plain.one(CHAT, temperature=1, seed=seed, max_tokens=90, structured_outputs=structure)
            assert response.choices[0].message.content == expected.text
            assert response.usage.completion_tokens_details.accepted_prediction_tokens > 0
            if structure:
                jsonschema.validate(json.loads(expected.text), SCHEMA)
                assert response.choices[0].finish_reason == "stop"


def test_the_sdk_parses_into_a_pydantic_model(server):
    class Inner(pydantic.BaseModel):
        flag: bool

    class Outer(pydantic.BaseModel):
        kind: Literal["a", "b"]
        inner: Inner | None

    response = server.client.chat.completions.parse(model="tiny", messages=CHAT, response_format=Outer, max_tokens=99)
    assert isinstance(response.choices[0].message.parsed, Outer)
    assert chat(server, response_format={"type": "json_object"}, max_tokens=4).choices[0].message.content[0] == "{"


def test_a_forced_tool_call_streams_as_it_reads_and_can_be_answered(server):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "paint"}}, "max_tokens": 200}
    (choice,) = chat(server, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "paint")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    with server.client.chat.completions.stream(model="tiny", messages=CHAT, seed=4, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    turns = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "painted"}]
    prompt = chat(server, messages=turns, tools=TOOLS, max_tokens=1, extra_body=IDS).prompt_token_ids
    text = json.loads(server.request("/detokenize", {"tokens": prompt})[2])["prompt"]
    assert call.function.arguments in text and "painted" in text


def test_models_tokenize_and_metrics(server, plain):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 65536) and server.client.models.retrieve("tiny") == model
    assert json.loads(server.request("/tokenize", {"messages": CHAT})[2])["tokens"] == plain.encoder.encode(CHAT)
    names = "generation_tokens_total", "spec_decode_num_accepted_tokens_total", "time_to_first_token_seconds_count"
    before = [*map(server.metric, names)]
    usage = chat(server, max_tokens=20).usage
    growth = [server.metric(name) - value for name, value in zip(names, before, strict=True)]
    assert growth == [usage.completion_tokens, usage.completion_tokens_details.accepted_prediction_tokens, 1]
    assert server.metric("drafting_off", reason="cost") == 0
    assert server.metric("spec_decode_num_accepted_tokens_per_pos_total", position="0") > 0
    assert min(server.metric("draft_busy_seconds_total"), server.metric("verify_busy_seconds_total")) > 0


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"model": "gpt-4o"}, 404, "Ask for tiny"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temprature": 1}, 400, "Did you mean temperature?"),
        ({"n": 129}, 400, "128"),
        ({"stop": ["x"] * 257}, 400, "256"),
        ({"max_tokens": 65536}, 400, "This model's maximum context length is 65536"),
        (
            {"messages": [{"role": "user", "content": "x" * 2_000_000}]},
            400,
            "maximum context length is 65536 tokens, and the prompt has more",
        ),
        ({"messages": []}, 400, "non-empty"),
        ({"use_beam_search": True}, 400, "does not support"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        (
            {
                "guided_regex": "(",
            },
            400,
            "Cannot use this schema or grammar",
        ),
        ({"guided_json": {"type": "array", "contains": {}}}, 400, "contains"),
        ({"guided_json": {"description": "x" * 2**20}}, 400, "the limit is"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, 400, "two constraints"),
        ({"metadata": json.loads("[" * 101 + "]" * 101)}, 400, "nested"),
        (b"[" * 100_000, 400, "nested"),
        (b'{"messages": ', 400, "not valid JSON"),
        ({"user": "x" * (16 << 20)}, 413, "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_openais_error_before_any_stream_header(server, body, status, message):
    body = body if isinstance(body, bytes) else {"messages": CHAT, "stream": True} | body
    got, headers, text = server.request("/v1/chat/completions", body)
    error = json.loads(text)["error"]
    assert (got, headers["content-type"], list(error)) == (
        status,
        "application/json",
        ["message", "type", "param", "code"],
    )
    assert message in error["message"] and len(text) < 1000


def test_the_key_guards_all_but_health_and_metrics(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    posts = ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]
    assert [server.request(path, {}, key="")[0] for path in posts] == [401] * 4
    assert [server.request(path, key="")[0] for path in ("/health", "/metrics", "/v1/other")] == [200, 200, 404]
    for path in "/-/routes", "/-/healthz":  # These are for probes.
        assert server.request(path, key="")[0] == 200 and path in Path("docs/serving.md").read_text()


def test_the_openai_example(server):
    result = run(
        f"{server.url}/v1", program=[sys.executable, "examples/openai_client.py"], env={"RAYSPEC_API_KEY": KEY}
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["sentiment"] in ("positive", "negative")


def test_a_busy_port_is_refused_before_loading(server):
    result = run("serve", "--port", server.port, "--target", "./nowhere")
    assert result.returncode == 1 and "Change --host or --port" in result.stderr


def test_cors_is_off_by_default(server):
    status, headers, _ = server.request("/v1/models", headers={"Origin": "https://chat.example.com"})
    assert status == 200 and "access-control-allow-origin" not in headers


def test_the_controls_do_not_exist_without_their_flag(server):
    paths = "/pause", "/sleep", "/update_weights_from_disk", "/v1/load_lora_adapter"
    assert {server.request(path, {})[0] for path in paths} == {404}
