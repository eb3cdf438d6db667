"""Llama 3's format, in which the answer starts with {"name": ..., "parameters": ...}."""

from typing import Any, Self

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Parsing, Reader
from rayspec.frontend.parsers.sink import AnswerSink
from rayspec.frontend.parsers.tools.json_calls import json_call_grammar, read_json_call, render_json_call
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.structured_output.lark import LarkBuilder


class Llama3(ToolFormat):
    name = "llama3_json"
    start_tag = ""
    special_tags = ()
    separator = "; "
    single_call = True  # Llama 3's templates refuse a message with more than one call.

    @classmethod
    def detect(cls, sample_prompt: str) -> Self | None:
        if "ipython" in sample_prompt and '"parameters"' in sample_prompt:
            return cls()
        return None

    def parse(self, reader: Reader, sink: AnswerSink) -> Parsing[None]:
        yield from reader.accept("<|python_tag|>")
        while True:
            yield from read_json_call(reader, sink)
            yield from reader.accept(";")
            yield from reader.skip_whitespace()
            next_character = yield from reader.peek()
            if next_character != "{":
                return

    def render_call(self, name: str, arguments: Any) -> str:
        return render_json_call(name, arguments, arguments_key="parameters")

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        return json_call_grammar(lark, tool, arguments_key="parameters")
