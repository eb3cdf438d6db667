"""gpt-oss's format: its prompts, and its grammars and budgets under a random model."""

import json
import re

import pytest

from rayspec import ConfigError, RequestError
from tests.support import tiny
from tests.support.chats import Scripted, save_model, tokenizer_with
from tests.support.rig import Rig

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"function": {"name": name}} for name in ("time", "date")]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": [{"a": 1}, {"b": 2}]}}}
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
ANSWER = f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.<|return|>"
SPLIT = {"role": "assistant", "content": "Yes.", "reasoning": "Hm.", "reasoning_content": "Hm."}


@pytest.fixture
def scripted():
    return Scripted("harmony", True)


def calling(*names, **fields):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(name, text):
    return {"role": "tool", "tool_call_id": name, "content": text}


def exchange(name, text):
    return (
        f" to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
        f'<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"{text}"{NEXT}'
    )


def after_hello(scripted, *messages):
    return scripted.prompt(CHAT, {"messages": [*HELLO, *messages], "tools": TOOLS}).partition(f"Hello{NEXT}")[2]


@pytest.mark.parametrize("special", [True, False])
def test_a_chat_is_split_without_being_asked_and_ends_at_return(special):
    scripted = Scripted("harmony", special)
    text = ANSWER + "Never sent."
    assert scripted.whole(CHAT, {"messages": HELLO}, text)["choices"][0]["message"] == SPLIT
    hidden = scripted.whole(CHAT, {"messages": HELLO, "include_reasoning": False}, text)
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": "Yes."}


def test_call_and_return_end_an_answer_unless_the_end_is_ignored(scripted):
    for ignored, ends in (False, ["<|im_end|>", "<|call|>", "<|return|>"]), (True, []):
        (request,) = scripted.service.chat({"messages": HELLO, "ignore_eos": ignored}).requests
        assert scripted.encoder.tokenizer.convert_ids_to_tokens(request.sampling.stop_token_ids) == ends


@pytest.mark.parametrize(
    "names", [{"reasoning": "openai_gptoss"}, {"tool_call": "openai"}, {"reasoning": "harmony", "tool_call": "harmony"}]
)
def test_either_name_chooses_the_whole_format(names):
    scripted = Scripted("qwen3", **names)
    response = scripted.whole(CHAT, {"messages": HELLO}, ANSWER)
    assert scripted.service.renderer.tool_format.name == "harmony" and response["choices"][0]["message"] == SPLIT


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("harmony", {"tool_call": "hermes"}),
        ("harmony", {"reasoning": "qwen3"}),
        ("plain", {"reasoning": "gemma4", "tool_call": "openai"}),
    ],
)
def test_it_cannot_be_mixed_with_another_format(template, names):
    with pytest.raises(ConfigError, match="harmony holds both the reasoning and the tool calls"):
        Scripted(template, **names)


def test_a_template_that_only_shares_the_end_tag_does_not_think():
    renderer = Scripted("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}").service.renderer
    assert (renderer.tags, renderer.tool_format.name) == (None, "hermes")


@pytest.mark.parametrize(
    ("effort", "shown", "budget"),
    [
        *((None, "medium", None), ("low", "low", None), ("high", "high", None)),
        *(("none", "low", 0), ("minimal", "low", 256), ("max", "high", None)),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_knows(scripted, effort, shown, budget):
    body = {"messages": HELLO, "reasoning_effort": effort}
    logits_processors = scripted.service.chat(body).requests[0].sampling.logits_processors
    assert f"Reasoning: {shown}<" in scripted.prompt(CHAT, body)
    assert (logits_processors and logits_processors.unpack().thinking.budget) == budget


def test_each_result_follows_its_own_call_and_the_reasoning_comes_first(scripted):
    messages = calling("time", "date", reasoning="Hm."), result("date", "May"), result("time", "Noon")
    assert after_hello(scripted, *messages) == f"{ANALYSIS}Hm.{NEXT}{exchange('time', 'Noon')}{exchange('date', 'May')}"


def test_text_beside_a_call_is_a_preamble_and_outlasts_the_turn(scripted):
    turn = calling("time", reasoning="Hm.", content="Wait."), result("time", "Noon")
    called = exchange("time", "Noon")
    assert after_hello(scripted, *turn) == f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}{called}"
    later = after_hello(scripted, *turn, SPLIT, {"role": "user", "content": "And?"})
    assert later == f"{FINAL}Wait.{NEXT}{called}{FINAL}Yes.<|end|><|start|>user<|message|>And?{NEXT}"


def test_a_result_without_a_call_is_the_users(scripted):
    prompt = scripted.prompt(CHAT, {"messages": [result("date", "May"), calling("time"), result("time", "Noon")]})
    assert prompt.endswith(f"user<|message|><tool_response>\nMay\n</tool_response>{NEXT}{exchange('time', 'Noon')}")


def test_a_tool_needs_no_description_and_may_have_any_default(scripted):
    tool = {"function": {"name": "roll", "parameters": {"properties": {"sides": {"enum": [6, 20], "default": 6}}}}}
    assert "roll: =6<|end|>" in scripted.prompt(CHAT, {"messages": HELLO, "tools": [tool]})


def test_with_no_tool_allowed_a_call_stays_text(scripted):
    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": "none"}
    response = scripted.whole(CHAT, body, "<|channel|>commentary to=functions.time<|message|>{}<|call|>")
    assert "time" not in scripted.prompt(CHAT, body)
    assert response["choices"][0]["message"] == {"role": "assistant", "content": "to=functions.time {}"}


def test_a_continued_message_goes_on_as_text(scripted):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "One,"}]}
    assert scripted.prompt(MESSAGES, body).endswith(f"{FINAL}One,")
    assert scripted.whole(MESSAGES, body, " two<|return|>")["content"] == [{"type": "text", "text": " two"}]
    assert scripted.allows(MESSAGES, body | {"structured_outputs": {"regex": " two"}}, " two")
    with pytest.raises(RequestError, match="continued cannot go on to a call"):
        scripted.prompt(MESSAGES, body | {"tools": [{"name": "a", "input_schema": {}}], "tool_choice": {"type": "any"}})


@pytest.mark.parametrize("special", [True, None])
def test_a_strict_tool_allows_text_or_a_preamble_and_a_valid_call_under_any_header(special):
    body = {"messages": HELLO, "tools": [{"function": {"name": "time", "strict": True}}]}
    scripted = Scripted("harmony", special)
    preamble = f"<|channel|>commentary<|message|>Wait.{NEXT}"
    assert scripted.allows(CHAT, body, f"{FINAL}Just <text>")
    for header in " to=functions.time<|channel|>commentary", "<|channel|>commentary to=functions.time":
        for kind in "", " json", "<|constrain|>json", " <|constrain|>json":
            assert scripted.allows(CHAT, body, f"<|start|>assistant{preamble}{header}{kind}<|message|>{{}}")
        assert not scripted.allows(CHAT, body, header + '<|message|>{"a": 1}')
        assert not scripted.allows(CHAT, body, header.replace("time", "date") + "<|message|>{}")
    assert not scripted.allows(CHAT, body | {"tool_choice": "required"}, f"{FINAL}No")


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    """Plain decoding, and speculation. "analysis" and the other words of a header take several tokens."""
    folder = tmp_path_factory.mktemp("harmony")
    tokenizer = tokenizer_with("harmony", True)
    target = save_model(folder / "target", "harmony", True)
    draft = tiny.save(tiny.blurred(tiny.model(vocab_size=len(tokenizer))), folder / "draft", with_tokenizer=tokenizer)
    return Rig(target), Rig(target, draft, 6)


def thinking(rig, bias):
    """A bias for the first token of "analysis", and against an end of the model's own."""
    channel, an, end = rig.encoder.tokenizer.convert_tokens_to_ids(["<|channel|>", "an", "<|end|>"])
    return {"logit_bias": {channel: 30, an: bias, end: -100}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": SCHEMA}, r'\{"a": 1\}|\{"b": 2\}'),
        ({"structured_outputs": {"regex": " [0-9]{3}"}}, " [0-9]{3}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, "x[0-9]"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "date"}}}, "date"),
    ],
)
@pytest.mark.parametrize("thinks", [True, False])
def test_a_constraint_holds_in_the_message_after_the_reasoning_or_without_any(rigs, fields, pattern, thinks):
    body = {"messages": HELLO, "seed": 3, "n": 3, "max_tokens": 120, "thinking_token_budget": 5} | fields
    plain, drafted = (rig.respond(CHAT, body | thinking(rig, 60 if thinks else -60)) for rig in rigs)
    for choice, other in zip(plain["choices"], drafted["choices"], strict=True):
        message = choice["message"]
        calls = choice["message"].get("tool_calls")
        assert re.fullmatch(pattern, calls[0]["function"]["name"] if calls else message["content"])
        assert (message["content"], message.get("reasoning")) == (
            other["message"]["content"],
            "an" * 5 if thinks else None,
        )
        assert not calls or isinstance(json.loads(calls[0]["function"]["arguments"]), dict)
    assert plain["usage"]["completion_tokens_details"]["reasoning_tokens"] == 15 * thinks


def test_under_a_budget_the_model_cannot_open_a_second_analysis(scripted):
    logits_processors = (
        scripted.service.chat({"messages": HELLO, "thinking_token_budget": 5})
        .requests[0]
        .sampling.logits_processors.unpack()
    )
    assert [*map(scripted.encoder.tokenizer.decode, logits_processors.bad_words)] == ["<|start|>assistant<|channel|>an"]


def test_an_answer_that_owes_its_json_cannot_end_while_it_thinks(rigs):
    rig = rigs[0]
    body = {"messages": HELLO, "seed": 1, "thinking_token_budget": 2, "response_format": SCHEMA}
    ends = dict.fromkeys(rig.encoder.tokenizer.convert_tokens_to_ids(["<|call|>", "<|return|>"]), 100)
    message = rig.respond(CHAT, body | {"logit_bias": thinking(rig, 60)["logit_bias"] | ends})["choices"][0]["message"]
    assert message["reasoning"] == "anan" and json.loads(message["content"]) in ({"a": 1}, {"b": 2})
