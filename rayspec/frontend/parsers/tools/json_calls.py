"""Calls that are one JSON object, with the tool's name and its arguments. Several formats have them."""

import json
from typing import Any

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Reader, Reading, parse_json
from rayspec.frontend.parsers.tools.tool_format import Calls
from rayspec.frontend.structured_output.lark import Lark, literal

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def read_object(reader: Reader, calls: Calls) -> Reading[None]:
    """Read a call, or raise ValueError. If its name comes first, its arguments are passed on as they are written."""
    name: Any = None
    arguments: Any = None
    yield from reader.expect("{")
    has_begun, more = False, True
    while more:
        key = yield from reader.json_value()
        yield from reader.expect(":")
        yield from reader.skip_space()
        if has_begun or key not in ("name", "arguments", "parameters"):
            yield from reader.json_value()
        elif key == "name":
            if not isinstance(name := (yield from reader.json_value()), str) or name not in calls.tools:
                raise ValueError("no such tool")
        elif has_begun := name is not None and (yield from reader.peek()) == "{":
            calls.begin(name)
            yield from reader.json_text(calls.write)
        else:
            arguments = yield from reader.json_value()
        more = (yield from reader.expect(",", "}")) == ","
    if name is None:
        raise ValueError("no tool is named")
    if not has_begun:
        arguments = parse_json(arguments) if arguments and isinstance(arguments, str) else arguments or {}
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are no object")
        calls.begin(name)
        calls.write(json.dumps(arguments, ensure_ascii=False))
    calls.end()


def spell_object(name: str, arguments: Any, key: str = "arguments") -> str:
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def object_rule(lark: Lark, tool: Tool, key: str = "arguments") -> str:
    head = f'{{"name": {literal(tool.name)}, "{key}": '
    return f'{literal(head)} {arguments_rule(lark, tool)} "}}"'


def arguments_rule(lark: Lark, tool: Tool) -> str:
    return lark.json({"type": "object"} | (tool.parameters or _NO_PARAMETERS), exact_formats=bool(tool.strict))
