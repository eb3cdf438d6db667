"""The XML of Qwen3-Coder and Qwen3.5: <tool_call><function=name><parameter=key>value</parameter></function>..."""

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

_FUNCTION_START = "<function="
_FUNCTION_END = "</function>"
_PARAMETER_START = "<parameter="
_PARAMETER_END = "</parameter>"


class Qwen3Coder(ToolFormat):
    name = "qwen3_coder"
    start_tag = CALL_START
    special_tags = (CALL_START, CALL_END)
    bare_strings = True

    @classmethod
    def detect(cls, sample_prompt: str) -> Self | None:
        if CALL_START in sample_prompt and _FUNCTION_START in sample_prompt:
            return cls()
        return None

    def parse(self, reader: Reader, sink: AnswerSink) -> Parsing[None]:
        yield from reader.expect(_FUNCTION_START)
        name = yield from reader.expect(*sink.tools)
        yield from reader.expect(">")
        sink.begin_call(name)
        arguments = ArgumentsWriter(sink.tools[name], sink.write_arguments)

        while (yield from reader.accept(_PARAMETER_START)):
            key = yield from read_key(reader, end_tag=">")
            arguments.begin_value(key)

            # One line break on each side of a value belongs to the tags.
            yield from reader.accept("\n", skip_whitespace=False)
            end_tag = yield from reader.read_until([f"\n{_PARAMETER_END}", _PARAMETER_END], arguments.add_text)
            if end_tag is None:
                return
            arguments.end_value()

        # Either end tag completes the arguments. With neither, the call was cut off, and stays invalid JSON.
        has_function_end = yield from reader.accept(_FUNCTION_END)
        has_call_end = yield from reader.accept(CALL_END)
        if has_function_end or has_call_end:
            arguments.close()

    def render_call(self, name: str, arguments: Any) -> str:
        lines = [f"{_FUNCTION_START}{name}>"]
        for key, value in render_arguments(arguments).items():
            lines += [f"{_PARAMETER_START}{key}>", value, _PARAMETER_END]
        lines += [_FUNCTION_END, CALL_END]
        return "\n" + "\n".join(lines)

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        function_start = quote(f"\n{_FUNCTION_START}{tool.name}>\n")
        function_end = quote(f"{_FUNCTION_END}\n")
        arguments = tagged_arguments_grammar(lark, tool, _argument_grammar, end_tag=_PARAMETER_END, gap="\n")
        return f"{function_start} {arguments} {function_end} {lark.tag(CALL_END)}"

    def check_strict(self, parameters: Schema, budget: ProofBudget) -> None:
        check_tagged_arguments(parameters, budget)


def _argument_grammar(key: str, value: str) -> str:
    return f'{quote(_PARAMETER_START)} {key} ">\\n" {value} "\\n"'
