"""The three protocols, against their SDKs' own types and accumulators, and against each other."""

import json

import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai import omit
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from rayspec import RequestError
from rayspec.api.errors import ApiError
from rayspec.frontend.outputs import Output
from rayspec.protocol import Stats
from tests.support.chats import Scripted, save_model
from tests.support.rig import Rig

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)
MESSAGES_EVENT = TypeAdapter(RawMessageStreamEvent)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 4}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Look it up.", "parameters": PARAMETERS}
OSLO = {"city": "Oslo"}
SCHEMA = {"type": "boolean"}
ANSWER = (
    '<think>\nHm, so.\n</think>\n\nLet me look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
    '</tool_call>\n<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>'
)
BLOCKS = ["Hm, so.", "Let me look.", OSLO, {"city": "東京"}]
ANSWERS = {  # each up to the token that ends it
    "qwen3": (ANSWER + "<|im_end|>", BLOCKS),
    "harmony": (
        "<|channel|>analysis<|message|>\nHm, so.\n<|end|><|start|>assistant<|channel|>commentary<|message|>Let me look."
        '<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": '
        '"Oslo"}<|call|>',
        BLOCKS[:3],
    ),
    "gemma4": (
        '<|channel>thought\nHm, so.\n<channel|>Let me look.<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
        '<|tool_call>call:weather{city:<|"|>東京<|"|>}<tool_call|><|tool_response>',
        BLOCKS,
    ),
}
HELLO = [{"role": "user", "content": "Hello"}]

# One conversation, in each protocol
BODIES = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be kind."},
            *HELLO,
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "content": "Wait.",
                "tool_calls": [{"id": "c", "function": {"name": "weather", "arguments": json.dumps(OSLO)}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Cold"},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "include_reasoning": True,
    },
    RESPONSES: {
        "instructions": "Be kind.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
            {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": json.dumps(OSLO)},
            {"type": "function_call_output", "call_id": "c", "output": "Cold"},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {},
    },
    MESSAGES: {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=12345;"},
            {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            *HELLO,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "c", "name": "weather", "input": OSLO},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "Cold"}]},
                    {"type": "text", "text": "And?"},
                ],
            },
        ],
        "tools": [{"name": "weather", "description": "Look it up.", "input_schema": PARAMETERS}],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "u"},
    },
}
THINKING = {route: body | {"chat_template_kwargs": {"enable_thinking": True}} for route, body in BODIES.items()}
BUDGET = {"thinking_token_budget": 5}
VARIANTS = [
    ({}, {}, {}),
    ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
    (
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    ),
    (
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}, **BUDGET, "reasoning_effort": "high"},
        {"tool_choice": {"type": "function", "name": "weather"}, **BUDGET, "reasoning": {"effort": "high"}},
        {"tool_choice": {"type": "tool", "name": "weather"}, "thinking": {"type": "enabled", "budget_tokens": 5}},
    ),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "reasoning_effort": "none"},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}, "reasoning": {"effort": "none"}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}, "thinking": {"type": "disabled"}},
    ),
    ({"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}, {"output_config": {"effort": "low"}}),
]


@pytest.fixture
def scripted():
    return Scripted("qwen3", True)


@pytest.mark.parametrize("template", ["qwen3", "harmony", "gemma4"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_one_conversation_is_the_same_request_in_every_protocol(template, variant):
    scripted = Scripted(template, True)
    common = {"seed": 7, "temperature": 0.5, "top_p": 0.9, "max_tokens": 50}
    made = []
    for (route, body), own in zip(BODIES.items(), variant, strict=True):
        (request,) = scripted.service.routes[route](body | own | common).requests
        request.id = ""
        made.append(request)
    assert made[0] == made[1] == made[2]
    assert scripted.service.count_tokens(BODIES[MESSAGES] | variant[2]) == {"input_tokens": len(made[0].prompt)}


def from_chat(scripted, streamed, answer):
    if streamed:
        state = ChatCompletionStreamState()
        body = THINKING[CHAT] | {"stream_options": {"include_usage": True}}
        for event in scripted.events(CHAT, body, answer):
            state.handle_chunk(ChatCompletionChunk.model_validate(event))
        response = state.get_final_completion()
    else:
        response = ChatCompletion.model_validate(scripted.whole(CHAT, THINKING[CHAT], answer))
    message = response.choices[0].message
    usage = response.usage
    assert response.choices[0].finish_reason == "tool_calls" and message.reasoning == message.reasoning_content
    calls = [json.loads(each.function.arguments) for each in message.tool_calls]
    counts = usage.prompt_tokens, usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens
    return [message.reasoning, message.content, *calls], counts


def from_responses(scripted, streamed, answer):
    if streamed:
        state = ResponseStreamState(input_tools=omit, text_format=omit)
        events = [*map(RESPONSES_EVENT.validate_python, scripted.events(RESPONSES, THINKING[RESPONSES], answer))]
        assert [each.sequence_number for each in events] == [*range(len(events))]
        for event in events:
            state.handle_event(event)
        response = events[-1].response
        assert [each.item for each in events if each.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = [each.delta for each in events if each.type.endswith(".delta") and each.item_id == item.id]
            assert len(deltas) > 1 and "".join(deltas) == (getattr(item, "arguments", "") or item.content[0].text)
    else:
        response = Response.model_validate(scripted.whole(RESPONSES, THINKING[RESPONSES], answer))
    reasoning, _, *calls = response.output
    usage = response.usage
    assert response.status == "completed" and len({each.call_id for each in calls}) == len(calls)
    counts = usage.input_tokens, usage.output_tokens, usage.output_tokens_details.reasoning_tokens
    return [reasoning.content[0].text, response.output_text, *(json.loads(each.arguments) for each in calls)], counts


def from_messages(scripted, streamed, answer):
    if streamed:
        message = None
        buffers = {}
        for event in map(MESSAGES_EVENT.validate_python, scripted.events(MESSAGES, THINKING[MESSAGES], answer)):
            message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
        assert event.type == "message_stop"
    else:
        message = Message.model_validate(scripted.whole(MESSAGES, THINKING[MESSAGES], answer))
    thinking, text, *calls = message.content
    usage = message.usage
    assert message.stop_reason == "tool_use"
    counts = usage.input_tokens, usage.output_tokens, usage.output_tokens_details.thinking_tokens
    return [thinking.thinking, text.text, *(each.input for each in calls)], counts


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("read", [from_chat, from_responses, from_messages])
@pytest.mark.parametrize("template", ANSWERS)
def test_every_event_has_its_sdks_type_and_they_add_up_to_the_answer(template, read, streamed):
    text, blocks = ANSWERS[template]
    scripted = Scripted(template, True)
    prompt = scripted.service.chat(THINKING[CHAT]).requests[0].prompt
    answer, reasoning = (len(scripted.encoder.encode_text(each, False)) for each in (text, "\nHm, so.\n"))
    assert read(scripted, streamed, text + " Never sent.") == (blocks, (len(prompt), answer, reasoning))


def test_an_answer_that_is_cut_off_says_so(scripted):
    text = ANSWER.partition("slo")[0]
    *_, last = map(RESPONSES_EVENT.validate_python, scripted.events(RESPONSES, BODIES[RESPONSES], text, "length"))
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [each.status for each in last.response.output] == ["completed", "completed", "incomplete"]
    count = len(scripted.encoder.encode_text(text, False))
    for most, reason in (count, "max_tokens"), (10**6, "model_context_window_exceeded"):
        message = scripted.whole(MESSAGES, BODIES[MESSAGES] | {"max_tokens": most}, text, "length")
        assert Message.model_validate(message).stop_reason == reason


def test_a_message_names_its_stop_sequence_and_can_go_on_from_the_assistants_words(scripted):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "One,"}], "stop_sequences": ["four", "three"]}
    message = scripted.whole(MESSAGES, body, " two, three, four")
    assert scripted.prompt(MESSAGES, body).endswith("assistant\nOne,")
    assert message["content"] == [{"type": "text", "text": " two, "}]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "three")


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_a_stream_that_spans_an_update_names_its_weights_as_the_whole_answer_does(scripted, route):
    pieces = [
        Output("a", [5], reason, 0, reason and Stats(), [], fingerprint=f"fp_{version}", weights_version=version)
        for version, reason in ((3, None), (3, None), (4, "length"))
    ]
    whole = scripted.service.routes[route](BODIES[route]).response((0, piece) for piece in pieces)
    call = scripted.service.routes[route](BODIES[route] | {"stream": True})
    events = [event for piece in pieces for event in call.chunks(0, piece)]
    end = events[-1]["response"] if route == RESPONSES else events[-2]
    for body in whole, end:
        assert (body["weights_version"], body["weights_spans"]) == (4, [(3, 2), (4, 1)])
    assert end["system_fingerprint"] == whole["system_fingerprint"] not in ("fp_3", "fp_4")


def test_a_failed_stream_ends_with_its_protocols_event(scripted):
    error = ApiError(503, "It broke.")
    failed = RESPONSES_EVENT.validate_python(scripted.service.responses(BODIES[RESPONSES]).failure(error))
    assert (failed.type, failed.response.error.message) == ("response.failed", "It broke.")
    failed = ErrorResponse.model_validate(scripted.service.messages(BODIES[MESSAGES]).failure(error))
    assert (failed.error.type, failed.error.message) == ("api_error", "It broke.")


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: .* send the whole conversation"),
        (RESPONSES, {"conversation": "c"}, "stores nothing"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "r"}]}, "stores nothing"),
        (RESPONSES, {"input": [{"type": "function_call_output"}]}, "input.0: .*call_id"),
        (RESPONSES, {"input": []}, "input: give a text"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "images"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "no 'web_search' tool"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "no logprobs"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "give a schema"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "no 'web_search_20250305' tool"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0: .*'image'"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "give a name"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clears nothing"),
        (MESSAGES, {"mcp_servers": []}, "mcp_servers"),
        (CHAT, {"prediction": {"type": "content"}}, "prediction: give the text"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(scripted, route, fields, words):
    with pytest.raises(RequestError, match=words):
        scripted.service.routes[route](BODIES[route] | fields)


def test_a_later_turn_reuses_the_kv_of_the_whole_earlier_one(tmp_path):
    rig = Rig(
        save_model(tmp_path, "qwen3", False),
    )
    body = {"input": HELLO, "seed": 1}
    only_marks = dict.fromkeys(rig.encoder.encode_text("#@", False), 100)
    first = rig.respond(RESPONSES, body | {"structured_outputs": {"regex": "[#@]{60}"}, "logit_bias": only_marks})
    second = rig.respond(RESPONSES, body | {"input": [*HELLO, *first["output"], *HELLO], "max_output_tokens": 1})
    computed = first["usage"]["total_tokens"] - 1
    assert second["usage"]["input_tokens_details"]["cached_tokens"] == computed // 16 * 16 > 60
