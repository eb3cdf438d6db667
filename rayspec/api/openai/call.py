"""A call of the chat or the completions route: the response or the chunks that its pieces become."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from rayspec.api.call import Call, Job
from rayspec.api.errors import ApiError
from rayspec.api.openai.choices import Choice
from rayspec.api.openai.requests import ChatRequest, CompletionRequest, Generation
from rayspec.frontend.outputs import Output, gather, join


class ChoicesCall(Call):
    names_events = False

    def __init__(self, request: Generation, job: Job, choices: list[Choice]) -> None:
        """The job has `request.n` sequences for each prompt."""
        chat = isinstance(request, ChatRequest)
        super().__init__("chatcmpl-" if chat else "cmpl-", request.stream, job)
        self.request = request
        self.repeats_prompts = request.return_token_ids or (isinstance(request, CompletionRequest) and request.echo)
        self._choices = choices
        self._head = {
            "id": self.id,
            "object": ("chat.completion.chunk" if request.stream else "chat.completion") if chat else "text_completion",
            "created": int(time.time()),
            "model": job.model,
        }
        self._held: list[list[Output]] = [[] for _ in job.requests]

    def response(
        self, pieces: Iterable[tuple[int, Output]], finish: Callable[[dict[str, Any]], object] = lambda choice: choice
    ) -> dict[str, Any]:
        choices, in_chat, outputs = [], {}, gather(len(self.requests), pieces)
        mixed = len({version for output in outputs for version, _ in output.weights_spans}) > 1
        for index, output in enumerate(outputs):
            choice = self._write(index, output, mixed)
            if not index and isinstance(self.request, ChatRequest):  # where vLLM puts them
                in_chat = {key: choice[key] for key in ("prompt_token_ids", "prompt_logprobs") if key in choice}
            choices.append(finish(choice))
        return self._head | {"choices": choices, "usage": self._usage()} | in_chat

    def chunks(self, index: int, piece: Output) -> list[dict[str, Any]]:
        held, options = self._held[index], self.request.stream_options
        held.append(piece)
        if not piece.finish_reason and sum(len(each.token_ids) for each in held) < self.request.stream_interval:
            return []
        choice = self._write(index, joined := join(held), len(joined.weights_spans) > 1)
        chunk: dict[str, Any] = self._head | {"choices": [choice]}
        held.clear()
        if not options.include_usage:
            return [chunk]
        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        last = len(self.usage.stats) == len(self.requests)
        return [chunk, self._head | {"choices": [], "usage": self._usage()}] if last else [chunk]

    def failure(self, error: ApiError) -> dict[str, Any]:
        return error.body()

    def _write(self, index: int, piece: Output, mixed: bool) -> dict[str, Any]:
        """`mixed` says that several versions of the weights have made the body's tokens."""
        self.usage.add(index, piece)
        self._head |= self._job.weights_of(piece)
        return self._choices[index].write(index, piece) | ({"weights_spans": piece.weights_spans} if mixed else {})

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "accepted_prediction_tokens": usage.accepted,
                "rejected_prediction_tokens": usage.drafted - usage.accepted,
            },
        }
