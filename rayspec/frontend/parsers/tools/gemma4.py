"""Gemma 4's format: <|tool_call>call:name{key:<|"|>text<|"|>,other:1}<tool_call|>."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from rayspec.frontend.messages.conversation import Conversation, Message, Tool, calls_of, with_calls
from rayspec.frontend.messages.exchanges import exchanges, is_calling
from rayspec.frontend.parsers.reader import Reader, Reading, parse_json
from rayspec.frontend.parsers.tools.gemma4_grammar import ArgumentsGrammar
from rayspec.frontend.parsers.tools.gemma4_values import QUOTE, read_value, spell_value
from rayspec.frontend.parsers.tools.strict_arguments import check_gemma4_arguments
from rayspec.frontend.parsers.tools.tool_format import Calls, ToolFormat
from rayspec.frontend.structured_output.lark import Lark, literal
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget
from rayspec.frontend.structured_output.schemas.structure import Schema

_OPEN, _CLOSE, _CALL = "<|tool_call>", "<tool_call|>", "call:"


class Gemma4(ToolFormat):
    name, opening, tags = "gemma4", _OPEN, (_OPEN, _CLOSE, QUOTE)
    bare_strings = True
    stops = "<|tool_response>", "<turn|>"  # the model opens the result of its calls, and would go on to invent it
    separator = ""

    @classmethod
    def of(cls, sample: str) -> Self | None:
        return cls() if _OPEN + _CALL in sample else None

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect(_CALL)
        name = yield from reader.expect(*calls.tools)
        yield from reader.skip_space()
        if (yield from reader.peek()) != "{":
            raise ValueError("no arguments follow")
        calls.begin(name)
        yield from read_value(reader, calls.write)
        yield from reader.accept(_CLOSE)

    def spell_call(self, name: str, arguments: Any) -> str:
        return _CALL + name + spell_value(_as_object(arguments)) + _CLOSE

    def check_strict(self, parameters: Schema, budget: ProofBudget) -> None:
        check_gemma4_arguments(parameters, budget)

    def call(self, lark: Lark, tool: Tool) -> str:
        return f"{literal(_CALL + tool.name)} {ArgumentsGrammar(lark, tool).rule()} {lark.tag(_CLOSE)}"

    def history(self, messages: Conversation) -> Conversation:
        """Give the text beside a call its own message, or the template would print it after the results."""
        shown: list[Message] = []
        for message, results in exchanges(messages):
            if is_calling(message):
                message = with_calls(message, [(name, _as_object(each)) for name, each in calls_of(message)])
                if message["content"].strip():
                    shown.append({key: value for key, value in message.items() if key != "tool_calls"})
                    message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
            shown += [message, *results]
        return shown


def _as_object(arguments: Any) -> Mapping[str, Any]:
    """Parse a call's arguments. If they are no JSON object, they become one argument, named `arguments`."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = parse_json(arguments)
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
