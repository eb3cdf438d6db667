"""The one form of a conversation, onto which every protocol's requests are mapped."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rayspec.errors import RequestError

Message = Mapping[str, Any]  # as in OpenAI's chat API, which is also what chat templates read
Conversation = Sequence[Message]


@dataclass(slots=True, frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool | None = None

    def definition(self) -> dict[str, Any]:
        """The tool as chat templates take it."""
        keys = ("name", "description", "parameters", "strict")
        return {"type": "function", "function": {k: v for k in keys if (v := getattr(self, k)) is not None}}


@dataclass(slots=True, frozen=True)
class ToolChoice:
    mode: str = "auto"  # none, auto or required
    names: frozenset[str] | None = None  # the only tools that may be called; the prompt still shows all
    parallel: bool = True


@dataclass(slots=True, frozen=True)
class Reasoning:
    """Asks that the reasoning be returned apart from the content."""

    effort: str | None = None
    budget: int | None = None  # tokens
    included: bool = True


@dataclass(slots=True, frozen=True)
class Chat:
    """A conversation, and what its next message may be."""

    messages: Conversation
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    schema: dict[str, Any] | None = None  # of an answer that is not a call
    reasoning: Reasoning | None = None
    verbosity: str = "medium"
    continues: bool = False  # the answer goes on from the last message
    template_options: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date | None = None  # for a template that prints today's


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(isinstance(each, Mapping) for each in prompt)


def require_conversation(messages: Any) -> Conversation:
    if not is_conversation(messages) or not all(isinstance(message.get("role"), str) for message in messages):
        raise RequestError('A chat is a non-empty list of messages like {"role": "user", "content": "Hello"}.')
    return messages


def content_of(message: Message) -> str:
    """A message's text. A call may come without any, and so may a tool's result."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and message["role"] in ("assistant", "tool")):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(
            f"The content of a {message['role']!r:.40} message must be a string or a list of text parts."
        )
    return "\n".join(map(text_of, content))


def text_of(part: object) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise RequestError(
            'A message holds a part that is not text. Give only text parts, like {"type": "text", "text": "Hello"}: '
            "images, audio and files are not supported."
        )
    return text


def calls_of(message: Message) -> list[tuple[str, Any]]:
    """The name and the arguments of each of a message's tool calls."""
    try:
        functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
        return [(str(function["name"]), function.get("arguments") or {}) for function in functions]
    except (TypeError, LookupError, AttributeError):
        raise RequestError('messages: each tool call needs a "function" with a "name" and "arguments".') from None


def with_calls(message: Message, calls: list[tuple[str, Any]]) -> Message:
    """The message with other names and arguments in its tool calls."""
    if not calls:
        return message
    functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
    replaced = [
        {**call, "function": function} if "function" in call else {**call, **function}
        for call, function in zip(message["tool_calls"], functions, strict=True)
    ]
    return {**message, "tool_calls": replaced}
