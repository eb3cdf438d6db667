"""Finds an answer's content while the text arrives, so that stop strings can pass over the reasoning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Reader, Reading
from rayspec.frontend.parsers.reasoning import format_with_tags, read_reasoning
from rayspec.protocol import Thinking


@dataclass(slots=True, frozen=True)
class Span:
    text: str
    is_content: bool  # False for reasoning, and for the tags, headers and space that `AnswerParser` drops.


class ContentFinder:
    """Cuts an answer into spans whose texts add up to the answer. Tool calls count as content."""

    def __init__(self, thinking: Thinking) -> None:
        self.tools: Mapping[str, Tool] = {}
        self._reader = Reader()
        self._reading = self._read(thinking)
        self._undecided = ""
        self._spans: list[Span] = []

    def feed(self, text: str, final: bool) -> list[Span]:
        """Add text, and return the spans that are now certain."""
        self._undecided += text
        self._reader.add(text, final)
        next(self._reading, None)
        self._decide(is_content=False)
        spans = self._spans
        self._spans = []
        return spans

    # A tool format that frames the answer reports to the methods of `Calls`. With no tools, it finds no call.

    def read_part(self, kind: Literal["reasoning", "text"], ends: Sequence[str], head: str = "") -> Reading[None]:
        self._decide(is_content=False)
        yield from self._reader.until(ends, lambda _: self._decide(is_content=kind == "text"))

    def add_text(self, text: str) -> None:
        """Pass over text that stood in a header."""

    def begin(self, name: str) -> None:
        raise NotImplementedError

    def write(self, arguments: str) -> None:
        raise NotImplementedError

    def end(self) -> None:
        raise NotImplementedError

    def _read(self, thinking: Thinking) -> Reading[None]:
        yield from read_reasoning(self._reader, thinking, self)
        if tool_format := format_with_tags(thinking).tool_format:
            yield from tool_format().read(self._reader, self)
        yield from self.read_part("text", [])

    def _decide(self, is_content: bool) -> None:
        """Make a span of the text that the reader has read since the last span."""
        size = len(self._undecided) - self._reader.num_unread
        if size > 0:
            self._spans.append(Span(self._undecided[:size], is_content))
            self._undecided = self._undecided[size:]
