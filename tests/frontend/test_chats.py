"""What a conversation's prompt holds, under templates with the quirks of published ones."""

import codecs
import datetime
import json
import re
from collections import Counter
from random import Random

import pytest

from rayspec import ConfigError, RayspecError, RequestError
from rayspec.api.errors import ApiError
from rayspec.config.settings import build_config
from rayspec.frontend.pairing import read_pair
from rayspec.frontend.prompts import PromptEncoder
from rayspec.frontend.structured_output.grammars import GrammarCompiler
from tests.support import tiny
from tests.support.bodies import body_for
from tests.support.chats import TEMPLATES, Scripted, encoder_with
from tests.support.rig import service_of

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
HELLO = [{"role": "user", "content": "Hello"}]


def call(city):
    return {"id": f"call_{city}", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}


HISTORY = [
    {"role": "system", "content": "Rule one."},
    {"role": "developer", "content": "Rule two."},
    {"role": "user", "content": "Question?"},
    {"role": "assistant", "content": "Let me look.", "tool_calls": [call("Oslo"), call("Lima")]},
    {"role": "tool", "tool_call_id": "call_Oslo", "content": "Cold"},
    {"role": "tool", "tool_call_id": "call_Lima", "content": "Warm"},
    {"role": "system", "content": "Rule three."},
]


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("template", TEMPLATES)
def test_every_template_shows_the_whole_history_in_order(template, tools):
    prompt = Scripted(template).prompt(CHAT, {"messages": HISTORY, "tools": tools})
    texts = ["Rule one.", "Rule two.", "Question?", "Let me look.", "Oslo", "Lima", "Cold", "Warm", "Rule three."]
    if paired := template == "harmony":  # each result follows its own call, and names the tool
        texts[5:7] = "Cold", "Lima"
    assert re.findall("|".join(map(re.escape, texts)), prompt) == texts
    assert prompt.count("weather") == 2 + 2 * paired + bool(tools)


@pytest.mark.parametrize("template", ["named", "smollm3"])
def test_the_python_api_keeps_a_call_that_the_template_would_drop(template):
    encoder = encoder_with(template)
    assert "Oslo" in encoder.tokenizer.decode(encoder.encode(HISTORY[2:6]))


@pytest.mark.parametrize(
    ("template", "name"),
    [
        *((each, "hermes") for each in ("hermes", "smollm3", "named")),
        *(("llama3", "llama3_json"), ("mistral", "mistral"), ("mistral list", "mistral")),
        *(("qwen3_coder", "qwen3_coder"), ("glm45", "glm45"), ("glm47", "glm45")),
        ("harmony", "harmony"),
    ],
)
def test_the_format_is_the_templates_own_and_a_call_comes_back_as_it_was_written(template, name):
    scripted = Scripted(template)
    body = {"messages": HELLO, "tools": TOOLS}
    tool_format = scripted.service.renderer.tool_format
    first = scripted.prompt(CHAT, body)
    text = tool_format.spell([("weather", {"city": "Oslo", "days": [1, 2]})])
    assert tool_format.name == name and "You can use" not in first
    message = scripted.whole(CHAT, body, text)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Cold"}
    assert scripted.prompt(CHAT, body | {"messages": [*HELLO, message, result]}).startswith(first + text)


def test_a_tag_in_a_comment_does_not_choose_the_format():
    prompt = Scripted("{# <tool_call> #}" + tiny.CHAT_TEMPLATE).prompt(CHAT, {"messages": HELLO, "tools": TOOLS})
    assert "You can use these functions" in prompt and "weather" in prompt


def test_a_template_without_tools_gets_the_prompt_that_it_got_in_the_first_release():
    prompt = Scripted("plain").prompt(CHAT, {"messages": HISTORY[2:6], "tools": TOOLS})
    assert prompt == (
        '<|im_start|>system\nYou can use these functions:\n{"name": "weather", "parameters": {"type": "object"}}\n'
        'To use one, write <tool_call>, then a JSON object with its "name" and its "arguments", then </tool_call>.'
        "<|im_end|>\n<|im_start|>user\nQuestion?<|im_end|>\n<|im_start|>assistant\nLet me look.\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nCold\n</tool_response><|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nWarm\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_named_parser_is_taught_where_the_template_has_another_or_none():
    body = {"messages": HISTORY[2:6], "tools": TOOLS}
    taught = Scripted("plain", tool_call="qwen3_coder")
    assert "<function=function_name>" in (prompt := taught.prompt(CHAT, body)) and "<function=weather>" in prompt
    assert "[TOOL_CALLS]" not in Scripted("mistral", tool_call="hermes").prompt(CHAT, body)
    assert taught.service.fingerprint != Scripted("plain").service.fingerprint == "fp"
    with pytest.raises(ConfigError, match=r"no tool call parser 'pythonic'.*hermes"):
        Scripted("plain", tool_call="pythonic")


def test_a_verbosity_is_asked_for_in_the_system_message():
    assert "system\nKeep your answers short." in Scripted("plain").prompt(CHAT, {"messages": HELLO, "verbosity": "low"})


def test_a_role_that_the_template_leaves_out_is_refused():
    messages = [*HELLO, {"role": "narrator", "content": "Later"}]
    with pytest.raises(RequestError, match="message 1, whose role is 'narrator'"):
        Scripted("hermes").prompt(CHAT, {"messages": messages})
    with pytest.raises(RequestError, match="narrator"):
        encoder_with("hermes").encode(messages)
    assert "narrator\nLater" in Scripted("plain").prompt(CHAT, {"messages": messages})


def test_beside_tools_the_prompt_shows_the_answers_schema():
    body = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "Q"}}}}
    assert '{"title": "Q"}' in Scripted("hermes").prompt(CHAT, body | {"tools": TOOLS})
    assert "title" not in Scripted("hermes").prompt(CHAT, body)


@pytest.mark.parametrize(("template", "gap"), [("qwen3", "\n\n"), ("smollm3", "\n")])
def test_reasoning_that_is_sent_back_stands_as_it_was_written(template, gap):
    scripted = Scripted(template, reasoning="auto")
    text = f"<think>\nHm.\n</think>{gap}Yes."
    message = scripted.whole(CHAT, {"messages": HELLO}, text)["choices"][0]["message"]
    for key in "reasoning", "reasoning_content":
        later = [*HELLO, {"role": "assistant", "content": "Yes.", key: message[key]}, *HELLO]
        assert scripted.prompt(CHAT, {"messages": later}).startswith(scripted.prompt(CHAT, {"messages": HELLO}) + text)


def test_the_date_can_be_fixed_for_a_request_or_an_engine():
    assert (
        Scripted("smollm3").prompt(CHAT, {"messages": HELLO, "template_date": "2001-02-03"}).startswith("03 February")
    )
    own = encoder_with("smollm3")
    date = build_config({"target.template_date": "2004-05-06"}).target.template_date
    encoder = PromptEncoder(own.tokenizer, own.vocab_size, own.vocabulary, 512, date=date)
    tokens = service_of(encoder).chat({"messages": HELLO}).requests[0].prompt
    assert tokens == encoder.encode(HELLO) and own.tokenizer.decode(tokens).startswith("06 May 2004")
    assert str(datetime.date.today().year) in own.tokenizer.decode(own.encode(HELLO))


TEMPLATE = "{% for m in messages %}\n¿{{ m.content }}?\n{% endfor %}\n"


@pytest.mark.parametrize(
    "data",
    [
        TEMPLATE.encode(),
        codecs.BOM_UTF8 + TEMPLATE.replace("\n", "\r\n").encode(),
        TEMPLATE.encode("utf-16"),
        json.dumps({"chat_template": TEMPLATE}).encode(),
        json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}).encode(),
    ],
)
def test_a_template_file_replaces_the_models_however_it_was_saved(models, tmp_path, data):
    (path := tmp_path / "template").write_bytes(data)
    pair = read_pair(build_config({"target": {"model": models.target, "chat_template": path}}))
    assert pair.tokenizer.apply_chat_template(HELLO, tokenize=False) == "¿Hello?\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "holds no chat template"),
        (b'{"model_max_length": 5}', "holds no chat template"),
        (b'{"chat_template": "{{ messages[0].content }}",}', "not valid JSON"),
        (f"```jinja\n{TEMPLATE}\n```".encode(), "Markdown fence"),
        (b"{% for %}", "cannot render"),
        (b"Just words", "does not show the message"),
        (TEMPLATE.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_template_file_that_cannot_work_is_refused(models, tmp_path, data, cause):
    if data is not None:
        (tmp_path / "template").write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        read_pair(build_config({"target": {"model": models.target, "chat_template": tmp_path / "template"}}))


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_body_is_prepared_or_refused_under_any_template(template, monkeypatch):
    service = Scripted(template, True, reasoning="auto").service
    monkeypatch.setattr(GrammarCompiler, "compile", lambda _, kind, source: "")  # it has tests of its own
    statuses = Counter()
    for seed in range(300):
        route = [CHAT, "/v1/responses", "/v1/messages"][seed % 3]
        if isinstance(body := body_for(route, Random(f"{template}{seed}")), dict):
            try:
                statuses[type(service.routes[route](body))] += 1
            except RayspecError as error:
                assert ApiError.of(error).status < 500
    assert len(statuses) == 3
