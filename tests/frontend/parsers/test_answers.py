"""Each parser, on texts that are cut in every way."""

import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.answers import AnswerFormat, AnswerParser
from rayspec.frontend.parsers.tools.gemma4 import Gemma4
from rayspec.frontend.parsers.tools.glm import Glm
from rayspec.frontend.parsers.tools.harmony import Harmony
from rayspec.frontend.parsers.tools.hermes import Hermes
from rayspec.frontend.parsers.tools.llama3 import Llama3
from rayspec.frontend.parsers.tools.mistral import Mistral
from rayspec.frontend.parsers.tools.qwen3_coder import Qwen3Coder
from rayspec.protocol import Thinking

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
    "rain": {"type": "boolean"},
    "stops": {"type": "array"},
}
TOOLS = {"a": Tool("a", None, {"properties": PROPERTIES, "$defs": {"text": {"type": "string"}}}), "ab": Tool("ab")}
FORMATS = [Hermes(), Llama3(), Mistral(), Mistral(uses_json_list=False), Qwen3Coder(), Glm(), Glm(""), Gemma4()]
THINK = Thinking("<think>", "</think>")

A = ("a", {"city": "東京 </tool_call>"})
B = ("ab", {})
HERMES_A = '<tool_call>\n{"name": "a", "arguments": {"city": "東京 </tool_call>"}}\n</tool_call>'
HERMES_B = '<tool_call>{"arguments": {}, "name": "ab"}</tool_call>'
LLAMA_A = '{"name": "a", "parameters": {"city": "東京 </tool_call>"}}'
UNKNOWN = '<tool_call>{"name": "other"}</tool_call>'
TYPED = "a", {"city": "12", "days": 3, "note": None, "rain": True, "stops": [1, "x"], "extra": {"k": 1.5}}
TYPED_TEXTS = {"city": "12", "days": "3", "note": "None", "rain": "True", "stops": '[1, "x"]', "extra": '{"k": 1.5}'}
XML = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in TYPED_TEXTS.items())
GLM = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{text}</arg_value>" for key, text in TYPED_TEXTS.items())


def parse(tool_format, parts, streamed=True, thinking=None, single=False):
    """The answer's blocks: (kind, text) for reasoning and text, and (name, arguments) for a call."""
    parser = AnswerParser(AnswerFormat(thinking, True, tool_format, TOOLS, single), streamed)
    blocks = []
    for number, part in enumerate(parts, 1):
        for delta in parser.feed(part, number == len(parts)):
            if delta.name or not blocks or blocks[-1][2] != delta.kind:
                blocks.append([delta.name or delta.kind, "", delta.kind])
            blocks[-1][1] += delta.text
    return [(label, text) for label, text, _ in blocks]


def every_way(tool_format, text, **options):
    """The result for the whole text, which every cut of it must give too."""
    whole = parse(tool_format, [text], **options)
    for size in range(1, len(text)):
        assert parse(tool_format, [text[n : n + size] for n in range(0, len(text), size)], **options) == whole
        assert parse(tool_format, [text[:size], "", text[size:], ""], **options) == whole
    return [(label, json.loads(text) if label in TOOLS else text) for label, text in whole]


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("tool_format", "text", "blocks"),
    [
        (Hermes(), f"Let me look.\n{HERMES_A}\n{HERMES_B}\n", [("text", "Let me look."), A, B]),
        (Hermes(), f"{HERMES_A} and then ", [A, ("text", "and then ")]),
        (Hermes(), HERMES_B.removesuffix("</tool_call>"), [B]),
        (Hermes(), '<tool_call>{"name": "a", "arguments": "{\\"days\\": 1}"}', [("a", {"days": 1})]),
        (Hermes(), '<tool_call>{"name": "a", "arguments": {"city": "x\ny\\"}"}}', [("a", {"city": 'x\ny"}'})]),
        (Hermes(), f"{UNKNOWN} {HERMES_B}", [("text", UNKNOWN), B]),
        (Hermes(), " a < b <tool \n", None),
        (Hermes(), 'See <tool_call>{"name": "a", "argu', None),
        (Llama3(), f'<|python_tag|>{LLAMA_A}; {{"name": "ab", "parameters": {{}}}}\n', [A, B]),
        (Llama3(), f"Like {LLAMA_A}", None),
        (Llama3(), ' {"name": "Ann", "age": 3}', None),
        (Llama3(), " <b>", None),
        (Mistral(), f'Well. [TOOL_CALLS] [{LLAMA_A}, {{"name": "ab", "id": "x"}}]', [("text", "Well."), A, B]),
        (Mistral(), '[TOOL_CALLS]a[ARGS]{"city": "東京 </tool_call>"}[TOOL_CALLS]ab[CALL_ID]x[ARGS]{}', [A, B]),
        (Mistral(), f'[TOOL_CALLS][{LLAMA_A}, {{"name": "c"}}]', [A, ("text", ', {"name": "c"}]')]),
        (Mistral(), "[TOOL_CALLS]abc[ARGS]{}", None),
        (Qwen3Coder(), f"So:\n\n<tool_call>\n<function=a>\n{XML}</function>\n</tool_call>", [("text", "So:"), TYPED]),
        (
            Qwen3Coder(),
            "<tool_call><function=a><parameter=city>\n\n  x\n\n</parameter><parameter=note>true story</parameter>"
            "</function></tool_call>\n<tool_call>\n<function=ab>\n</function>",
            [("a", {"city": "\n  x\n", "note": "true story"}), B],
        ),
        (Qwen3Coder(), "<tool_call>\n<function=abc>\n</function>\n</tool_call>", None),
        (Glm(), f"<tool_call>a\n{GLM}\n</tool_call>\n<tool_call>ab</tool_call>", [TYPED, B]),
        (Glm(), "<tool_call>abc</tool_call>", None),
        (
            Gemma4(),
            'So: <|tool_call>call:a{city:<|"|>12<|"|>,days:3,note:None,rain:true,stops:[1,<|"|>x<|"|>],extra:{k:1.5}}'
            "<tool_call|><|tool_call>call:ab{}<tool_call|>",
            [("text", "So:"), TYPED, B],
        ),
        (
            Gemma4(),
            '<|tool_call>call:a{ "city": "x}", <|"|>a:b<|"|> : New York , note:<|"|>"\\n,}\n<|"|>,stops:[[],{},],}',
            [("a", {"city": "x}", "a:b": "New York", "note": '"\\n,}\n', "stops": [[], {}]})],
        ),
        (Gemma4(), "<|tool_call>call:abc{}<tool_call|>", None),
        (Gemma4(), "<|tool_call>call:a(days=1)<tool_call|>", None),
    ],
)
def test_calls_and_text_are_the_same_however_the_answer_is_cut(tool_format, text, blocks, streamed):
    assert every_way(tool_format, text, streamed=streamed) == (blocks or [("text", text)])


@pytest.mark.parametrize("tool_format", FORMATS)
def test_arguments_stream_as_they_are_written_and_a_broken_call_is_text_only_in_a_whole_answer(tool_format):
    text = tool_format.spell([("a", {"age": 2, "city": "Reykjavik"})]).partition("javik")[0]
    assert parse(tool_format, [text]) == [("a", '{"age": 2, "city": "Reyk')]
    assert parse(tool_format, list(text), streamed=False) == [("text", text)]
    parser = AnswerParser(AnswerFormat(None, True, tool_format, TOOLS, False), True)
    assert [delta.text for delta in parser.feed(text, False)] == ['{"age": 2, "city": "Reyk']


VALUES = st.fixed_dictionaries(
    {},
    optional={
        "city": st.text(),
        "days": st.integers(),
        "note": st.none() | st.text().filter(lambda text: text.strip() not in ("null", "None")),
        "stops": st.lists(st.text() | st.floats(allow_nan=False, allow_infinity=False), max_size=3),
    },
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(FORMATS), st.lists(VALUES, min_size=1, max_size=3))
def test_a_format_reads_what_it_spells(tool_format, arguments):
    calls = [("a", each) for each in arguments]
    assert [(name, json.loads(text)) for name, text in parse(tool_format, list(tool_format.spell(calls)))] == calls


@pytest.mark.parametrize("tool_format", [*FORMATS, Harmony()])
def test_damaged_calls_give_the_same_result_however_they_are_cut(tool_format):
    random = Random(0)
    source = f"<think>hm</think> {tool_format.spell([TYPED, B, A])} done"
    for _ in range(300):
        start = random.randrange(len(source))
        other = random.randrange(len(source))
        text = source[:start] + source[other : other + random.randrange(12)] + source[start + random.randrange(9) :]
        for streamed in True, False:
            whole = parse(tool_format, [text], streamed, THINK)
            assert parse(tool_format, list(text), streamed, THINK) == whole
        assert all(isinstance(json.loads(arguments), dict) for name, arguments in whole if name in TOOLS)


def test_only_the_first_call_counts_where_one_is_allowed():
    assert every_way(Hermes(), HERMES_A + HERMES_B, single=True) == [A]


@pytest.mark.parametrize(
    ("is_open", "text", "blocks"),
    [
        (False, "\n<think>\nA < b.\n\nSo.\n</think>\n\nYes \n", [("reasoning", "A < b.\n\nSo."), ("text", "Yes \n")]),
        (True, "Hm</think>Yes</think>", [("reasoning", "Hm"), ("text", "Yes</think>")]),
        (False, f"<think>{HERMES_A}</think>{HERMES_B}", [("reasoning", HERMES_A), B]),
        (False, "<think>Cut off </thi", [("reasoning", "Cut off </thi")]),
        (False, "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
        (False, "Say <think> and </think>", [("text", "Say <think> and </think>")]),
        (False, "<thin", [("text", "<thin")]),
    ],
)
def test_reasoning_is_split_off_and_calls_begin_after_it(is_open, text, blocks):
    assert every_way(Hermes(), text, thinking=Thinking("<think>", "</think>", is_open)) == blocks


def test_arguments_that_are_nested_without_end_stay_text():
    text = "<|tool_call>call:a{stops:" + "[" * 5000
    assert parse(Gemma4(), [text], streamed=False) == [("text", text)]


ANALYSIS = Thinking("<|channel|>analysis<|message|>", "<|end|>")
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
DAYS = '<|message|>{"days": 1}'
HM = ("reasoning", "Hm.")
DAY = ("a", {"days": 1})


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        (f"{ANALYSIS.start} Hm.\n{NEXT}{FINAL} a < b\n", [HM, ("text", " a < b\n")]),
        (f"{FINAL}Yes<|return|>", [("text", "Yes")]),
        (f"<|channel|>final <|constrain|>json{DAYS}", [("text", '{"days": 1}')]),
        (f"{ANALYSIS.start}Hm.{NEXT}<|channel|>commentary to=functions.a <|constrain|>json{DAYS}<|call|>", [HM, DAY]),
        (f"<|channel|>commentary to=functions.a<|constrain|>json{DAYS}", [DAY]),
        (f"<|channel|>commentary to=functions.a{DAYS}\n", [DAY]),
        (f" to=functions.a<|channel|>commentary json{DAYS}", [DAY]),
        (f"{ANALYSIS.start}Hm.{NEXT} to=functions.ab<|channel|>commentary <|constrain|>json<|message|>{{}}", [HM, B]),
        (f"<|channel|>analysis to=functions.a code{DAYS}", [DAY]),
        (f"<|channel|>commentary to=functions.a<|channel|>commentary{DAYS}", [DAY]),
        (f"<|channel|>commentary<|message|>Wait.{NEXT} to=functions.a{DAYS}", [("text", "Wait."), DAY]),
        (f"<|channel|>commentary to=user<|message|>Wait.{NEXT}{FINAL}Yes<|end|>\n", [("text", "Wait.\n\nYes")]),
        (f"{ANALYSIS.start}Hm.{NEXT}{ANALYSIS.start}{NEXT}{ANALYSIS.start}So.", [("reasoning", "Hm.\n\nSo.")]),
        (f"<|channel|>??<|message|>Hm.{NEXT}<|channel|>final Yes", [HM, ("text", "Yes")]),
        (f"<|channel|>commentary to=functions.abc{DAYS}", [("text", 'to=functions.abc {"days": 1}')]),
        ("<|channel|>commentary to=functions.a<|message|>soon", [("text", "to=functions.a soon")]),
        (f"{ANALYSIS.start}Hm.{NEXT}<|channel|>commentary to=funct", [HM]),
        (f"{FINAL}Write to=functions.a", [("text", "Write to=functions.a")]),
    ],
)
def test_a_harmony_message_goes_where_its_header_says(text, blocks, streamed):
    assert every_way(Harmony(), text, streamed=streamed, thinking=ANALYSIS) == blocks


def test_a_harmony_call_streams_and_is_text_in_a_whole_answer_if_it_is_cut_off():
    text = ' to=functions.a<|channel|>commentary<|message|>{"city": "Reyk'
    parser = AnswerParser(AnswerFormat(ANALYSIS, True, Harmony(), TOOLS, True), True)
    assert [(delta.name, delta.text) for delta in parser.feed(text, False)] == [("a", '{"city": "Reyk')]
    assert every_way(Harmony(), text, streamed=False) == [("text", 'to=functions.a {"city": "Reyk')]
