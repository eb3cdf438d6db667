"""Hermes's format, which Qwen, Granite and SmolLM3 share: <tool_call>{"name": ..., "arguments": ...}</tool_call>."""

from typing import Any, Self

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Parsing, Reader
from rayspec.frontend.parsers.sink import AnswerSink
from rayspec.frontend.parsers.tools.json_calls import json_call_grammar, read_json_call, render_json_call
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.structured_output.lark import LarkBuilder

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"


class Hermes(ToolFormat):
    name = "hermes"
    start_tag = CALL_START
    special_tags = (CALL_START, CALL_END)

    @classmethod
    def detect(cls, sample_prompt: str) -> Self | None:
        if CALL_START in sample_prompt:
            return cls()
        return None

    def parse(self, reader: Reader, sink: AnswerSink) -> Parsing[None]:
        yield from read_json_call(reader, sink)
        yield from reader.accept(CALL_END)

    def render_call(self, name: str, arguments: Any) -> str:
        return f"\n{render_json_call(name, arguments)}\n{CALL_END}"

    def instruction(self) -> str:
        return (
            f'To use one, write {CALL_START}, then a JSON object with its "name" and its "arguments", then {CALL_END}.'
        )

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        return f'"\\n" {json_call_grammar(lark, tool)} "\\n" {lark.tag(CALL_END)}'
