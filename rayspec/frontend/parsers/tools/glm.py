"""GLM's format: <tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>."""

from typing import Any, Self

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Parsing, Reader
from rayspec.frontend.parsers.sink import AnswerSink
from rayspec.frontend.parsers.tools.hermes import CALL_END, CALL_START
from rayspec.frontend.parsers.tools.strict_arguments import check_tagged_arguments
from rayspec.frontend.parsers.tools.tagged_arguments import (
    ArgumentsWriter,
    read_key,
    render_arguments,
    tagged_arguments_grammar,
)
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.structured_output.lark import LarkBuilder, quote
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget
from rayspec.frontend.structured_output.schemas.structure import Schema

_KEY_START = "<arg_key>"
_KEY_END = "</arg_key>"
_VALUE_START = "<arg_value>"
_VALUE_END = "</arg_value>"


class Glm(ToolFormat):
    name = "glm45"
    start_tag = CALL_START
    special_tags = (CALL_START, CALL_END, _KEY_START, _KEY_END, _VALUE_START, _VALUE_END)
    bare_strings = True

    def __init__(self, separator: str = "\n") -> None:
        """GLM-4.5 and 4.6 write each part of a call on its own line. For later models, `separator` is empty."""
        self.separator = separator

    @classmethod
    def detect(cls, sample_prompt: str) -> Self | None:
        if CALL_START not in sample_prompt or _KEY_START not in sample_prompt:
            return None
        if f"{_KEY_END}\n" in sample_prompt:
            return cls(separator="\n")
        return cls(separator="")

    def parse(self, reader: Reader, sink: AnswerSink) -> Parsing[None]:
        name = yield from reader.expect(*sink.tools)
        next_tag = yield from reader.expect(_KEY_START, CALL_END)
        sink.begin_call(name)
        arguments = ArgumentsWriter(sink.tools[name], sink.write_arguments)

        while next_tag == _KEY_START:
            key = yield from read_key(reader, end_tag=_KEY_END)
            arguments.begin_value(key)
            yield from reader.expect(_VALUE_START)
            yield from reader.read_until([_VALUE_END], arguments.add_text)

            # The value ends only once the next tag has come, so that a call that was cut off stays invalid JSON.
            next_tag = yield from reader.expect(_KEY_START, CALL_END)
            arguments.end_value()
        arguments.close()

    def render_call(self, name: str, arguments: Any) -> str:
        parts = [name]
        for key, value in render_arguments(arguments).items():
            parts.append(_KEY_START + key + _KEY_END)
            parts.append(_VALUE_START + value + _VALUE_END)
        parts.append(CALL_END)
        return self.separator.join(parts)

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        gap = lark.tag(self.separator)

        def argument_grammar(key: str, value: str) -> str:
            return f"{lark.tag(_KEY_START)} {key} {lark.tag(_KEY_END)} {gap} {lark.tag(_VALUE_START)} {value} {gap}"

        arguments = tagged_arguments_grammar(lark, tool, argument_grammar, end_tag=_VALUE_END, gap="")
        return f"{quote(tool.name)} {gap} {arguments} {lark.tag(CALL_END)}"

    def check_strict(self, parameters: Schema, budget: ProofBudget) -> None:
        check_tagged_arguments(parameters, budget)
