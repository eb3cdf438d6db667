"""A call of the Responses API: its response object, and the events that stream the response."""

import itertools
import time

from rayspec.api.blocks import ContentBlock, ContentBlocksCall
from rayspec.api.bodies import Json
from rayspec.api.call import RequestGroup
from rayspec.api.errors import ApiError
from rayspec.api.openai.responses_request import ResponsesRequest
from rayspec.frontend.parsers.answers import AnswerFormat, arguments_of

# For each kind of block, these are the prefix of its item's id, and the stem of the names of its text's events.
_ITEM_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_TEXT_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}

# A response repeats these fields of its request.
_ECHOED_KEYS = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "max_output_tokens"}


class ResponsesCall(ContentBlocksCall):
    """Writes each content block as an output item. An item of reasoning or of text has one content part."""

    def __init__(self, request: ResponsesRequest, group: RequestGroup, answer_format: AnswerFormat) -> None:
        super().__init__("resp_", request.stream, group, answer_format)
        self._sequence_numbers = itertools.count()

        sampling = group.requests[0].sampling
        self._header = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": group.model,
            **request.model_dump(include=_ECHOED_KEYS, by_alias=True, exclude_none=True),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
        }

    def failure(self, error: ApiError) -> Json:
        code = "invalid_prompt"
        if error.status >= 500:
            code = "server_error"

        response = self._body()
        response["status"] = "failed"
        response["error"] = {"code": code, "message": str(error)}
        return self._event("failed", response=response)

    def _body(self) -> Json:
        body = {
            **self._header,
            **self._extra_fields(),
            "status": self._status(),
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self._blocks],
            "usage": None,
        }
        if self._final_piece:
            body["usage"] = self._usage_fields()
            if self._final_piece.finish_reason == "length":
                body["incomplete_details"] = {"reason": "max_output_tokens"}
        return body

    def _start_events(self) -> list[Json]:
        return [
            self._event("created", response=self._body()),
            self._event("in_progress", response=self._body()),
        ]

    def _block_start_events(self, block: ContentBlock) -> list[Json]:
        item = self._item(block)
        item["status"] = "in_progress"
        if block.tool_name:
            return [self._event("output_item.added", output_index=block.index, item=item)]

        item["content"] = []
        return [
            self._event("output_item.added", output_index=block.index, item=item),
            self._content_event(block, "content_part.added", part=_content_part(block)),
        ]

    def _delta_event(self, block: ContentBlock, text: str) -> Json:
        return self._content_event(block, f"{_TEXT_EVENT_STEMS[block.kind]}.delta", delta=text)

    def _block_stop_events(self, block: ContentBlock) -> list[Json]:
        text_done = f"{_TEXT_EVENT_STEMS[block.kind]}.done"
        events = []
        if block.tool_name:
            events.append(self._content_event(block, text_done, name=block.tool_name, arguments=block.text))
        else:
            events.append(self._content_event(block, text_done, text=block.text))
            events.append(self._content_event(block, "content_part.done", part=_content_part(block)))
        events.append(self._event("output_item.done", output_index=block.index, item=self._item(block)))
        return events

    def _end_events(self) -> list[Json]:
        return [self._event(self._status(), response=self._body())]

    def _status(self) -> str:
        if self._final_piece is None:
            return "in_progress"
        if self._final_piece.finish_reason == "stop":
            return "completed"
        return "incomplete"

    def _usage_fields(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }

    def _item(self, block: ContentBlock) -> Json:
        """Return a block as an output item."""
        item: Json = {"id": _item_id(block), "status": "completed"}
        if self._is_cut_short(block):
            item["status"] = "incomplete"

        if block.tool_name:
            item.update(type="function_call", call_id=f"call_{block.id}", name=block.tool_name, arguments=block.text)
        elif block.kind == "reasoning":
            item.update(type="reasoning", summary=[], content=[_content_part(block)])
        else:
            item.update(type="message", role="assistant", content=[_content_part(block)])
        return item

    def _is_cut_short(self, block: ContentBlock) -> bool:
        if block.tool_name:
            return arguments_of(block.text) is None
        return block is self._blocks[-1] and self._status() == "incomplete"

    def _content_event(self, block: ContentBlock, event_name: str, **fields: object) -> Json:
        """Make an event about a block's content."""
        if not block.tool_name:
            fields["content_index"] = 0
        if event_name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(event_name, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, event_name: str, **fields: object) -> Json:
        """Make the stream's next event. Events must be sent in the order in which they are made."""
        return {"type": f"response.{event_name}", "sequence_number": next(self._sequence_numbers), **fields}


def _item_id(block: ContentBlock) -> str:
    return _ITEM_ID_PREFIXES[block.kind] + block.id


def _content_part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
