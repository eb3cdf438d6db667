"""gpt-oss's Harmony, in which an answer is a row of messages: <|start|>assistant HEADER <|message|> BODY <|end|>.

The prompt holds the first <|start|>assistant. A header names a channel, and a call's also names its recipient:
<|channel|>commentary to=functions.name <|constrain|>json
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

from rayspec.frontend.messages.conversation import Conversation, Message, Tool
from rayspec.frontend.messages.exchanges import exchanges, is_calling, results_by_call
from rayspec.frontend.parsers.reader import Reader, Reading
from rayspec.frontend.parsers.tools.json_calls import arguments_rule
from rayspec.frontend.parsers.tools.tool_format import Calls, ToolFormat
from rayspec.frontend.structured_output.lark import Lark, literal

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
THOUGHT_KEY = "thinking"  # of a message, in its templates

_CONSTRAIN, _CALL, _RETURN = "<|constrain|>", "<|call|>", "<|return|>"
_ENDS = (END, _CALL, _RETURN)
_TO = "to=functions."
_RECIPIENT = re.compile(r"\bto=(?!(?:assistant|user|all)(?![^\s<]))[^\s<]+")
_CHANNEL_NAME = re.compile(re.escape(CHANNEL) + r"\s*(\w*)")
_BARE_FINAL = re.compile(re.escape(CHANNEL) + r"final\s+([^\s<].*)", re.DOTALL)  # the model left <|message|> out


class Harmony(ToolFormat):
    name, opening, tags = "harmony", "", (START, CHANNEL, _CONSTRAIN, MESSAGE, *_ENDS)
    stops = _CALL, _RETURN
    separator = f"{START}assistant"
    single_call = True  # a call's last token ends the answer
    frames_answer = True

    @classmethod
    def of(cls, sample: str) -> Self | None:
        return cls() if _TO in sample and CHANNEL in sample else None

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        while (yield from reader.peek()):
            header, has_body = yield from _read_header(reader)
            channel = _CHANNEL_NAME.search(header)
            if not has_body:
                if text := _BARE_FINAL.search(header):
                    calls.add_text(text[1])
            elif recipient := _RECIPIENT.search(header):  # on any channel, since models also call on analysis
                is_call = yield from _read_call(reader, calls, _tool_in(header, calls.tools))
                yield from calls.read_part("text", _ENDS, "" if is_call else f"{recipient[0]} ")
            else:  # a garbled channel may hold reasoning, which must not reach the content
                is_text = not channel or channel[1].startswith(("final", "commentary"))
                yield from calls.read_part("text" if is_text else "reasoning", _ENDS)
            yield from reader.skip_space()

    def spell_call(self, name: str, arguments: Any) -> str:
        text = json.dumps(arguments, ensure_ascii=False)
        return f" {_TO}{name}{CHANNEL}commentary json{MESSAGE}{text}{_CALL}"

    def call(self, lark: Lark, tool: Tool) -> str:
        channel, recipient = f'{lark.tag(CHANNEL)} "commentary"', literal(f" {_TO}{tool.name}")
        header = f"({recipient} {channel} | {channel} {recipient}) {_json_type(lark)}"
        return f"{header} {lark.tag(MESSAGE)} {arguments_rule(lark, tool)}"

    def answer(self, lark: Lark, tools: Sequence[Tool], single: bool, other: str | None) -> str:
        call = lark.rule(self.calls(lark, tools, single=True))
        if other is not None:
            return f"({_role(lark)})? {call}" + (f" | {self.before_text(lark)} {other}" if other else "")
        preamble = f'{lark.tag(CHANNEL)} "commentary" {lark.tag(MESSAGE)} {lark.text_and(END)} {_role(lark)}'
        return f"({_role(lark)})? ({preamble})* ({call} | {_final(lark)} {lark.text_without(END)}?)"

    def before_text(self, lark: Lark) -> str:
        return f"({_role(lark)})? {_final(lark)}"

    def definition(self, tool: Tool) -> dict[str, Any]:
        """Give the tool a description, and each choice a string as its default. The template fails otherwise."""
        parameters = tool.parameters
        if parameters and isinstance(properties := parameters.get("properties"), Mapping):
            parameters = parameters | {"properties": {key: _printable(each) for key, each in properties.items()}}
        return Tool(tool.name, tool.description or "", parameters, tool.strict).definition()

    def history(self, messages: Conversation) -> Conversation:
        """Give each call a message of its own, before its results. The template shows only one call of a message."""
        groups, shown = exchanges(messages), list[Message]()
        finals = [n for n, (each, _) in enumerate(groups) if each["role"] == "assistant" and not is_calling(each)]
        for number, (message, results) in enumerate(groups):
            is_past = bool(finals) and number < finals[-1]
            shown += _call_by_call(message, results, is_past) if is_calling(message) else [message]
        return shown


def _read_header(reader: Reader) -> Reading[tuple[str, bool]]:
    """Read a header, and tell whether a body follows. Text with no header, as of a continued message, is a body."""
    reader.mark()
    try:
        parts = [(yield from reader.expect(START, CHANNEL, _CONSTRAIN, _TO, MESSAGE))]
    except ValueError:
        reader.rewind()
        return "", True
    reader.unmark()
    has_body = parts == [MESSAGE] or (yield from reader.until([MESSAGE, *_ENDS], parts.append)) == MESSAGE
    return "".join(parts), has_body


def _tool_in(header: str, names: Collection[str]) -> str | None:
    rest = header.partition("to=")[2].removeprefix("functions.")
    named = (name for name in names if rest.startswith(name) and re.match(r"\s|<|$", rest[len(name) :]))
    return max(named, key=len, default=None)


def _read_call(reader: Reader, calls: Calls, name: str | None) -> Reading[bool]:
    """Read a message's body as a call's arguments. Returns False, with nothing read, if it is to stay text."""
    yield from reader.skip_space()
    if name is None or (yield from reader.peek()) != "{":
        return False
    reader.mark()
    calls.begin(name)
    yield from reader.json_text(calls.write)
    try:
        calls.end()
    except ValueError:
        reader.rewind()
        return False
    reader.unmark()
    yield from reader.skip_space()
    return True


def _role(lark: Lark) -> str:
    return f'{lark.tag(START)} "assistant"'


def _final(lark: Lark) -> str:
    return f'{lark.tag(CHANNEL)} "final" {_json_type(lark)} {lark.tag(MESSAGE)}'


def _json_type(lark: Lark) -> str:
    return f'(" "? {lark.tag(_CONSTRAIN)} "json" | " " "json")?'


def _printable(schema: Any) -> Any:
    is_choice = isinstance(schema, Mapping) and ("enum" in schema or "oneOf" in schema)
    if is_choice and not isinstance(default := schema.get("default", ""), str):
        return {**schema, "default": json.dumps(default, ensure_ascii=False)}
    return schema


def _call_by_call(message: Message, results: list[Message], is_past: bool) -> Iterator[Message]:
    """Make a message of each call, with its results after it.

    The template prints either the text or the reasoning beside a call, as analysis, and neither once a final answer
    has followed. So the text becomes a message of its own then. Until then, it is given the header of a preamble.
    """
    text, thought = message["content"], message.get(THOUGHT_KEY) or ""
    beside = {THOUGHT_KEY: thought} if thought else {}
    if text.strip() and is_past:
        yield {"role": "assistant", "content": text}
    elif text.strip():
        beside = {"content": f"{thought}{END}{START}assistant{CHANNEL}commentary{MESSAGE}{text}"}
    for call, own in zip(message["tool_calls"], results_by_call(message, results), strict=True):
        yield {"role": "assistant", "content": "", "tool_calls": [call]} | beside
        yield from own
        beside = {}
