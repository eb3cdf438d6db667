"""Gemma 4's format: its prompts, its thoughts, and the grammar of its arguments."""

import json

import jsonschema
import pytest

from rayspec import RequestError
from rayspec.frontend.parsers.tools.gemma4 import Gemma4
from tests.support.chats import Scripted, save_model
from tests.support.rig import Rig

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"function": {"name": "weather"}}]
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>'
RESULT = '<|tool_response><|"|>Cold<|"|><tool_response|>'


@pytest.fixture
def scripted():
    return Scripted("gemma4", True)


def test_an_answer_comes_back_as_it_was_written_and_the_turn_stays_open(scripted):
    body = {"messages": HELLO, "tools": TOOLS, "reasoning_effort": "high"}
    text = f"{THOUGHT}Wait.{CALL}"
    message = scripted.whole(CHAT, body, text + "<|tool_response>")["choices"][0]["message"]
    later = body | {"messages": [*HELLO, message, {"role": "tool", "content": "Cold"}]}
    assert scripted.prompt(CHAT, later) == f"{scripted.prompt(CHAT, body)}{text}{RESULT}<|channel>thought\n"
    message = scripted.whole(CHAT, later, "So.<channel|>Cold.<turn|>")["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("So.", "Cold.")


def test_an_empty_thought_after_a_result_is_dropped_without_being_asked(scripted):
    calls = [{"id": "c", "function": {"name": "weather", "arguments": "{broken"}}]
    body = {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Cold"}]}
    assert scripted.prompt(CHAT, body).endswith('call:weather{arguments:<|"|>{broken<|"|>}<tool_call|>' + RESULT)
    response = scripted.whole(CHAT, body, "<|channel>thought\n<channel|>Cold.")
    assert response["choices"][0]["message"] == {"role": "assistant", "content": "Cold."}


@pytest.mark.parametrize(("effort", "budget"), [(None, None), ("none", None), ("low", 1024), ("high", None)])
def test_an_effort_turns_thinking_on(scripted, effort, budget):
    body = {"messages": HELLO, "reasoning_effort": effort}
    logits_processors = scripted.service.chat(body).requests[0].sampling.logits_processors
    assert ("<|think|>" in scripted.prompt(CHAT, body)) == (effort in ("low", "high"))
    assert (logits_processors and logits_processors.unpack().thinking.budget) == budget


def test_it_can_be_named_for_another_template():
    scripted = Scripted("plain", reasoning="gemma4", tool_call="gemma4")
    message = scripted.whole(CHAT, {"messages": HELLO, "tools": TOOLS}, THOUGHT + CALL)["choices"][0]["message"]
    assert message["reasoning"] == "Hm."
    assert message["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo", "days": [1, 2]}'


def test_a_budget_ends_the_thought_and_the_schema_begins_after_it(tmp_path):
    rig = Rig(save_model(tmp_path, "gemma4", True))
    start, end = rig.encoder.tokenizer.convert_tokens_to_ids(["<|channel>", "<channel|>"])
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": {"a": 1}}}}
    body = {"messages": HELLO, "seed": 1, "thinking_token_budget": 4, "logit_bias": {start: 100, end: -100}}
    response = rig.respond(CHAT, body | {"response_format": schema})
    assert json.loads(response["choices"][0]["message"]["content"]) == {"a": 1}
    assert response["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4


def strict(parameters):
    function = {"name": "f", "parameters": parameters, "strict": True}
    return {"messages": HELLO, "tools": [{"function": function}], "tool_choice": "required"}


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
VALUES = [None, True, 0, 3, 2.5, "", "ab", "a,b}", [], [1], [1, 2], [1, 2, 3], [1, "a"], ["ab"], {}, {"a": 1}]
VALUES += [{"b": 1}, {"a": 1, "b": 2}, {"a": 1, "c": 3}, {"a": "x"}, {"next": {"next": {}}}, {"next": 1}]
NUMBERS = {"type": "object", "properties": {key: {"type": "integer"} for key in "cba"}, "additionalProperties": False}


@pytest.mark.parametrize("special", [True, None])
@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": ["string", "null"], "minLength": 1, "maxLength": 2},
        {"type": "integer", "minimum": 1},
        {"anyOf": [{"type": "number"}, {"type": "boolean"}], "maximum": 2.5},
        {"enum": ["", "ab", 3, [1, "a"], {"a": "x"}]},
        {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2},
        {"type": "array", "items": {"type": "integer"}, "minItems": 2},
        {"type": "array", "maxItems": 1},
        {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}], "minItems": 2, "maxItems": 2},
        {"type": "object", "additionalProperties": {"type": "integer"}},
        NUMBERS,
        NUMBERS | {"required": ["b"]},
        {"allOf": [{"$ref": "#/$defs/node"}]},
    ],
    ids=json.dumps,
)
def test_the_grammar_allows_the_values_that_jsonschema_does(schema, special):
    parameters = {"properties": {"x:y": schema}, "required": ["x:y"], "$defs": {"node": NODE}}
    scripted = Scripted("gemma4", special)
    validator = jsonschema.Draft202012Validator(parameters)
    allowed = [v for v in VALUES if scripted.allows(CHAT, strict(parameters), Gemma4().spell([("f", {"x:y": v})]))]
    assert allowed == [value for value in VALUES if validator.is_valid({"x:y": value})] != []


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"not": {"const": 1}}, "not at #/properties/x"),
        ({"$ref": "#", "required": ["x"]}, r"required at #/properties/x .*\$ref"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_in_a_strict_tool(scripted, schema, words):
    body = strict({"properties": {"x": schema}})
    with pytest.raises(RequestError, match=f"cannot enforce {words}"):
        scripted.prompt(CHAT, body)
    body["tools"][0]["function"]["strict"] = False
    assert scripted.allows(CHAT, body, "<|tool_call>call:f{x:{}}<tool_call|>")
