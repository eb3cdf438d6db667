"""Reasoning through the real scheduler and workers. A bias makes the random model think."""

import json

import pytest

from tests.support import tiny
from tests.support.chats import Scripted, save_model, tokenizer_with
from tests.support.rig import Rig

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": [{"a": 1}, {"b": 2}]}}}
THOUGHT = "<think>\nHm.\n</think>\n\nYes."


@pytest.fixture(scope="module", params=[True, None], ids=["tags are tokens", "tags are text"])
def rigs(request, tmp_path_factory):
    """Plain decoding, and then ways of speculating."""
    folder = tmp_path_factory.mktemp("thinks")
    tokenizer = tokenizer_with("always thinks", request.param)
    target = save_model(folder / "target", "always thinks", request.param)
    draft = tiny.save(tiny.blurred(tiny.model(vocab_size=len(tokenizer))), folder / "draft", with_tokenizer=tokenizer)
    return [
        lambda: Rig(target),
        lambda: Rig(target, draft, 6),
        lambda: Rig(target, draft, 9, speculation={"tree": True}),
        lambda: Rig(target, draft, speculation={"overlap": "ahead"}, blocks=12),
    ]


@pytest.mark.parametrize("budget", [0, 1, 13])
def test_a_budget_ends_the_reasoning_exactly_and_the_grammar_begins_after_it(rigs, budget):
    body = {"messages": HELLO, "seed": 3, "n": 4, "max_tokens": 60, "response_format": SCHEMA, "return_token_ids": True}
    bias = {"logit_bias": {str(each): -100 for each in range(331, len(rigs[0]().encoder.tokenizer)) if each != 332}}
    plain, *others = (rig().respond(CHAT, body | bias | {"thinking_token_budget": budget}) for rig in rigs)
    tokenizer = rigs[0]().encoder.tokenizer
    counts = []
    for choice in plain["choices"]:
        tokens = choice["token_ids"]
        end = next(n for n in range(60) if tokenizer.decode(tokens[n:]).startswith("</think>"))
        assert end < budget or tokenizer.decode(tokens[budget:]).startswith("\n</think>")
        counts.append(min(end, budget))
        assert json.loads(choice["message"]["content"]) in ({"a": 1}, {"b": 2})
        assert choice["message"].get("reasoning", "") == tokenizer.decode(tokens[: counts[-1]]).strip(" \t\n\r\v\f")
    assert max(counts) == budget and plain["usage"]["completion_tokens_details"]["reasoning_tokens"] == sum(counts)
    assert all(each["choices"] == plain["choices"] for each in others)
    assert others[0]["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0


@pytest.mark.parametrize("special", [True, False, None])
def test_under_a_schema_the_model_chooses_whether_to_think(tmp_path, special):
    rig = Rig(save_model(tmp_path, "qwen3", special))
    start = rig.encoder.encode_text("<think>", False)[0]
    body = {"messages": HELLO, "seed": 1, "response_format": SCHEMA, "thinking_token_budget": 5, "max_tokens": 60}
    for bias in 100, -100:
        response = rig.respond(CHAT, body | {"logit_bias": {start: bias}})
        assert json.loads(response["choices"][0]["message"]["content"]) in ({"a": 1}, {"b": 2})
        assert bool(response["usage"]["completion_tokens_details"]["reasoning_tokens"]) == (bias > 0)


def test_an_answer_that_owes_its_json_cannot_end_while_it_thinks(rigs):
    body = {"messages": HELLO, "seed": 1, "logit_bias": {tiny.END: 100}, "thinking_token_budget": 4}
    assert rigs[0]().respond(CHAT, body)["choices"][0]["message"]["content"] == ""
    assert json.loads(rigs[0]().respond(CHAT, body | {"response_format": SCHEMA})["choices"][0]["message"]["content"])


@pytest.mark.parametrize("special", [True, False, None])
def test_a_chat_is_split_only_if_the_server_or_the_request_asks(special):
    def message(fields, **parsers):
        response = Scripted("qwen3", special, **parsers).whole(CHAT, {"messages": HELLO} | fields, THOUGHT)
        return response["choices"][0]["message"]

    split = {"role": "assistant", "content": "Yes.", "reasoning": "Hm.", "reasoning_content": "Hm."}
    assert message({}) == {"role": "assistant", "content": "\nHm.\n\n\nYes." if special else THOUGHT}
    assert message({}, reasoning="auto") == message({}, reasoning="qwen3") == split
    for fields in {"reasoning_effort": "high"}, {"include_reasoning": True}, {"thinking_token_budget": -1}:
        assert message(fields) == split
    assert message({"include_reasoning": False}) == {"role": "assistant", "content": "Yes."}


@pytest.mark.parametrize(
    ("template", "fields", "ending", "budget"),
    [
        ("qwen3", {"reasoning_effort": "none"}, "</think>\n\n", None),
        ("always thinks", {"reasoning_effort": "none"}, "<think>\n", 0),
        ("qwen3", {"reasoning_effort": "low"}, "assistant\n", 1024),
        ("qwen3", {"reasoning_effort": "low", "thinking_token_budget": 7}, "assistant\n", 7),
        ("qwen3", {"reasoning_effort": "high"}, "assistant\n", None),
        ("{{ messages[0].content }} </think> {{ reasoning_effort }}", {"reasoning_effort": "low"}, "low", None),
        ("plain", {"thinking_token_budget": 7}, "assistant\n", None),
    ],
)
def test_an_effort_steers_the_template_or_else_sets_a_budget(template, fields, ending, budget):
    scripted = Scripted(template)
    body = {"messages": HELLO} | fields
    logits_processors = scripted.service.chat(body).requests[0].sampling.logits_processors
    assert (
        scripted.prompt(CHAT, body).endswith(ending)
        and (logits_processors and logits_processors.unpack().thinking.budget) == budget
    )


@pytest.mark.parametrize(("begun", "content"), [("<think>\nSo", "b"), ("So", "a</think>b")])
def test_a_continued_message_is_reasoning_only_if_it_is_inside_the_tags(begun, content):
    body = {"messages": [*HELLO, {"role": "assistant", "content": begun}], "continue_final_message": True}
    response = Scripted("qwen3", reasoning="auto").whole(CHAT, body, "a</think>b")
    assert response["choices"][0]["message"]["content"] == content


def test_a_template_that_opens_the_reasoning_and_writes_calls_in_xml_needs_no_names():
    tools = [{"function": {"name": "time", "parameters": {"properties": {"utc": {"type": "boolean"}}}}}]
    text = (
        "Hm.\n</think>\n\n<tool_call>\n<function=time>\n<parameter=utc>\nTrue\n</parameter>\n</function>\n</tool_call>"
    )
    response = Scripted("qwen3.5", False, reasoning="auto").whole(CHAT, {"messages": HELLO, "tools": tools}, text)
    message = response["choices"][0]["message"]
    assert message["reasoning"] == "Hm."
    assert message["tool_calls"][0]["function"] == {"name": "time", "arguments": '{"utc": true}'}
