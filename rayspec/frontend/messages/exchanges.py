"""Groups a conversation's tool calls with their results, for the templates that show a result only after its call."""

from dataclasses import dataclass, field

from rayspec.frontend.messages.conversation import Conversation, Message


@dataclass(slots=True)
class Exchange:
    """A message, and the results that follow its tool calls."""

    message: Message
    results: list[Message] = field(default_factory=list)

    def results_by_call(self) -> list[list[Message]]:
        """Return the results of each call. A result is matched by its id, and failing that by its order."""
        call_ids = [str(call.get("id")) for call in self.message["tool_calls"]]
        call_indices = {call_id: index for index, call_id in enumerate(call_ids)}
        if len(call_indices) < len(call_ids):
            call_indices = {}  # Ids that repeat cannot tell the calls apart.

        matched: list[list[Message]] = [[] for _ in call_ids]
        for result_index, result in enumerate(self.results):
            index_by_order = min(result_index, len(call_ids) - 1)
            call_index = call_indices.get(str(result.get("tool_call_id")), index_by_order)
            matched[call_index].append(result)
        return matched


def group_exchanges(messages: Conversation) -> list[Exchange]:
    """Group each message with its results. A result that follows no call becomes a message of the user."""
    exchanges: list[Exchange] = []
    for message in messages:
        if message["role"] == "tool" and exchanges and has_tool_calls(exchanges[-1].message):
            exchanges[-1].results.append(message)
        else:
            exchanges.append(Exchange(result_from_user(message)))
    return exchanges


def has_tool_calls(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("tool_calls"))


def result_from_user(message: Message) -> Message:
    """Turn a tool's result into a message of the user. Any other message stays as it is."""
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
