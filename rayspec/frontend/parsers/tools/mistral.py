"""Mistral's formats: [TOOL_CALLS] and a JSON list of calls, or in newer models [TOOL_CALLS]name[ARGS]{...} for each."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, Self

from rayspec.frontend.messages.conversation import Message, Tool
from rayspec.frontend.parsers.reader import Reader, Reading
from rayspec.frontend.parsers.tools.json_calls import arguments_rule, object_rule, read_object, spell_object
from rayspec.frontend.parsers.tools.tool_format import Calls, ToolFormat
from rayspec.frontend.structured_output.lark import Lark, literal

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_USABLE_ID = "[a-zA-Z0-9]{9}"


class Mistral(ToolFormat):
    name, opening, tags = "mistral", _OPEN, (_OPEN, _ID, _ARGUMENTS)
    separator = ""

    def __init__(self, lists: bool = True, has_ids: bool = False) -> None:
        self._lists, self._has_ids = lists, has_ids

    @classmethod
    def of(cls, sample: str) -> Self | None:
        return cls(_ARGUMENTS not in sample, _ID in sample) if _OPEN in sample else None

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        if (yield from reader.accept("[")):
            yield from read_object(reader, calls)
            while (yield from reader.accept(",")):
                yield from read_object(reader, calls)
            yield from reader.accept("]")
            return
        name = yield from reader.expect(*calls.tools)
        if (yield from reader.accept(_ID)):
            yield from reader.until([_ARGUMENTS], len)
        else:
            yield from reader.accept(_ARGUMENTS)
        yield from reader.skip_space()
        if (yield from reader.peek()) != "{":
            raise ValueError("no arguments follow")
        calls.begin(name)
        yield from reader.json_text(calls.write)

    def spell_call(self, name: str, arguments: Any) -> str:
        return name + _ARGUMENTS + json.dumps(arguments, ensure_ascii=False)

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str:
        return f"{_OPEN}[{', '.join(spell_object(*call) for call in calls)}]" if self._lists else super().spell(calls)

    def call(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.tag(_ID)} /{_USABLE_ID}/)?" * self._has_ids
        return f"{literal(tool.name)} {call_id} {lark.tag(_ARGUMENTS)} {arguments_rule(lark, tool)}"

    def calls(self, lark: Lark, tools: Sequence[Tool], single: bool) -> str:
        if not self._lists:
            return super().calls(lark, tools, single)
        one = lark.rule(" | ".join(object_rule(lark, tool) for tool in tools))
        more = "" if single else f'(", " {one})*'
        return f'/ ?\\[/ {one} {more} "]"'

    def with_usable_ids(self, message: Message) -> Message:
        changed = dict(message)
        if "tool_call_id" in message:
            changed["tool_call_id"] = _usable(message["tool_call_id"])
        if "tool_calls" in message:
            changed["tool_calls"] = [call | {"id": _usable(call.get("id"))} for call in message["tool_calls"]]
        return changed


def _usable(call_id: Any) -> str:
    """Hash a call's id to nine letters and digits, unless it is that already. The templates refuse any other."""
    given = str(call_id)
    return given if re.fullmatch(_USABLE_ID, given) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
