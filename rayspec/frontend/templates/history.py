"""Rewrites a conversation into what a chat template can show, with nothing left out."""

import functools
import itertools
from collections.abc import Callable, Iterator

from rayspec.frontend.messages.conversation import Conversation, Message, calls_of, content_of
from rayspec.frontend.messages.exchanges import result_from_user
from rayspec.frontend.parsers.tools.tool_format import ToolFormat

Rewrite = Callable[[Conversation], Conversation]

_SYSTEM_ROLES = ("system", "developer")


def rewrites(tool_format: ToolFormat, knows_tools: bool) -> Iterator[Rewrite]:
    """Yield the ways to rewrite a conversation, from the way that changes least to the way that changes most."""
    calls_as_text = functools.partial(_calls_as_text, tool_format)
    calls_and_results_as_text = functools.partial(_calls_and_results_as_text, tool_format)

    tool_rewrites: list[Rewrite] = [calls_and_results_as_text]
    if knows_tools:
        tool_rewrites = [_unchanged, calls_as_text, calls_and_results_as_text]
    system_rewrites: list[Rewrite] = [_unchanged, _one_system_message, _no_system_message]
    turn_rewrites: list[Rewrite] = [_unchanged, _alternating_turns]

    for steps in itertools.product(tool_rewrites, system_rewrites, turn_rewrites):
        yield functools.partial(_apply_in_order, steps)


def with_instructions(messages: Conversation, instructions: list[str]) -> Conversation:
    """Add paragraphs to the system message. If there is no system message, they become one."""
    if not instructions:
        return messages
    if messages[0]["role"] == "system":
        instructions = [content_of(messages[0]), *instructions]
        messages = messages[1:]
    return [{"role": "system", "content": "\n\n".join(instructions)}, *messages]


def _apply_in_order(steps: tuple[Rewrite, ...], messages: Conversation) -> Conversation:
    for step in steps:
        messages = step(messages)
    return messages


def _unchanged(messages: Conversation) -> Conversation:
    return list(messages)


def _calls_as_text(tool_format: ToolFormat, messages: Conversation) -> Conversation:
    """Move each message's tool calls into its content, written as the model would write them."""
    rewritten = []
    for message in messages:
        calls = calls_of(message)
        if not calls:
            rewritten.append(message)
            continue
        without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
        without_calls["content"] = f"{message['content']}\n{tool_format.spell(calls)}".lstrip()
        rewritten.append(without_calls)
    return rewritten


def _calls_and_results_as_text(tool_format: ToolFormat, messages: Conversation) -> Conversation:
    return [result_from_user(message) for message in _calls_as_text(tool_format, messages)]


def _one_system_message(messages: Conversation) -> Conversation:
    """Join the system messages at the start. Later system messages stay in their places, and become the user's."""
    leading = list(itertools.takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    rest = _no_system_message(messages[len(leading) :])
    if not leading:
        return rest
    return [_joined(leading, "system"), *rest]


def _no_system_message(messages: Conversation) -> Conversation:
    rewritten: list[Message] = []
    for message in messages:
        if message["role"] in _SYSTEM_ROLES:
            rewritten.append({**message, "role": "user"})
        else:
            rewritten.append(message)
    return rewritten


def _alternating_turns(messages: Conversation) -> Conversation:
    """Join the neighbouring messages that one side has written, unless they are tool calls or their results."""
    rewritten: list[Message] = []
    for role, run in itertools.groupby(messages, _joinable_role):
        neighbours = list(run)
        if role is not None and len(neighbours) > 1:
            rewritten.append(_joined(neighbours, role))
        else:
            rewritten.extend(neighbours)
    return rewritten


def _joinable_role(message: Message) -> str | None:
    """Return a message's role, or None if the message must stay apart from its neighbours."""
    if message.get("tool_calls") or message["role"] not in ("user", "assistant"):
        return None
    return message["role"]


def _joined(messages: Conversation, role: str) -> Message:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}
