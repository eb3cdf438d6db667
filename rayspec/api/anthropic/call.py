"""A call of the Messages API: its message, and the events that stream the message."""

from rayspec.api.anthropic.requests import MessagesRequest
from rayspec.api.blocks import ContentBlock, ContentBlocksCall
from rayspec.api.bodies import Json
from rayspec.api.call import RequestGroup
from rayspec.api.errors import ApiError
from rayspec.frontend.parsers.answers import AnswerFormat, arguments_of


class MessagesCall(ContentBlocksCall):
    """Writes an answer as one of Anthropic's messages."""

    def __init__(self, request: MessagesRequest, group: RequestGroup, answer_format: AnswerFormat) -> None:
        super().__init__("msg_", request.stream, group, answer_format)
        self._max_tokens = request.max_tokens

    def failure(self, error: ApiError) -> Json:
        return error.anthropic_body()

    def _body(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._group.model,
            "content": [_content(block) for block in self._blocks],
            "usage": self._usage_fields(),
            **self._stop_fields(),
            **self._extra_fields(),
        }

    def _start_events(self) -> list[Json]:
        return [{"type": "message_start", "message": self._body()}]

    def _block_start_events(self, block: ContentBlock) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _delta_event(self, block: ContentBlock, text: str) -> Json:
        if block.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": text}
        elif block.kind == "call":
            delta = {"type": "input_json_delta", "partial_json": text}
        else:
            delta = {"type": "text_delta", "text": text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _block_stop_events(self, block: ContentBlock) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _end_events(self) -> list[Json]:
        message_delta = {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage_fields()}

        # `message_start` named only the first version of the weights, so an update during the answer is told here.
        weight_fields = self._weight_fields()
        if "weights_spans" in weight_fields:
            message_delta.update(weight_fields)
        return [message_delta, {"type": "message_stop"}]

    def _stop_fields(self) -> Json:
        piece = self._final_piece
        if piece is None:
            return {"stop_reason": None, "stop_sequence": None}

        if piece.finish_reason == "length" and self.usage.generated == self._max_tokens:
            reason = "max_tokens"
        elif piece.finish_reason == "length":
            reason = "model_context_window_exceeded"
        elif piece.finish_reason == "abort":
            reason = "pause_turn"
        elif piece.stop_string is not None:
            reason = "stop_sequence"
        elif any(block.tool_name for block in self._blocks):
            reason = "tool_use"
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": piece.stop_string}

    def _usage_fields(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt - usage.cached,  # This API counts the cached tokens apart.
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _content(block: ContentBlock) -> Json:
    if block.tool_name:
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.tool_name,
            "input": arguments_of(block.text) or {},
        }
    if block.kind == "reasoning":
        # The signature is empty, since rayspec checks no signature when a client sends the block back.
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
