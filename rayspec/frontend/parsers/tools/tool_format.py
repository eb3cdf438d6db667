"""The interface that every format of tool calls shares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, Self

from rayspec.frontend.messages.conversation import Conversation, Message, Tool
from rayspec.frontend.parsers.reader import Reader, Reading
from rayspec.frontend.structured_output.lark import Lark
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget
from rayspec.frontend.structured_output.schemas.structure import Schema


class Calls(Protocol):
    """Takes the calls that a format reads, as they are written."""

    tools: Mapping[str, Tool]  # those that may be called

    def begin(self, name: str) -> None: ...

    def write(self, arguments: str) -> None:
        """Add to the JSON text of the latest call's arguments."""

    def end(self) -> None:
        """Finish the latest call. Raises ValueError if it is to stay text."""

    def read_part(self, kind: Literal["reasoning", "text"], ends: Sequence[str], head: str = "") -> Reading[None]:
        """Read reasoning or text up to one of these tags, as a paragraph that starts with `head`."""

    def add_text(self, text: str) -> None:
        """Add a paragraph of text that has been read already."""


class ToolFormat(ABC):
    """Reads, writes and enforces one way of spelling tool calls."""

    name: ClassVar[str]
    opening: ClassVar[str]  # the tag before a call; without one, calls can only start the answer
    tags: ClassVar[tuple[str, ...]]  # all that may be special tokens
    stops: ClassVar[tuple[str, ...]] = ()  # tokens that end an answer, even if the model's config leaves them out
    separator = "\n"  # between calls
    single_call = False
    bare_strings = False  # Its arguments can hold strings that are not written as JSON.
    frames_answer = False  # it has tags around the text too, so `read` takes every answer, and all of it

    @classmethod
    @abstractmethod
    def of(cls, sample: str) -> Self | None:
        """The format of a prompt that shows a tool and a call of it, if that is this one."""

    @abstractmethod
    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Read what follows an opening tag. Raises ValueError where that is no call. The last call needs no `end`."""

    @abstractmethod
    def spell_call(self, name: str, arguments: Any) -> str:
        """Write what follows an opening tag. The arguments are text if they were no JSON."""

    @abstractmethod
    def call(self, lark: Lark, tool: Tool) -> str:
        """Write the grammar of what follows an opening tag in a valid call of this tool."""

    def check_strict(self, parameters: Schema, budget: ProofBudget) -> None:  # noqa: B027
        """Raise UnenforceableError for a keyword that a JSON grammar enforces, and that `call` does not."""

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Write calls as the model would, for a template that cannot."""
        return self.separator.join(self.opening + self.spell_call(*call) for call in calls)

    def calls(self, lark: Lark, tools: Sequence[Tool], single: bool) -> str:
        """Write the grammar of all that follows the first opening tag."""
        one = lark.rule(" | ".join(self.call(lark, tool) for tool in tools))
        return one if single else f"{one} ({lark.tag(self.separator)} {lark.tag(self.opening)} {one})*"

    def answer(self, lark: Lark, tools: Sequence[Tool], single: bool, other: str | None) -> str:
        """Write the grammar of an answer whose calls are valid.

        `other` is the grammar of an answer without calls. It is empty if there must be one, and None for free text.
        """
        calls, opening = lark.rule(self.calls(lark, tools, single)), self.opening
        if other is not None:
            return f"{lark.tag(opening)} {calls}" + (f" | {other}" if other else "")
        if opening:
            return f"{lark.text_and(opening)} {calls} | {lark.text_without(opening)}"
        return f"{calls} | " + r"/\s*[^\s{](?s:.*)/"

    def before_text(self, lark: Lark) -> str:
        """Write the grammar of what stands before an answer's text."""
        return ""

    def definition(self, tool: Tool) -> dict[str, Any]:
        """The tool as this format's templates take it."""
        return tool.definition()

    def history(self, messages: Conversation) -> Conversation:
        """The conversation in the shape that this format's templates show rightly. Each content is a string."""
        return messages

    def instruction(self) -> str:
        """Explain the format to a model whose template does not."""
        return "To use one, write a call like this:\n" + self.spell([("function_name", {"parameter_name": "value"})])

    def with_usable_ids(self, message: Message) -> Message:
        """The message with call ids of the form that this format's templates demand."""
        return message
