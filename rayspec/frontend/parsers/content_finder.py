"""Finds an answer's content while the text arrives, so that stop strings can pass over the reasoning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Parsing, Reader
from rayspec.frontend.parsers.reasoning import read_reasoning, reasoning_format_with_tags
from rayspec.frontend.parsers.sink import ParagraphKind
from rayspec.protocol import Thinking


@dataclass(slots=True, frozen=True)
class Span:
    """A stretch of an answer's text."""

    text: str
    # This is false for reasoning, and for the tags, headers and whitespace that `AnswerParser` drops.
    is_content: bool


class ContentFinder:
    """Cuts an answer into spans whose texts add up to the answer. Tool calls count as content.

    The finder is an `AnswerSink` without any tools, so no format reports a call to it.
    """

    def __init__(self, thinking: Thinking) -> None:
        self.tools: Mapping[str, Tool] = {}
        self._reader = Reader()
        self._parsing = self._read_answer(thinking)
        self._unclassified_text = ""
        self._spans: list[Span] = []

    def feed(self, text: str, final: bool) -> list[Span]:
        """Add text, and return the spans that have become certain."""
        self._unclassified_text += text
        self._reader.append(text, final)
        next(self._parsing, None)

        # Whatever was read outside a paragraph is markup.
        self._end_span(is_content=False)
        spans = self._spans
        self._spans = []
        return spans

    # These methods implement `AnswerSink`.

    def read_paragraph(self, kind: ParagraphKind, end_tags: Sequence[str], prefix: str = "") -> Parsing[None]:
        self._end_span(is_content=False)
        is_content = kind == "text"
        yield from self._reader.read_until(end_tags, lambda _: self._end_span(is_content))

    def add_paragraph(self, text: str) -> None:
        """Pass over text that stood in a header."""

    def begin_call(self, name: str) -> None:
        raise NotImplementedError

    def write_arguments(self, text: str) -> None:
        raise NotImplementedError

    def end_call(self) -> None:
        raise NotImplementedError

    def _read_answer(self, thinking: Thinking) -> Parsing[None]:
        yield from read_reasoning(self._reader, thinking, self)

        # A tool format that belongs to the reasoning format frames the whole answer, and can have more reasoning.
        tool_format_class = reasoning_format_with_tags(thinking).tool_format_class
        if tool_format_class:
            yield from tool_format_class().parse(self._reader, self)
        yield from self.read_paragraph("text", end_tags=[])

    def _end_span(self, is_content: bool) -> None:
        """Make a span of the text that the reader has read since the last span."""
        num_read = len(self._unclassified_text) - self._reader.num_unread
        if num_read > 0:
            self._spans.append(Span(self._unclassified_text[:num_read], is_content))
            self._unclassified_text = self._unclassified_text[num_read:]
