"""A call of the Messages API: its message, and the events that stream it."""

from rayspec.api.anthropic.requests import MessagesRequest
from rayspec.api.blocks import Block, BlocksCall
from rayspec.api.bodies import Json
from rayspec.api.call import Job
from rayspec.api.errors import ApiError
from rayspec.frontend.parsers.answers import AnswerFormat, arguments_of

_DELTAS = {  # the type, and the key of the text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesCall(BlocksCall):
    def __init__(self, request: MessagesRequest, job: Job, answer: AnswerFormat) -> None:
        super().__init__("msg_", request.stream, job, answer)
        self._max_tokens = request.max_tokens

    def failure(self, error: ApiError) -> Json:
        return error.body("/v1/messages")

    def _body(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._job.model}
        return head | {"content": [*map(_content, self.blocks)], "usage": self._usage()} | self._stop() | self._extras()

    def _start(self) -> list[Json]:
        return [{"type": "message_start", "message": self._body()}]

    def _open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _delta(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _close(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _end(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        if "weights_spans" in (weights := self._weights()):  # `message_start` has named only the first version
            delta |= weights
        return [delta, {"type": "message_stop"}]

    def _stop(self) -> Json:
        last = self.last
        if last is None:
            reason = None
        elif last.finish_reason == "length":
            reason = "max_tokens" if self.usage.generated == self._max_tokens else "model_context_window_exceeded"
        elif last.finish_reason == "abort":
            reason = "pause_turn"
        elif last.stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.name for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last and last.stop_string}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt - usage.cached,  # this API counts the cached ones apart
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _content(block: Block) -> Json:
    if block.name:
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": arguments_of(block.text) or {},
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}  # none is checked when it comes back
    return {"type": "text", "text": block.text}
