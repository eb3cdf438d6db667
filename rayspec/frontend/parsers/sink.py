"""The interface through which the formats of reasoning and of tool calls report what they read."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Parsing

ParagraphKind = Literal["reasoning", "text"]


class AnswerSink(Protocol):
    """Receives the parts of an answer, while the model is still writing them."""

    # These are the tools that may be called, by name.
    tools: Mapping[str, Tool]

    def begin_call(self, name: str) -> None:
        """Begin a call of the tool with this name."""

    def write_arguments(self, text: str) -> None:
        """Add to the JSON text of the open call's arguments."""

    def end_call(self) -> None:
        """End the open call. Raises ValueError if the call is invalid and must stay text."""

    def read_paragraph(self, kind: ParagraphKind, end_tags: Sequence[str], prefix: str = "") -> Parsing[None]:
        """Read reasoning or text up to one of these tags, as a paragraph that starts with `prefix`."""

    def add_paragraph(self, text: str) -> None:
        """Add a paragraph of text that has been read already."""
