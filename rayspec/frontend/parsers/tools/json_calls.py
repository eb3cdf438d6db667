"""Calls that are one JSON object, with the tool's name and its arguments. Several formats have such calls."""

import json
from typing import Any

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Parsing, Reader, parse_json
from rayspec.frontend.parsers.sink import AnswerSink
from rayspec.frontend.structured_output.lark import LarkBuilder, quote

_CALL_KEYS = ("name", "arguments", "parameters")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def read_json_call(reader: Reader, sink: AnswerSink) -> Parsing[None]:
    """Read one call, or raise ValueError. If the name comes first, the arguments are passed on as they arrive."""
    name: str | None = None
    buffered_arguments: Any = None
    has_begun = False

    yield from reader.expect("{")
    while True:
        key = yield from reader.read_json()
        yield from reader.expect(":")
        yield from reader.skip_whitespace()

        if has_begun or key not in _CALL_KEYS:
            yield from reader.read_json()
        elif key == "name":
            name = yield from _read_tool_name(reader, sink)
        elif name is not None and (yield from reader.peek()) == "{":
            has_begun = True
            sink.begin_call(name)
            yield from reader.copy_json(sink.write_arguments)
        else:
            buffered_arguments = yield from reader.read_json()

        delimiter = yield from reader.expect(",", "}")
        if delimiter == "}":
            break

    if name is None:
        raise ValueError("no tool is named")
    if not has_begun:
        arguments = _as_arguments_object(buffered_arguments)
        sink.begin_call(name)
        sink.write_arguments(json.dumps(arguments, ensure_ascii=False))
    sink.end_call()


def expect_arguments(reader: Reader) -> Parsing[None]:
    """Skip whitespace, and raise ValueError unless an opening brace comes next. The brace is left unread."""
    yield from reader.skip_whitespace()
    next_character = yield from reader.peek()
    if next_character != "{":
        raise ValueError("no arguments follow")


def render_json_call(name: str, arguments: Any, arguments_key: str = "arguments") -> str:
    return json.dumps({"name": name, arguments_key: arguments}, ensure_ascii=False)


def json_call_grammar(lark: LarkBuilder, tool: Tool, arguments_key: str = "arguments") -> str:
    """Return the grammar of the object that calls this tool."""
    before_arguments = f'{{"name": {quote(tool.name)}, "{arguments_key}": '
    return f'{quote(before_arguments)} {json_arguments_grammar(lark, tool)} "}}"'


def json_arguments_grammar(lark: LarkBuilder, tool: Tool) -> str:
    """Return the grammar of a tool's arguments, as a JSON object."""
    parameters = tool.parameters or _NO_PARAMETERS
    return lark.json({"type": "object"} | parameters, exact_formats=bool(tool.strict))


def _read_tool_name(reader: Reader, sink: AnswerSink) -> Parsing[str]:
    name = yield from reader.read_json()
    if not isinstance(name, str) or name not in sink.tools:
        raise ValueError("no such tool")
    return name


def _as_arguments_object(value: object) -> dict[str, Any]:
    """Accept the arguments as an object, as a string that holds an object, or as an empty value."""
    if not value:
        return {}
    if isinstance(value, str):
        value = parse_json(value)
    if not isinstance(value, dict):
        raise ValueError("the arguments are no object")
    return value
