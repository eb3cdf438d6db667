"""Splits a chat's answer into reasoning, text and tool calls. The result does not depend on how the text is cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import SPACE, Reader, Reading, Write, parse_json
from rayspec.frontend.parsers.reasoning import read_reasoning
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.protocol import Thinking

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Delta:
    """The next part of an answer. A call's text is its arguments, in JSON."""

    kind: Kind
    text: str
    name: str | None = None  # of the tool, if a call begins here


@dataclass(slots=True, frozen=True)
class AnswerFormat:
    """What to look for in an answer."""

    thinking: Thinking | None
    includes_reasoning: bool
    tool_format: ToolFormat
    tools: Mapping[str, Tool]  # those that may be called
    single_call: bool  # any further ones are dropped


class AnswerParser:
    """Parses one answer. Space around the reasoning and the calls is dropped.

    A call begins once a known tool's name and the start of its arguments have been written. If those turn out to be
    no JSON object, a stream has sent them already. In an answer that is not streamed, such a call stays text.
    """

    def __init__(self, answer: AnswerFormat, streamed: bool) -> None:
        self.num_calls = 0
        self.tools = answer.tools
        self._answer, self._streamed = answer, streamed
        self._reader, self._reading = Reader(), self._read()
        self._deltas: list[tuple[Kind, list[str], str | None]] = []
        self._space = ""  # it is written only if more of its kind follows
        self._call: tuple[str, list[str]] | None = None  # the name and the arguments of the one being read
        self._opening = ""  # the tag that has been read, until a whole call has followed it
        self._written: set[Kind] = set()
        self._gap = ""  # before the paragraph being read, unless that turns out to be empty

    def feed(self, text: str, final: bool) -> list[Delta]:
        """Add text, and return the parts of the answer that are now certain."""
        self._reader.add(text, final)
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return [Delta(kind, "".join(parts), name) for kind, parts, name in deltas]

    # For tool formats: see `Calls`

    def begin(self, name: str) -> None:
        self._call = name, []
        if self._streamed and self._takes_call:
            self._deltas.append(("call", [], name))

    def write(self, arguments: str) -> None:
        assert self._call
        self._call[1].append(arguments)
        if self._streamed and self._takes_call:
            self._add("call", arguments)

    def end(self) -> None:
        assert self._call
        (name, parts), self._call = self._call, None
        if not (self._streamed or arguments_of("".join(parts)) is not None):
            raise ValueError("the arguments are no JSON object")
        if self._takes_call:
            self._deltas += [] if self._streamed else [("call", parts, name)]
            self.num_calls += 1
        self._space = self._opening = ""
        self._reader.mark()

    def read_part(self, kind: Kind, ends: Sequence[str], head: str = "") -> Reading[None]:
        self._gap = "\n\n" * (kind in self._written)
        self._add(kind, head)
        if kind == "reasoning":
            yield from self._reader.skip_space()
        yield from self._reader.until(ends, self._trimmed(kind) if kind == "reasoning" else partial(self._add, kind))
        self._space = self._gap = ""

    def add_text(self, text: str) -> None:
        self._add("text", "\n\n" * ("text" in self._written) + text)

    def _read(self) -> Reading[None]:
        reader, thinking = self._reader, self._answer.thinking
        if thinking:
            yield from read_reasoning(reader, thinking, self)
        if self._answer.tool_format.frames_answer:
            yield from self._answer.tool_format.read(reader, self)
        elif self.tools:
            yield from self._read_calls()
        self._add("text", self._space)
        yield from reader.until([], lambda text: self._add("text", text))

    def _read_calls(self) -> Reading[None]:
        reader, tool_format, write = self._reader, self._answer.tool_format, self._trimmed("text")
        while not tool_format.opening or (yield from reader.until([tool_format.opening], write)):
            self._opening = tool_format.opening
            reader.mark()
            if (yield from self._read_call()):
                reader.unmark()
                yield from reader.skip_space()
            else:
                reader.rewind()
                write(self._opening)
            if not tool_format.opening:
                return

    def _read_call(self) -> Reading[bool]:
        """Read what follows an opening tag. Returns False if what has come since the last whole call is text."""
        try:
            yield from self._answer.tool_format.read(self._reader, self)
        except ValueError:
            if not self._call:
                return False
        try:
            if self._call:
                self.end()
        except ValueError:
            return False
        return True

    @property
    def _takes_call(self) -> bool:
        return not (self._answer.single_call and self.num_calls)

    def _trimmed(self, kind: Kind) -> Write:
        def write(text: str) -> None:
            if kept := text.rstrip(SPACE):
                self._add(kind, self._space + kept)
                self._space = ""
            self._space += text[len(kept) :]

        return write

    def _add(self, kind: Kind, text: str) -> None:
        if text and (kind != "reasoning" or self._answer.includes_reasoning):
            if not self._deltas or self._deltas[-1][0] != kind:
                self._deltas.append((kind, [], None))
            self._deltas[-1][1].append(self._gap + text)
            self._written.add(kind)
            self._gap = ""


def arguments_of(text: str) -> dict[str, object] | None:
    """Parse a call's arguments. None if they are no JSON object."""
    try:
        return value if isinstance(value := parse_json(text), dict) else None
    except ValueError:
        return None
