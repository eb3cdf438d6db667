"""Rewrites a conversation into what a chat template can show, with nothing left out."""

import itertools
from collections.abc import Callable, Iterator

from rayspec.frontend.messages.conversation import Conversation, Message, calls_of, content_of
from rayspec.frontend.messages.exchanges import result_from_user
from rayspec.frontend.parsers.tools.tool_format import ToolFormat

Rewrite = Callable[[Conversation], Conversation]

_SYSTEM_ROLES = ("system", "developer")


def rewrites(tool_format: ToolFormat, knows_tools: bool) -> Iterator[Rewrite]:
    """Yield the ways to rewrite a conversation, from the one that changes least to the one that changes most."""

    def spell_calls(messages: Conversation) -> Conversation:
        return [_with_calls_in_text(message, tool_format) for message in messages]

    def spell_all(messages: Conversation) -> Conversation:
        return [*map(result_from_user, spell_calls(messages))]

    def combined(tools: Rewrite, system: Rewrite, turns: Rewrite) -> Rewrite:
        return lambda messages: turns(system(tools(messages)))

    for_tools: list[Rewrite] = [list, spell_calls, spell_all] if knows_tools else [spell_all]
    for_system: list[Rewrite] = [list, _one_system_message, _no_system_message]
    for_turns: list[Rewrite] = [list, _alternating]
    return itertools.starmap(combined, itertools.product(for_tools, for_system, for_turns))


def with_instructions(messages: Conversation, instructions: list[str]) -> Conversation:
    """Add paragraphs to the system message, or put one first that holds them."""
    if not instructions:
        return messages
    own = [content_of(messages[0])] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, *instructions])}, *messages[len(own) :]]


def _with_calls_in_text(message: Message, tool_format: ToolFormat) -> Message:
    if not (calls := calls_of(message)):
        return message
    text = f"{message['content']}\n{tool_format.spell(calls)}".lstrip()
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def _one_system_message(messages: Conversation) -> Conversation:
    """Join the system messages at the start. Later ones stay in their places, as the user's."""
    leading = [*itertools.takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages)]
    return [*[_joined(leading, "system")] * bool(leading), *_no_system_message(messages[len(leading) :])]


def _no_system_message(messages: Conversation) -> Conversation:
    return [{**each, "role": "user"} if each["role"] in _SYSTEM_ROLES else each for each in messages]


def _alternating(messages: Conversation) -> Conversation:
    """Join the neighbours that one side has written, unless they are tool calls or their results."""
    merged: list[Message] = []
    for role, run in itertools.groupby(messages, lambda each: not each.get("tool_calls") and each["role"]):
        neighbours = list(run)
        merged += [_joined(neighbours, role)] if role in ("user", "assistant") and neighbours[1:] else neighbours
    return merged


def _joined(messages: Conversation, role: str) -> Message:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}
