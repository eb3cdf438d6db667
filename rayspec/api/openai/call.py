"""A call of the chat or the completions route: the response or the chunks that its pieces become."""

import time
from collections.abc import Callable, Iterable, Sequence

from rayspec.api.bodies import Json
from rayspec.api.call import Call, RequestGroup
from rayspec.api.errors import ApiError
from rayspec.api.openai.choices import ChoiceWriter
from rayspec.api.openai.requests import ChatRequest, CompletionRequest
from rayspec.frontend.outputs import Output, gather, join

# vLLM returns these fields of a chat at the top of the response, as well as in each choice.
_CHAT_PROMPT_KEYS = ("prompt_token_ids", "prompt_logprobs")


class ChoicesCall(Call):
    """Writes each engine request's answer as one of OpenAI's choices."""

    names_events = False

    def __init__(
        self, request: ChatRequest | CompletionRequest, group: RequestGroup, writers: Sequence[ChoiceWriter]
    ) -> None:
        """`writers` has one writer for each request of the group."""
        if isinstance(request, CompletionRequest):
            id_prefix = "cmpl-"
            object_type = "text_completion"
        elif request.stream:
            id_prefix = "chatcmpl-"
            object_type = "chat.completion.chunk"
        else:
            id_prefix = "chatcmpl-"
            object_type = "chat.completion"
        super().__init__(id_prefix, request.stream, group)

        self.repeats_prompts = request.return_token_ids or request.echo
        self._request = request
        self._writers = writers
        self._unsent_pieces: list[list[Output]] = [[] for _ in group.requests]

        # The response and every chunk start with these fields.
        self._header: Json = {
            "id": self.id,
            "object": object_type,
            "created": int(time.time()),
            "model": group.model,
        }

    def response(
        self, pieces: Iterable[tuple[int, Output]], finish: Callable[[Json], object] = lambda choice: choice
    ) -> Json:
        outputs = gather(len(self.requests), pieces)
        weight_versions: set[int] = set()
        for output in outputs:
            weight_versions.update(version for version, _ in output.weights_spans)

        choices = []
        prompt_fields = {}
        for index, output in enumerate(outputs):
            choice = self._write_choice(index, output, has_mixed_weights=len(weight_versions) > 1)
            if index == 0 and isinstance(self._request, ChatRequest):
                prompt_fields = {key: choice[key] for key in _CHAT_PROMPT_KEYS if key in choice}
            choices.append(finish(choice))
        return {**self._header, "choices": choices, "usage": self._usage_fields(), **prompt_fields}

    def chunks(self, index: int, piece: Output) -> list[Json]:
        unsent_pieces = self._unsent_pieces[index]
        unsent_pieces.append(piece)
        num_unsent_tokens = sum(len(unsent.token_ids) for unsent in unsent_pieces)
        if not piece.finish_reason and num_unsent_tokens < self._request.stream_interval:
            return []

        joined = join(unsent_pieces)
        unsent_pieces.clear()
        choice = self._write_choice(index, joined, has_mixed_weights=len(joined.weights_spans) > 1)
        chunk = {**self._header, "choices": [choice]}

        options = self._request.stream_options
        if not options.include_usage:
            return [chunk]
        chunk["usage"] = None
        if options.continuous_usage_stats:
            chunk["usage"] = self._usage_fields()

        all_finished = len(self.usage.stats) == len(self.requests)
        if not all_finished:
            return [chunk]
        usage_chunk = {**self._header, "choices": [], "usage": self._usage_fields()}
        return [chunk, usage_chunk]

    def failure(self, error: ApiError) -> Json:
        return error.openai_body()

    def _write_choice(self, index: int, piece: Output, has_mixed_weights: bool) -> Json:
        """Count a piece, name its weights in the header, and return its choice.

        `has_mixed_weights` says that several versions of the weights made the tokens of this response or chunk.
        """
        self.usage.add(index, piece)
        self._header.update(self._group.weight_fields(piece))

        choice = self._writers[index].write(index, piece)
        if has_mixed_weights:
            choice["weights_spans"] = piece.weights_spans
        return choice

    def _usage_fields(self) -> Json:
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
