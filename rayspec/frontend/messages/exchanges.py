"""Groups a conversation's tool calls with their results, for the templates that show a result only after its call."""

from rayspec.frontend.messages.conversation import Conversation, Message


def exchanges(messages: Conversation) -> list[tuple[Message, list[Message]]]:
    """Each message, with the results that follow its calls. A result that follows no call becomes the user's."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups and is_calling(groups[-1][0]):
            groups[-1][1].append(message)
        else:
            groups.append((result_from_user(message), []))
    return groups


def is_calling(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("tool_calls"))


def results_by_call(message: Message, results: list[Message]) -> list[list[Message]]:
    """The results of each of a message's calls. They are matched by id, and failing that by their order."""
    ids = [str(call.get("id")) for call in message["tool_calls"]]
    places = {call_id: place for place, call_id in enumerate(ids)}
    if len(places) < len(ids):
        places = {}
    matched: list[list[Message]] = [[] for _ in ids]
    for number, result in enumerate(results):
        matched[places.get(str(result.get("tool_call_id")), min(number, len(ids) - 1))].append(result)
    return matched


def result_from_user(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
