"""gpt-oss's Harmony, in which an answer is a series of messages: <|start|>assistant HEADER <|message|> BODY <|end|>.

The prompt contains the first <|start|>assistant. A header names a channel, and a call's header also names a recipient:
<|channel|>commentary to=functions.name <|constrain|>json
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rayspec.frontend.messages.conversation import Conversation, Message, Tool
from rayspec.frontend.messages.exchanges import Exchange, group_exchanges, has_tool_calls
from rayspec.frontend.parsers.reader import Parsing, Reader
from rayspec.frontend.parsers.sink import AnswerSink, ParagraphKind
from rayspec.frontend.parsers.tools.json_calls import json_arguments_grammar
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.structured_output.lark import LarkBuilder, quote

START = "<|start|>"
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END = "<|end|>"
_CONSTRAIN = "<|constrain|>"
_CALL = "<|call|>"
_RETURN = "<|return|>"
_END_TAGS = (END, _CALL, _RETURN)
_TO_FUNCTION = "to=functions."

# Harmony's templates take a message's reasoning from this key.
REASONING_KEY = "thinking"

# This matches any recipient except assistant, user and all.
_TOOL_RECIPIENT = re.compile(r"\bto=(?!(?:assistant|user|all)(?![^\s<]))[^\s<]+")
_CHANNEL_NAME = re.compile(re.escape(CHANNEL) + r"\s*(\w*)")
# This matches a final answer before which the model left out <|message|>.
_FINAL_TEXT_IN_HEADER = re.compile(re.escape(CHANNEL) + r"final\s+([^\s<].*)", re.DOTALL)
_END_OF_NAME = re.compile(r"\s|<|$")


class Harmony(ToolFormat):
    name = "harmony"
    start_tag = ""
    special_tags = (START, CHANNEL, _CONSTRAIN, MESSAGE, *_END_TAGS)
    stop_tags = (_CALL, _RETURN)
    separator = f"{START}assistant"
    single_call = True  # A call's last token ends the answer.
    frames_answer = True

    @classmethod
    def detect(cls, sample_prompt: str) -> Self | None:
        if _TO_FUNCTION in sample_prompt and CHANNEL in sample_prompt:
            return cls()
        return None

    def parse(self, reader: Reader, sink: AnswerSink) -> Parsing[None]:
        while (yield from reader.peek()):
            header = yield from _read_header(reader)
            if header.has_body:
                yield from _read_body(reader, sink, header.text)
            else:
                final_text = _FINAL_TEXT_IN_HEADER.search(header.text)
                if final_text:
                    sink.add_paragraph(final_text[1])
            yield from reader.skip_whitespace()

    def render_call(self, name: str, arguments: Any) -> str:
        body = json.dumps(arguments, ensure_ascii=False)
        return f" {_TO_FUNCTION}{name}{CHANNEL}commentary json{MESSAGE}{body}{_CALL}"

    def tool_definition(self, tool: Tool) -> dict[str, Any]:
        """Give the tool a description, and make each choice's default a string. The template fails otherwise."""
        parameters = tool.parameters
        if parameters and isinstance(parameters.get("properties"), Mapping):
            properties = {name: _with_string_default(schema) for name, schema in parameters["properties"].items()}
            parameters = parameters | {"properties": properties}
        return Tool(tool.name, tool.description or "", parameters, tool.strict).definition()

    def adapt_history(self, messages: Conversation) -> Conversation:
        """Give each call its own message, before its results. The template shows only one call of a message."""
        exchanges = group_exchanges(messages)
        last_final_index = -1
        for index, exchange in enumerate(exchanges):
            if exchange.message["role"] == "assistant" and not has_tool_calls(exchange.message):
                last_final_index = index

        adapted: list[Message] = []
        for index, exchange in enumerate(exchanges):
            if has_tool_calls(exchange.message):
                adapted.extend(_one_message_per_call(exchange, precedes_final_answer=index < last_final_index))
            else:
                adapted.append(exchange.message)
        return adapted

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        channel = f'{lark.tag(CHANNEL)} "commentary"'
        recipient = quote(f" {_TO_FUNCTION}{tool.name}")
        header = f"({recipient} {channel} | {channel} {recipient}) {_content_type_grammar(lark)}"
        return f"{header} {lark.tag(MESSAGE)} {json_arguments_grammar(lark, tool)}"

    def free_answer_grammar(self, lark: LarkBuilder, tools: Sequence[Tool], single_call: bool) -> str:
        call = lark.rule(self.calls_grammar(lark, tools, single_call=True))
        role = _role_grammar(lark)
        preamble = f'{lark.tag(CHANNEL)} "commentary" {lark.tag(MESSAGE)} {lark.text_then_tag(END)} {role}'
        final_answer = f"{_final_header_grammar(lark)} {lark.text_without(END)}?"
        return f"({role})? ({preamble})* ({call} | {final_answer})"

    def constrained_answer_grammar(
        self, lark: LarkBuilder, tools: Sequence[Tool], single_call: bool, alternative: str | None
    ) -> str:
        call = lark.rule(self.calls_grammar(lark, tools, single_call=True))
        grammar = f"({_role_grammar(lark)})? {call}"
        if alternative:
            grammar += f" | {self.text_header_grammar(lark)} {alternative}"
        return grammar

    def text_header_grammar(self, lark: LarkBuilder) -> str:
        return f"({_role_grammar(lark)})? {_final_header_grammar(lark)}"


@dataclass(slots=True, frozen=True)
class _Header:
    text: str
    has_body: bool  # This is false if the message ended before any <|message|>.


def _read_header(reader: Reader) -> Parsing[_Header]:
    """Read a message's header. Text without a header, as in a continued message, is a body with an empty header."""
    reader.set_checkpoint()
    try:
        first_tag = yield from reader.expect(START, CHANNEL, _CONSTRAIN, _TO_FUNCTION, MESSAGE)
    except ValueError:
        reader.rewind()
        return _Header("", has_body=True)
    reader.clear_checkpoint()

    if first_tag == MESSAGE:
        return _Header(first_tag, has_body=True)
    pieces = [first_tag]
    last_tag = yield from reader.read_until([MESSAGE, *_END_TAGS], pieces.append)
    return _Header("".join(pieces), has_body=last_tag == MESSAGE)


def _read_body(reader: Reader, sink: AnswerSink, header: str) -> Parsing[None]:
    """Read a message's body as a call, as text or as reasoning, according to the message's header."""
    # A recipient counts on any channel, because models also make calls on the analysis channel.
    recipient = _TOOL_RECIPIENT.search(header)
    if not recipient:
        yield from sink.read_paragraph(_paragraph_kind(header), _END_TAGS)
        return

    is_call = yield from _try_read_call(reader, sink, _tool_name_in(header, sink.tools))
    if is_call:
        yield from sink.read_paragraph("text", _END_TAGS)
    else:
        yield from sink.read_paragraph("text", _END_TAGS, prefix=f"{recipient[0]} ")


def _paragraph_kind(header: str) -> ParagraphKind:
    channel = _CHANNEL_NAME.search(header)
    if not channel or channel[1].startswith(("final", "commentary")):
        return "text"
    # A channel with a garbled name may contain reasoning, which must not reach the content.
    return "reasoning"


def _tool_name_in(header: str, tool_names: Collection[str]) -> str | None:
    """Return the longest of the tools' names that the header has as its recipient."""
    _, _, recipient = header.partition("to=")
    recipient = recipient.removeprefix("functions.")
    matches = [name for name in tool_names if recipient.startswith(name) and _END_OF_NAME.match(recipient, len(name))]
    return max(matches, key=len, default=None)


def _try_read_call(reader: Reader, sink: AnswerSink, name: str | None) -> Parsing[bool]:
    """Read a message's body as a call's arguments. Returns False, with the body unread, if the body must stay text."""
    yield from reader.skip_whitespace()
    if name is None or (yield from reader.peek()) != "{":
        return False

    reader.set_checkpoint()
    sink.begin_call(name)
    yield from reader.copy_json(sink.write_arguments)
    try:
        sink.end_call()
    except ValueError:
        reader.rewind()
        return False

    reader.clear_checkpoint()
    yield from reader.skip_whitespace()
    return True


def _role_grammar(lark: LarkBuilder) -> str:
    return f'{lark.tag(START)} "assistant"'


def _final_header_grammar(lark: LarkBuilder) -> str:
    return f'{lark.tag(CHANNEL)} "final" {_content_type_grammar(lark)} {lark.tag(MESSAGE)}'


def _content_type_grammar(lark: LarkBuilder) -> str:
    return f'(" "? {lark.tag(_CONSTRAIN)} "json" | " " "json")?'


def _with_string_default(schema: Any) -> Any:
    """Return a property's schema with its default as JSON text, if the property is an enum or a oneOf."""
    is_choice = isinstance(schema, Mapping) and ("enum" in schema or "oneOf" in schema)
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}


def _one_message_per_call(exchange: Exchange, precedes_final_answer: bool) -> Iterator[Message]:
    """Yield a message for each call, each followed by the call's results.

    Beside a call, the template prints either the text or the reasoning, as analysis. Once a final answer has followed,
    the template prints neither, so the text then becomes a message of its own. Until then, the text is given the
    header of a preamble.
    """
    text = exchange.message["content"]
    reasoning = exchange.message.get(REASONING_KEY) or ""

    # Only the message of the first call has these fields.
    extra_fields = {}
    if text.strip() and not precedes_final_answer:
        extra_fields["content"] = f"{reasoning}{END}{START}assistant{CHANNEL}commentary{MESSAGE}{text}"
    elif reasoning:
        extra_fields[REASONING_KEY] = reasoning

    if text.strip() and precedes_final_answer:
        yield {"role": "assistant", "content": text}

    for call, results in zip(exchange.message["tool_calls"], exchange.results_by_call(), strict=True):
        yield {"role": "assistant", "content": "", "tool_calls": [call], **extra_fields}
        yield from results
        extra_fields = {}
