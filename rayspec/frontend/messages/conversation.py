"""The one form of a conversation, onto which every protocol's requests are mapped."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rayspec.errors import RequestError

# A message has the form of OpenAI's chat API, which is also the form that chat templates read.
Message = Mapping[str, Any]
Conversation = Sequence[Message]


@dataclass(slots=True, frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # This is a JSON schema.
    strict: bool | None = None

    def definition(self) -> dict[str, Any]:
        """Return the tool as chat templates take it."""
        fields = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
            "strict": self.strict,
        }
        function = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


class ToolCall(NamedTuple):
    name: str
    arguments: Any  # They are an object, or a string that should be JSON.


@dataclass(slots=True, frozen=True)
class ToolChoice:
    mode: str = "auto"  # It is "none", "auto" or "required".
    names: frozenset[str] | None = None  # Only these tools may be called, though the prompt shows all the tools.
    parallel: bool = True


@dataclass(slots=True, frozen=True)
class Reasoning:
    """Asks that the reasoning be returned apart from the content."""

    effort: str | None = None
    budget: int | None = None  # The reasoning may have this many tokens.
    included: bool = True


@dataclass(slots=True, frozen=True)
class Chat:
    """A conversation, and what its next message may be."""

    messages: Conversation
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    schema: dict[str, Any] | None = None  # An answer that is not a call must match this schema.
    reasoning: Reasoning | None = None
    verbosity: str = "medium"
    continues: bool = False  # The answer goes on from the last message.
    template_options: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date | None = None  # A template that prints today's date prints this date.


def is_conversation(prompt: object) -> bool:
    if not isinstance(prompt, Sequence) or len(prompt) == 0:
        return False
    return all(isinstance(message, Mapping) for message in prompt)


def require_conversation(messages: Any) -> Conversation:
    if not is_conversation(messages) or not all(isinstance(message.get("role"), str) for message in messages):
        raise RequestError('A chat is a non-empty list of messages like {"role": "user", "content": "Hello"}.')
    return messages


def content_of(message: Message) -> str:
    """Return a message's text. A tool call may come without text, and so may a tool's result."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message["role"] in ("assistant", "tool"):
        return ""
    if not isinstance(content, list):
        raise RequestError(
            f"The content of a {message['role']!r:.40} message must be a string or a list of text parts."
        )
    return "\n".join(map(text_of, content))


def text_of(part: object) -> str:
    text = part
    if isinstance(part, Mapping):
        text = part.get("text", part.get("refusal"))
    if not isinstance(text, str):
        raise RequestError(
            'A message holds a part that is not text. Give only text parts, like {"type": "text", "text": "Hello"}: '
            "images, audio and files are not supported."
        )
    return text


def calls_of(message: Message) -> list[ToolCall]:
    """Return a message's tool calls. A call's name and arguments may be under "function", or in the call itself."""
    calls = []
    try:
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            calls.append(ToolCall(str(function["name"]), function.get("arguments") or {}))
    except (TypeError, LookupError, AttributeError):
        raise RequestError('messages: each tool call needs a "function" with a "name" and "arguments".') from None
    return calls


def with_calls(message: Message, calls: list[ToolCall]) -> Message:
    """Return a copy of a message whose tool calls have these names and arguments, and keep their other keys."""
    if not calls:
        return message

    replaced = []
    for original, call in zip(message["tool_calls"], calls, strict=True):
        function = {"name": call.name, "arguments": call.arguments}
        if "function" in original:
            replaced.append({**original, "function": function})
        else:
            replaced.append({**original, **function})
    return {**message, "tool_calls": replaced}
