"""The grammars of tool calls, followed by a random model: whatever it writes must parse, and match the schemas."""

import json
from functools import partial

import jsonschema
import pytest

from rayspec import RequestError
from tests.support.chats import Scripted, save_model
from tests.support.rig import Rig

CHAT = "/v1/chat/completions"
PARAMETERS = {
    "properties": {
        "unit": {"$ref": "#/$defs/u"},
        "zip": {"type": "string", "pattern": "^[0-9]/[a-c]$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/u"}, "maxItems": 2},
    },
    "required": ["unit", "note"],
    "additionalProperties": False,
    "$defs": {"u": {"enum": ["C", "°F"]}},
}
TIME = {"type": "function", "function": {"name": "time"}}
TOOLS = [{"function": {"name": "weather", "parameters": PARAMETERS}}, TIME]
BOOLEAN = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
CASES = [("hermes", False), ("llama3", None), ("mistral", True), ("qwen3_coder", False), ("glm47", True)]
CASES += [("harmony", True), ("gemma4", True)]
MORE = [("hermes", True), ("hermes", None), ("mistral list", True), ("qwen3_coder", None), ("glm45", None)]
MORE += [("harmony", None), ("gemma4", None)]


@pytest.fixture(
    scope="module", params=[*CASES, *(pytest.param(each, marks=pytest.mark.slow) for each in MORE)], ids=str
)
def rig(request, tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("tools"), *request.param)
    return Rig(model, model)


def answers(rig, **body):
    """The content and the calls of each answer that has ended by itself."""
    common = {"messages": [{"role": "user", "content": "hi"}], "tools": TOOLS, "temperature": 3}
    common["thinking_token_budget"] = 8
    choices = rig.respond(CHAT, common | {"seed": 0, "n": 20} | body)["choices"]
    messages = [each["message"] for each in choices if each["finish_reason"] != "length"]
    return [(each["content"], [call["function"] for call in each.get("tool_calls", [])]) for each in messages]


def test_a_required_call_is_valid(rig):
    results = answers(rig, tool_choice="required", temperature=100)
    assert {call["name"] for _, calls in results for call in calls} == {"weather", "time"}
    for content, calls in results:
        assert calls and not content
        for call in calls:
            jsonschema.validate(
                json.loads(call["arguments"]), PARAMETERS if call["name"] == "weather" else {"const": {}}
            )


def test_a_named_tool_is_called_once(rig):
    assert answers(rig, tool_choice=TIME) == [(None, [{"name": "time", "arguments": "{}"}])] * 20


def test_only_the_allowed_tools_are_called(rig):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TIME]}}
    assert {call["name"] for _, calls in answers(rig, tool_choice=choice) for call in calls} == {"time"}


def test_with_a_response_format_the_answer_is_a_call_or_matches_it(rig):
    results = answers(rig, response_format=BOOLEAN, tools=[TIME])
    assert len(results) > 10 and all(bool(calls) != (content in ("true", "false")) for content, calls in results)


def test_a_model_that_wants_to_write_a_sentence_gives_the_json_and_does_not_call_again(tmp_path):
    rig = Rig(save_model(tmp_path, "hermes", False))
    word, call = rig.encoder.tokenizer.convert_tokens_to_ids(["T", "<tool_call>"])
    for bias, calls in ({word: 60, call: 30}, False), ({word: 30, call: 60}, True):
        results = answers(rig, response_format=BOOLEAN, logit_bias=bias, temperature=1, parallel_tool_calls=False)
        assert [bool(some) for _, some in results] == [calls] * 20


@pytest.mark.parametrize(
    ("template", "special"), [each for each in CASES + MORE if each[0] not in ("llama3", "harmony")], ids=str
)
def test_a_strict_tool_allows_text_and_then_a_valid_call(template, special):
    scripted = Scripted(template, special)
    tools = [{"function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}]
    allows = partial(scripted.allows, CHAT, {"messages": [{"role": "user", "content": "hi"}], "tools": tools})
    right, wrong = (scripted.service.renderer.tool_format.spell([("weather", {"unit": u, "note": ""})]) for u in "CK")
    assert allows("Just text <") and allows(right) and allows(f"Let me look <it up>.\n{right}")
    assert not allows(wrong) and not allows(f"Let me look.\n{wrong}")


def test_a_choice_of_a_tool_that_is_not_listed_is_refused():
    allowed = {"type": "allowed_tools", "allowed_tools": {"tools": [{"function": {"name": "other"}}]}}
    for tools, choice in ([], "required"), (TOOLS, {"function": {"name": "other"}}), (TOOLS, allowed):
        with pytest.raises(RequestError, match="does not list"):
            Scripted("hermes").prompt(
                CHAT, {"messages": [{"role": "user", "content": ""}], "tools": tools, "tool_choice": choice}
            )
