"""GLM's format: <tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>."""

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

_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(ToolFormat):
    name, opening, tags = "glm45", OPEN, (OPEN, CLOSE, _KEY, _END_KEY, _VALUE, _END_VALUE)
    bare_strings = True

    def __init__(self, separator: str = "\n") -> None:
        """GLM-4.5 and 4.6 write each part on a line of its own, and later ones write no `separator`."""
        self.separator = separator

    @classmethod
    def of(cls, sample: str) -> Self | None:
        return cls("\n" * (f"{_END_KEY}\n" in sample)) if OPEN in sample and _KEY in sample else None

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        name = yield from reader.expect(*calls.tools)
        tag = yield from reader.expect(_KEY, CLOSE)
        calls.begin(name)
        arguments = Arguments(calls.tools[name], calls.write)
        while tag == _KEY:
            key: list[str] = []
            yield from reader.until([_END_KEY], key.append)
            arguments.begin("".join(key).strip())
            yield from reader.expect(_VALUE)
            yield from reader.until([_END_VALUE], arguments.add)
            tag = yield from reader.expect(_KEY, CLOSE)
            arguments.end()
        arguments.close()

    def spell_call(self, name: str, arguments: Any) -> str:
        pairs = ((_KEY + key + _END_KEY, _VALUE + text + _END_VALUE) for key, text in spell_values(arguments))
        return self.separator.join([name, *(part for pair in pairs for part in pair), CLOSE])

    def check_strict(self, parameters: Schema, budget: ProofBudget) -> None:
        check_tagged_arguments(parameters, budget)

    def call(self, lark: Lark, tool: Tool) -> str:
        gap = lark.tag(self.separator)

        def pair(key: str, value: str) -> str:
            return f"{lark.tag(_KEY)} {key} {lark.tag(_END_KEY)} {gap} {lark.tag(_VALUE)} {value} {gap}"

        return f"{literal(tool.name)} {gap} {parameters_rule(lark, tool, pair, _END_VALUE, '')} {lark.tag(CLOSE)}"
