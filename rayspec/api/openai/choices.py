"""Turns one answer's pieces into OpenAI choices. An unstreamed answer is a stream of one piece."""

from abc import ABC, abstractmethod
from functools import cached_property

from rayspec.api.bodies import Json
from rayspec.api.call import new_id
from rayspec.api.openai.logprobs import LogprobWriter
from rayspec.api.openai.offsets import Echo, TextOffsets
from rayspec.api.openai.requests import GenerationRequest
from rayspec.frontend.detokenizer import Detokenizer
from rayspec.frontend.outputs import Output
from rayspec.frontend.parsers.answers import AnswerFormat, AnswerParser, Delta
from rayspec.frontend.prompts import PromptEncoder
from rayspec.frontend.templates.chat_template import REASONING_KEYS
from rayspec.protocol import EngineRequest, Logprob, Vocabulary


class ChoiceWriter(ABC):
    """Writes the fields that the choices of both routes have. A subclass adds its route's own fields."""

    def __init__(self, request: GenerationRequest, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._is_first_piece = True

    def write(self, index: int, piece: Output) -> Json:
        """Return the choice for the answer's next piece."""
        choice: Json = {"index": index, "finish_reason": piece.finish_reason, "logprobs": None}
        choice.update(self._route_fields(piece))

        if self._request.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if self._is_first_piece:
                choice["prompt_token_ids"] = piece.prompt_token_ids
        if piece.prompt_logprobs is not None and self._request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprob_writer.for_prompt(piece.prompt_logprobs)
        if piece.finish_reason:
            choice["seed"] = piece.seed
        if piece.lossy:
            choice["lossy"] = True
            if piece.stats:
                choice["drafter_tokens"] = piece.stats.drafter_tokens

        self._is_first_piece = False
        return choice

    @abstractmethod
    def _route_fields(self, piece: Output) -> Json:
        """Return the fields of a choice that depend on the route."""

    @cached_property
    def _logprob_writer(self) -> LogprobWriter:
        return LogprobWriter(self._vocabulary, as_token_ids=self._request.return_tokens_as_token_ids)


class CompletionChoiceWriter(ChoiceWriter):
    """Writes an answer as plain text, after its prompt if the request asks for an echo."""

    def __init__(
        self, request: GenerationRequest, encoder: PromptEncoder, engine_request: EngineRequest, echo: Echo | None
    ) -> None:
        super().__init__(request, encoder.vocabulary)
        self._tokenizer = encoder.tokenizer.backend_tokenizer
        self._engine_request = engine_request
        self._echo = echo

        # This counts the characters that have been returned. Only the offsets of logprobs need it.
        self._text_length = 0
        if echo:
            self._text_length = len(echo.text)

    def _route_fields(self, piece: Output) -> Json:
        fields: Json = {"text": piece.text}
        if self._echo and self._is_first_piece:
            fields["text"] = self._echo.text + piece.text
        if piece.logprobs is not None:
            fields["logprobs"] = self._write_logprobs(piece, piece.logprobs)
        return fields

    def _write_logprobs(self, piece: Output, output_logprobs: list[Logprob]) -> Json:
        token_ids = piece.token_ids
        logprobs: list[Logprob | None] = list(output_logprobs)
        offsets = self._text_offsets.advance(token_ids)

        self._text_length += len(piece.text)
        if piece.finish_reason:  # A stop string is cut from the text, but its tokens stay.
            offsets = [min(offset, self._text_length) for offset in offsets]

        if self._echo and self._is_first_piece:
            token_ids = piece.prompt_token_ids + token_ids
            offsets = self._echo.offsets + offsets
            prompt_logprobs = piece.prompt_logprobs or []
            logprobs = [None, *prompt_logprobs, *logprobs]  # The prompt's first token has no logprob.
        return self._logprob_writer.for_completion(token_ids, logprobs, offsets)

    @cached_property
    def _text_offsets(self) -> TextOffsets:
        detokenizer = Detokenizer.of_answer(self._tokenizer, self._engine_request)
        return TextOffsets(self._tokenizer, detokenizer, start=self._text_length)


class ChatChoiceWriter(ChoiceWriter):
    """Writes an answer as an assistant's message, with its reasoning and its tool calls apart from its content."""

    def __init__(self, request: GenerationRequest, vocabulary: Vocabulary, answer_format: AnswerFormat) -> None:
        super().__init__(request, vocabulary)
        self._parser = AnswerParser(answer_format, request.stream)
        self._num_tool_calls = 0

    def _route_fields(self, piece: Output) -> Json:
        is_finished = bool(piece.finish_reason)
        message = self._write_message(self._parser.feed(piece.text, is_finished))

        fields: Json = {}
        if self._request.stream:
            fields["delta"] = message
        else:
            fields["message"] = message
        if self._num_tool_calls and piece.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if piece.logprobs is not None:
            fields["logprobs"] = self._logprob_writer.for_chat(piece.logprobs)
        return fields

    def _write_message(self, deltas: list[Delta]) -> Json:
        content = "".join(delta.text for delta in deltas if delta.kind == "text")
        reasoning = "".join(delta.text for delta in deltas if delta.kind == "reasoning")
        tool_calls = [self._write_tool_call(delta) for delta in deltas if delta.kind == "call"]

        message: Json = {}
        if self._is_first_piece:
            message["role"] = "assistant"
        message["content"] = content
        if tool_calls and not content:
            message["content"] = None
        if reasoning:
            for key in REASONING_KEYS:
                message[key] = reasoning
        if tool_calls:
            message["tool_calls"] = tool_calls
        return message

    def _write_tool_call(self, delta: Delta) -> Json:
        """Write the start of a tool call if the delta has a name, and otherwise more of the last call's arguments."""
        tool_call: Json
        if delta.name:
            self._num_tool_calls += 1
            function = {"name": delta.name, "arguments": delta.text}
            tool_call = {"id": new_id("call_"), "type": "function", "function": function}
        else:
            tool_call = {"function": {"arguments": delta.text}}

        if self._request.stream:
            tool_call["index"] = self._num_tool_calls - 1
        return tool_call
