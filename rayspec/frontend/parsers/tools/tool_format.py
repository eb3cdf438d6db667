"""The interface that every format of tool calls shares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from rayspec.frontend.messages.conversation import Conversation, Message, Tool
from rayspec.frontend.parsers.reader import Parsing, Reader
from rayspec.frontend.parsers.sink import AnswerSink
from rayspec.frontend.structured_output.lark import LarkBuilder
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget
from rayspec.frontend.structured_output.schemas.structure import Schema

# This matches any text whose first character after whitespace is not an opening brace.
_TEXT_THAT_IS_NO_OBJECT = r"/\s*[^\s{](?s:.*)/"


class ToolFormat(ABC):
    """Parses, renders and enforces one way of writing tool calls."""

    name: ClassVar[str]
    # This tag comes before each call. If it is empty, calls can only start the answer.
    start_tag: ClassVar[str]
    # These are all of the format's tags that may be special tokens.
    special_tags: ClassVar[tuple[str, ...]]
    # These tokens end an answer, even if the model's config does not list them.
    stop_tags: ClassVar[tuple[str, ...]] = ()
    # This text stands between two calls.
    separator = "\n"
    # If true, an answer has at most one call.
    single_call = False
    # If true, arguments can contain strings that are not written as JSON.
    bare_strings = False
    # If true, the format also has tags around plain text. `parse` is then given every answer, from start to end.
    frames_answer = False

    @classmethod
    @abstractmethod
    def detect(cls, sample_prompt: str) -> Self | None:
        """Return this format if a prompt that shows a tool and a call of that tool is written in it."""

    # Parsing an answer

    @abstractmethod
    def parse(self, reader: Reader, sink: AnswerSink) -> Parsing[None]:
        """Read what follows a start tag, and raise ValueError where the text is not a call.

        The last call may be left open, and the caller then ends it.
        """

    # Rendering a prompt

    @abstractmethod
    def render_call(self, name: str, arguments: Any) -> str:
        """Return the text that follows a start tag. The arguments are a string if they were not valid JSON."""

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Render calls, each a name and its arguments, as the model would. This is for a template that cannot."""
        return self.separator.join(self.start_tag + self.render_call(name, arguments) for name, arguments in calls)

    def instruction(self) -> str:
        """Explain the format to a model whose template does not."""
        example = self.spell([("function_name", {"parameter_name": "value"})])
        return f"To use one, write a call like this:\n{example}"

    def tool_definition(self, tool: Tool) -> dict[str, Any]:
        """Return a tool as this format's templates take it."""
        return tool.definition()

    def adapt_history(self, messages: Conversation) -> Conversation:
        """Return a conversation in the shape that this format's templates show correctly. Each content is a string."""
        return messages

    def adapt_call_ids(self, message: Message) -> Message:
        """Return a message with call ids of the form that this format's templates demand."""
        return message

    # Building a grammar

    @abstractmethod
    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        """Return the grammar of what follows a start tag in a valid call of this tool."""

    def calls_grammar(self, lark: LarkBuilder, tools: Sequence[Tool], single_call: bool) -> str:
        """Return the grammar of all that follows the first start tag."""
        call = lark.one_of([self.call_grammar(lark, tool) for tool in tools])
        if single_call:
            return call
        return f"{call} ({lark.tag(self.separator)} {lark.tag(self.start_tag)} {call})*"

    def free_answer_grammar(self, lark: LarkBuilder, tools: Sequence[Tool], single_call: bool) -> str:
        """Return the grammar of an answer that is free text, with or without valid calls."""
        calls = lark.rule(self.calls_grammar(lark, tools, single_call))
        if not self.start_tag:
            return f"{calls} | {_TEXT_THAT_IS_NO_OBJECT}"
        return f"{lark.text_then_tag(self.start_tag)} {calls} | {lark.text_without(self.start_tag)}"

    def constrained_answer_grammar(
        self, lark: LarkBuilder, tools: Sequence[Tool], single_call: bool, alternative: str | None
    ) -> str:
        """Return the grammar of an answer that has only valid calls, or that matches the grammar `alternative`."""
        calls = lark.rule(self.calls_grammar(lark, tools, single_call))
        grammar = f"{lark.tag(self.start_tag)} {calls}"
        if alternative:
            grammar += f" | {alternative}"
        return grammar

    def text_header_grammar(self, lark: LarkBuilder) -> str:
        """Return the grammar of what stands before an answer's text."""
        return ""

    def check_strict(self, parameters: Schema, budget: ProofBudget) -> None:  # noqa: B027
        """Raise UnenforceableError for a keyword that a JSON grammar enforces, and that `call_grammar` does not."""
