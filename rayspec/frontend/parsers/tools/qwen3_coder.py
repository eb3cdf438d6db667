"""The XML of Qwen3-Coder and Qwen3.5: <tool_call><function=name><parameter=key>value</parameter></function>..."""

from typing import Any, Self

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Reader, Reading
from rayspec.frontend.parsers.tools.hermes import CLOSE, OPEN
from rayspec.frontend.parsers.tools.parameters import Arguments, parameters_rule, spell_values
from rayspec.frontend.parsers.tools.strict_arguments import check_tagged_arguments
from rayspec.frontend.parsers.tools.tool_format import Calls, ToolFormat
from rayspec.frontend.structured_output.lark import Lark, literal
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget
from rayspec.frontend.structured_output.schemas.structure import Schema

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"


class Qwen3Coder(ToolFormat):
    name, opening, tags = "qwen3_coder", OPEN, (OPEN, CLOSE)
    bare_strings = True

    @classmethod
    def of(cls, sample: str) -> Self | None:
        return cls() if OPEN in sample and _FUNCTION in sample else None

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect(_FUNCTION)
        name = yield from reader.expect(*calls.tools)
        yield from reader.expect(">")
        calls.begin(name)
        arguments = Arguments(calls.tools[name], calls.write)
        while (yield from reader.accept(_PARAMETER)):
            key: list[str] = []
            yield from reader.until([">"], key.append)
            arguments.begin("".join(key).strip())
            yield from reader.accept("\n", after_space=False)  # one line break on each side belongs to the tags
            if not (yield from reader.until([f"\n{_END_PARAMETER}", _END_PARAMETER], arguments.add)):
                return
            arguments.end()
        closed = yield from reader.accept(_END_FUNCTION)
        if (yield from reader.accept(CLOSE)) or closed:
            arguments.close()

    def spell_call(self, name: str, arguments: Any) -> str:
        pairs = "".join(f"{_PARAMETER}{key}>\n{text}\n{_END_PARAMETER}\n" for key, text in spell_values(arguments))
        return f"\n{_FUNCTION}{name}>\n{pairs}{_END_FUNCTION}\n{CLOSE}"

    def check_strict(self, parameters: Schema, budget: ProofBudget) -> None:
        check_tagged_arguments(parameters, budget)

    def call(self, lark: Lark, tool: Tool) -> str:
        def pair(key: str, value: str) -> str:
            return f'{literal(_PARAMETER)} {key} ">\\n" {value} "\\n"'

        head, end = literal(f"\n{_FUNCTION}{tool.name}>\n"), literal(f"{_END_FUNCTION}\n")
        parameters = parameters_rule(lark, tool, pair, _END_PARAMETER, "\n")
        return f"{head} {parameters} {end} {lark.tag(CLOSE)}"
