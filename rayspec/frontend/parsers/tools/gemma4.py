"""Gemma 4's format: <|tool_call>call:name{key:<|"|>text<|"|>,other:1}<tool_call|>."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from rayspec.frontend.messages.conversation import Conversation, Message, Tool, ToolCall, calls_of, with_calls
from rayspec.frontend.messages.exchanges import group_exchanges, has_tool_calls
from rayspec.frontend.parsers.reader import Parsing, Reader, parse_json
from rayspec.frontend.parsers.sink import AnswerSink
from rayspec.frontend.parsers.tools.gemma4_grammar import ArgumentsGrammar
from rayspec.frontend.parsers.tools.gemma4_values import QUOTE_TAG, read_value, render_value
from rayspec.frontend.parsers.tools.json_calls import expect_arguments
from rayspec.frontend.parsers.tools.strict_arguments import check_gemma4_arguments
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.structured_output.lark import LarkBuilder, quote
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget
from rayspec.frontend.structured_output.schemas.structure import Schema

_CALL_START = "<|tool_call>"
_CALL_END = "<tool_call|>"
_NAME_PREFIX = "call:"


class Gemma4(ToolFormat):
    name = "gemma4"
    start_tag = _CALL_START
    special_tags = (_CALL_START, _CALL_END, QUOTE_TAG)
    # After its calls, the model opens their result, and would go on to invent that result.
    stop_tags = ("<|tool_response>", "<turn|>")
    separator = ""
    bare_strings = True

    @classmethod
    def detect(cls, sample_prompt: str) -> Self | None:
        if _CALL_START + _NAME_PREFIX in sample_prompt:
            return cls()
        return None

    def parse(self, reader: Reader, sink: AnswerSink) -> Parsing[None]:
        yield from reader.expect(_NAME_PREFIX)
        name = yield from reader.expect(*sink.tools)
        yield from expect_arguments(reader)

        sink.begin_call(name)
        yield from read_value(reader, sink.write_arguments)
        yield from reader.accept(_CALL_END)

    def render_call(self, name: str, arguments: Any) -> str:
        return _NAME_PREFIX + name + render_value(_as_object(arguments)) + _CALL_END

    def adapt_history(self, messages: Conversation) -> Conversation:
        """Give the text beside a call its own message. Otherwise the template prints that text after the results."""
        adapted: list[Message] = []
        for exchange in group_exchanges(messages):
            if has_tool_calls(exchange.message):
                adapted.extend(_split_text_from_calls(exchange.message))
            else:
                adapted.append(exchange.message)
            adapted.extend(exchange.results)
        return adapted

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        arguments = ArgumentsGrammar(lark, tool).build()
        return f"{quote(_NAME_PREFIX + tool.name)} {arguments} {lark.tag(_CALL_END)}"

    def check_strict(self, parameters: Schema, budget: ProofBudget) -> None:
        check_gemma4_arguments(parameters, budget)


def _split_text_from_calls(message: Message) -> list[Message]:
    """Return a message for the text, if there is any text, and a message for the calls, with objects as arguments."""
    calls = [ToolCall(call.name, _as_object(call.arguments)) for call in calls_of(message)]
    message = with_calls(message, calls)
    if not message["content"].strip():
        return [message]

    text_message = {key: value for key, value in message.items() if key != "tool_calls"}
    calls_message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
    return [text_message, calls_message]


def _as_object(arguments: Any) -> Mapping[str, Any]:
    """Parse a call's arguments. If they are not a JSON object, they become one argument, named `arguments`."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = parse_json(arguments)
    if isinstance(arguments, Mapping):
        return arguments
    return {"arguments": arguments}
