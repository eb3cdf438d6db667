"""Llama 3's format, in which the answer starts with {"name": ..., "parameters": ...}."""

from typing import Any, Self

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Reader, Reading
from rayspec.frontend.parsers.tools.json_calls import object_rule, read_object, spell_object
from rayspec.frontend.parsers.tools.tool_format import Calls, ToolFormat
from rayspec.frontend.structured_output.lark import Lark


class Llama3(ToolFormat):
    name, opening, tags = "llama3_json", "", ()
    separator = "; "
    single_call = True  # its templates refuse a history with more

    @classmethod
    def of(cls, sample: str) -> Self | None:
        return cls() if "ipython" in sample and '"parameters"' in sample else None

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.accept("<|python_tag|>")
        while True:
            yield from read_object(reader, calls)
            yield from reader.accept(";")
            yield from reader.skip_space()
            if (yield from reader.peek()) != "{":
                return

    def spell_call(self, name: str, arguments: Any) -> str:
        return spell_object(name, arguments, "parameters")

    def call(self, lark: Lark, tool: Tool) -> str:
        return object_rule(lark, tool, "parameters")
