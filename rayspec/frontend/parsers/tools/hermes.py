"""Hermes's format, which Qwen, Granite and SmolLM3 share: <tool_call>{"name": ..., "arguments": ...}</tool_call>."""

from typing import Any, Self

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Reader, Reading
from rayspec.frontend.parsers.tools.json_calls import object_rule, read_object, spell_object
from rayspec.frontend.parsers.tools.tool_format import Calls, ToolFormat
from rayspec.frontend.structured_output.lark import Lark

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolFormat):
    name, opening, tags = "hermes", OPEN, (OPEN, CLOSE)

    @classmethod
    def of(cls, sample: str) -> Self | None:
        return cls() if OPEN in sample else None

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_object(reader, calls)
        yield from reader.accept(CLOSE)

    def spell_call(self, name: str, arguments: Any) -> str:
        return f"\n{spell_object(name, arguments)}\n{CLOSE}"

    def call(self, lark: Lark, tool: Tool) -> str:
        return f'"\\n" {object_rule(lark, tool)} "\\n" {lark.tag(CLOSE)}'

    def instruction(self) -> str:
        return f'To use one, write {OPEN}, then a JSON object with its "name" and its "arguments", then {CLOSE}.'
