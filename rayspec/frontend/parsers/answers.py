"""Splits a chat's answer into reasoning, text and tool calls. The result does not depend on how the text is cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import WHITESPACE, Parsing, Reader, parse_json
from rayspec.frontend.parsers.reasoning import read_reasoning
from rayspec.frontend.parsers.sink import ParagraphKind
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.protocol import Thinking

Kind = Literal["reasoning", "text", "call"]

_PARAGRAPH_BREAK = "\n\n"


@dataclass(slots=True)
class Delta:
    """The next part of an answer. The text of a call is the call's arguments, in JSON."""

    kind: Kind
    text: str
    name: str | None = None  # If a call begins with this delta, this is the tool's name.


@dataclass(slots=True, frozen=True)
class AnswerFormat:
    """What to look for in an answer."""

    thinking: Thinking | None
    includes_reasoning: bool
    tool_format: ToolFormat
    tools: Mapping[str, Tool]  # These are the tools that may be called.
    single_call: bool  # If true, any call after the first is dropped.


@dataclass(slots=True)
class _OpenCall:
    """The tool call that is being read."""

    name: str
    argument_pieces: list[str] = field(default_factory=list)


class AnswerParser:
    """Parses one answer. Whitespace around the reasoning and around the calls is dropped.

    A call begins once a known tool's name and the start of its arguments have been written. If the arguments turn out
    not to be a JSON object, a stream has sent them already. In an answer that is not streamed, such a call stays text.

    The parser is also the `AnswerSink` to which the formats report.
    """

    def __init__(self, answer: AnswerFormat, streamed: bool) -> None:
        self.num_calls = 0
        self.tools = answer.tools
        self._answer = answer
        self._is_streamed = streamed
        self._reader = Reader()
        self._parsing = self._read_answer()

        # `feed` returns these deltas. The last delta's text is collected in pieces, and joined when the delta ends.
        self._deltas: list[Delta] = []
        self._last_delta_pieces: list[str] = []
        self._kinds_emitted: set[Kind] = set()

        self._open_call: _OpenCall | None = None
        # This start tag has been read, but no whole call has followed it yet. So the tag may still become text.
        self._pending_start_tag = ""
        # This trailing whitespace is emitted only if more text of the same kind follows.
        self._pending_whitespace = ""
        # This break is emitted before the paragraph that is being read, unless the paragraph turns out to be empty.
        self._pending_paragraph_break = ""

    def feed(self, text: str, final: bool) -> list[Delta]:
        """Add text, and return the parts of the answer that have become certain."""
        self._reader.append(text, final)
        next(self._parsing, None)

        self._end_delta()
        deltas = self._deltas
        self._deltas = []
        return deltas

    # These methods implement `AnswerSink`.

    def begin_call(self, name: str) -> None:
        self._open_call = _OpenCall(name)
        if self._is_streamed and self._accepts_call:
            self._begin_delta("call", name)

    def write_arguments(self, text: str) -> None:
        assert self._open_call
        self._open_call.argument_pieces.append(text)
        if self._is_streamed and self._accepts_call:
            self._emit("call", text)

    def end_call(self) -> None:
        call = self._open_call
        assert call
        self._open_call = None

        if not self._is_streamed:
            arguments = "".join(call.argument_pieces)
            if arguments_of(arguments) is None:
                raise ValueError("the arguments are no JSON object")
            if self._accepts_call:
                self._begin_delta("call", call.name)
                self._last_delta_pieces.append(arguments)

        if self._accepts_call:
            self.num_calls += 1
        self._pending_whitespace = ""
        self._pending_start_tag = ""
        # If a later call after the same start tag is invalid, only the text from here on stays text.
        self._reader.set_checkpoint()

    def read_paragraph(self, kind: ParagraphKind, end_tags: Sequence[str], prefix: str = "") -> Parsing[None]:
        self._pending_paragraph_break = self._break_before(kind)
        self._emit(kind, prefix)

        if kind == "reasoning":
            yield from self._reader.skip_whitespace()
            yield from self._reader.read_until(end_tags, partial(self._emit_trimmed, kind))
        else:
            yield from self._reader.read_until(end_tags, partial(self._emit, kind))

        self._pending_whitespace = ""
        self._pending_paragraph_break = ""

    def add_paragraph(self, text: str) -> None:
        self._emit("text", self._break_before("text") + text)

    # These methods are the grammar of an answer.

    def _read_answer(self) -> Parsing[None]:
        thinking = self._answer.thinking
        if thinking:
            yield from read_reasoning(self._reader, thinking, self)

        tool_format = self._answer.tool_format
        if tool_format.frames_answer:
            yield from tool_format.parse(self._reader, self)
        elif self.tools:
            yield from self._read_text_and_calls()

        # All that is left is text.
        self._emit("text", self._pending_whitespace)
        yield from self._reader.read_until([], partial(self._emit, "text"))

    def _read_text_and_calls(self) -> Parsing[None]:
        start_tag = self._answer.tool_format.start_tag
        if not start_tag:
            # In such a format, calls can only start the answer.
            yield from self._read_calls_or_rewind(start_tag)
            return

        emit_text = partial(self._emit_trimmed, "text")
        while (yield from self._reader.read_until([start_tag], emit_text)):
            yield from self._read_calls_or_rewind(start_tag)

    def _read_calls_or_rewind(self, start_tag: str) -> Parsing[None]:
        """Read the calls after a start tag. What turns out not to be a call is left to be read again as text."""
        self._pending_start_tag = start_tag
        self._reader.set_checkpoint()

        if (yield from self._try_read_calls()):
            self._reader.clear_checkpoint()
            yield from self._reader.skip_whitespace()
        else:
            self._reader.rewind()
            self._emit_trimmed("text", self._pending_start_tag)

    def _try_read_calls(self) -> Parsing[bool]:
        """Read what follows a start tag. Returns False if what has come since the last whole call is text."""
        try:
            yield from self._answer.tool_format.parse(self._reader, self)
        except ValueError:
            if self._open_call is None:
                return False

        # A call that has begun counts if `end_call` accepts it, even if the text after its arguments was malformed.
        if self._open_call is not None:
            try:
                self.end_call()
            except ValueError:
                return False
        return True

    # These methods build the deltas.

    @property
    def _accepts_call(self) -> bool:
        return self.num_calls == 0 or not self._answer.single_call

    def _break_before(self, kind: Kind) -> str:
        """Return what separates a new paragraph from the earlier paragraphs of its kind."""
        if kind in self._kinds_emitted:
            return _PARAGRAPH_BREAK
        return ""

    def _emit_trimmed(self, kind: Kind, text: str) -> None:
        """Emit text, but defer its trailing whitespace until more text follows."""
        trimmed = text.rstrip(WHITESPACE)
        if trimmed:
            self._emit(kind, self._pending_whitespace + trimmed)
            self._pending_whitespace = ""
        self._pending_whitespace += text[len(trimmed) :]

    def _emit(self, kind: Kind, text: str) -> None:
        """Add text to the last delta, or to a new delta if the last delta is of another kind."""
        if not text:
            return
        if kind == "reasoning" and not self._answer.includes_reasoning:
            return

        if not self._deltas or self._deltas[-1].kind != kind:
            self._begin_delta(kind)
        self._last_delta_pieces.append(self._pending_paragraph_break + text)
        self._pending_paragraph_break = ""
        self._kinds_emitted.add(kind)

    def _begin_delta(self, kind: Kind, name: str | None = None) -> None:
        if self._deltas:
            self._end_delta()
        self._deltas.append(Delta(kind, "", name))

    def _end_delta(self) -> None:
        if self._last_delta_pieces:
            self._deltas[-1].text = "".join(self._last_delta_pieces)
            self._last_delta_pieces = []


def arguments_of(text: str) -> dict[str, object] | None:
    """Parse a call's arguments, or return None if they are not a JSON object."""
    try:
        value = parse_json(text)
    except ValueError:
        return None
    if isinstance(value, dict):
        return value
    return None
