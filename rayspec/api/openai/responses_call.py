"""A call of the Responses API: its response object, and the events that stream it."""

import itertools
import time

from rayspec.api.blocks import Block, BlocksCall
from rayspec.api.bodies import Json
from rayspec.api.call import Job
from rayspec.api.errors import ApiError
from rayspec.api.openai.responses_request import ResponsesRequest
from rayspec.frontend.parsers.answers import AnswerFormat, arguments_of

_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "max_output_tokens"}


class ResponsesCall(BlocksCall):
    def __init__(self, request: ResponsesRequest, job: Job, answer: AnswerFormat) -> None:
        super().__init__("resp_", request.stream, job, answer)
        sampling = job.requests[0].sampling
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": job.model}
        self._head |= request.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        self._head |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "store": False}
        self._numbers = itertools.count()

    def failure(self, error: ApiError) -> Json:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._body() | {"status": "failed", "error": cause})

    def _body(self) -> Json:
        usage, status = self.usage, self._status()
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        cut = self.last and self.last.finish_reason == "length"
        return (
            self._head
            | self._extras()
            | {
                "status": status,
                "error": None,
                "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
                "output": [*map(self._item, self.blocks)],
                "usage": counts if self.last else None,
            }
        )

    def _start(self) -> list[Json]:
        return [self._event(name, response=self._body()) for name in ("created", "in_progress")]

    def _open(self, block: Block) -> list[Json]:
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.name else {"content": []})
        added = self._event("output_item.added", output_index=block.index, item=item)
        return [added] if block.name else [added, self._of(block, "content_part.added", part=_part(block))]

    def _delta(self, block: Block, text: str) -> Json:
        return self._of(block, f"{_STREAMS[block.kind]}.delta", delta=text)

    def _close(self, block: Block) -> list[Json]:
        whole = {"name": block.name, "arguments": block.text} if block.name else {"text": block.text}
        return [
            self._of(block, f"{_STREAMS[block.kind]}.done", **whole),
            *([] if block.name else [self._of(block, "content_part.done", part=_part(block))]),
            self._event("output_item.done", output_index=block.index, item=self._item(block)),
        ]

    def _end(self) -> list[Json]:
        return [self._event(self._status(), response=self._body())]

    def _status(self) -> str:
        return "in_progress" if not self.last else "completed" if self.last.finish_reason == "stop" else "incomplete"

    def _item(self, block: Block) -> Json:
        cut = block is self.blocks[-1] and self._status() == "incomplete"
        if block.name:
            cut = arguments_of(block.text) is None
            own: Json = {"type": "function_call", "call_id": f"call_{block.id}", "name": block.name}
            own["arguments"] = block.text
        elif block.kind == "reasoning":
            own = {"type": "reasoning", "summary": [], "content": [_part(block)]}
        else:
            own = {"type": "message", "role": "assistant", "content": [_part(block)]}
        return {"id": _PREFIXES[block.kind] + block.id, "status": "incomplete" if cut else "completed"} | own

    def _of(self, block: Block, name: str, /, **fields: object) -> Json:
        """Make an event about a block's content."""
        fields |= {} if block.name else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=_PREFIXES[block.kind] + block.id, output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
