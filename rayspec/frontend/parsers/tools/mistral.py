"""Mistral's formats: [TOOL_CALLS] and a JSON list of calls, or in newer models [TOOL_CALLS]name[ARGS]{...} for each."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, Self

from rayspec.frontend.messages.conversation import Message, Tool
from rayspec.frontend.parsers.reader import Parsing, Reader, discard
from rayspec.frontend.parsers.sink import AnswerSink
from rayspec.frontend.parsers.tools.json_calls import (
    expect_arguments,
    json_arguments_grammar,
    json_call_grammar,
    read_json_call,
    render_json_call,
)
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.structured_output.lark import LarkBuilder, quote

_TOOL_CALLS = "[TOOL_CALLS]"
_CALL_ID = "[CALL_ID]"
_ARGS = "[ARGS]"

# Mistral's templates refuse a call id of any other form.
_ID_LENGTH = 9
_ID_PATTERN = f"[a-zA-Z0-9]{{{_ID_LENGTH}}}"


class Mistral(ToolFormat):
    """Parses both of Mistral's formats, but renders and enforces only the format that the model's template has."""

    name = "mistral"
    start_tag = _TOOL_CALLS
    special_tags = (_TOOL_CALLS, _CALL_ID, _ARGS)
    separator = ""

    def __init__(self, uses_json_list: bool = True, has_call_ids: bool = False) -> None:
        self._uses_json_list = uses_json_list
        self._has_call_ids = has_call_ids

    @classmethod
    def detect(cls, sample_prompt: str) -> Self | None:
        if _TOOL_CALLS not in sample_prompt:
            return None
        return cls(uses_json_list=_ARGS not in sample_prompt, has_call_ids=_CALL_ID in sample_prompt)

    def parse(self, reader: Reader, sink: AnswerSink) -> Parsing[None]:
        if (yield from reader.accept("[")):
            yield from _read_json_list(reader, sink)
        else:
            yield from _read_named_call(reader, sink)

    def render_call(self, name: str, arguments: Any) -> str:
        return name + _ARGS + json.dumps(arguments, ensure_ascii=False)

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str:
        if not self._uses_json_list:
            return super().spell(calls)
        objects = ", ".join(render_json_call(name, arguments) for name, arguments in calls)
        return f"{_TOOL_CALLS}[{objects}]"

    def adapt_call_ids(self, message: Message) -> Message:
        adapted = dict(message)
        if "tool_call_id" in message:
            adapted["tool_call_id"] = _as_mistral_id(message["tool_call_id"])
        if "tool_calls" in message:
            adapted["tool_calls"] = [call | {"id": _as_mistral_id(call.get("id"))} for call in message["tool_calls"]]
        return adapted

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        call_id = ""
        if self._has_call_ids:
            call_id = f"({lark.tag(_CALL_ID)} /{_ID_PATTERN}/)?"
        return f"{quote(tool.name)} {call_id} {lark.tag(_ARGS)} {json_arguments_grammar(lark, tool)}"

    def calls_grammar(self, lark: LarkBuilder, tools: Sequence[Tool], single_call: bool) -> str:
        if not self._uses_json_list:
            return super().calls_grammar(lark, tools, single_call)

        call = lark.one_of([json_call_grammar(lark, tool) for tool in tools])
        further_calls = ""
        if not single_call:
            further_calls = f'(", " {call})*'
        return f'/ ?\\[/ {call} {further_calls} "]"'


def _read_json_list(reader: Reader, sink: AnswerSink) -> Parsing[None]:
    """Read a list of calls, whose opening bracket has been read."""
    yield from read_json_call(reader, sink)
    while (yield from reader.accept(",")):
        yield from read_json_call(reader, sink)
    yield from reader.accept("]")


def _read_named_call(reader: Reader, sink: AnswerSink) -> Parsing[None]:
    """Read name[CALL_ID]id[ARGS]{...}. The id is optional, and is dropped."""
    name = yield from reader.expect(*sink.tools)
    if (yield from reader.accept(_CALL_ID)):
        yield from reader.read_until([_ARGS], discard)
    else:
        yield from reader.accept(_ARGS)

    yield from expect_arguments(reader)
    sink.begin_call(name)
    yield from reader.copy_json(sink.write_arguments)


def _as_mistral_id(call_id: object) -> str:
    """Hash a call's id to nine letters and digits, unless the id has that form already."""
    text = str(call_id)
    if re.fullmatch(_ID_PATTERN, text):
        return text
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:_ID_LENGTH]
