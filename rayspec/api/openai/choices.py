"""Turns one answer's pieces into OpenAI choices. An unstreamed answer is a stream of one piece."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from rayspec.api.call import new_id
from rayspec.api.openai.logprobs import LogprobWriter
from rayspec.api.openai.offsets import Echo, TextOffsets
from rayspec.api.openai.requests import Generation
from rayspec.frontend.detokenizer import Detokenizer
from rayspec.frontend.outputs import Output
from rayspec.frontend.parsers.answers import AnswerFormat, AnswerParser, Delta
from rayspec.frontend.prompts import PromptEncoder
from rayspec.frontend.templates.chat_template import REASONING_KEYS
from rayspec.protocol import EngineRequest, Logprob, Vocabulary


class Choice(ABC):
    def __init__(self, request: Generation, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._first = True

    def write(self, index: int, piece: Output) -> dict[str, Any]:
        choice = {"index": index, "finish_reason": piece.finish_reason, "logprobs": None} | self._fields(piece)
        if self._request.return_token_ids:
            choice["token_ids"] = piece.token_ids
            if self._first:
                choice["prompt_token_ids"] = piece.prompt_token_ids
        if piece.prompt_logprobs is not None and self._request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(piece.prompt_logprobs)
        if piece.finish_reason:
            choice["seed"] = piece.seed
        if piece.lossy:
            choice |= {"lossy": True} | ({"drafter_tokens": piece.stats.drafter_tokens} if piece.stats else {})
        self._first = False
        return choice

    @abstractmethod
    def _fields(self, piece: Output) -> dict[str, Any]: ...

    @cached_property
    def _logprobs(self) -> LogprobWriter:
        return LogprobWriter(self._vocabulary, self._request.return_tokens_as_token_ids)


class CompletionChoice(Choice):
    def __init__(self, request: Generation, encoder: PromptEncoder, sequence: EngineRequest, echo: Echo | None) -> None:
        super().__init__(request, encoder.vocabulary)
        self._tokenizer, self._sequence, self._echo = encoder.tokenizer.backend_tokenizer, sequence, echo
        self._length = len(echo.text) if echo else 0  # of the text so far

    def _fields(self, piece: Output) -> dict[str, Any]:
        echo = self._echo if self._first else None
        text = echo.text + piece.text if echo else piece.text
        if piece.logprobs is None:
            return {"text": text}
        tokens, offsets = piece.token_ids, self._offsets.of(piece.token_ids)
        logprobs: list[Logprob | None] = [*piece.logprobs]
        self._length += len(piece.text)
        if piece.finish_reason:  # a stop string is cut from the text, but its tokens stay
            offsets = [min(offset, self._length) for offset in offsets]
        if echo:
            tokens, offsets = piece.prompt_token_ids + tokens, echo.offsets + offsets
            logprobs = [None, *(piece.prompt_logprobs or []), *logprobs]
        return {"text": text, "logprobs": self._logprobs.for_completion(tokens, logprobs, offsets)}

    @cached_property
    def _offsets(self) -> TextOffsets:
        return TextOffsets(self._tokenizer, Detokenizer.of_answer(self._tokenizer, self._sequence), self._length)


class ChatChoice(Choice):
    def __init__(self, request: Generation, vocabulary: Vocabulary, answer: AnswerFormat) -> None:
        super().__init__(request, vocabulary)
        self._parser = AnswerParser(answer, request.stream)
        self._num_calls = 0

    def _fields(self, piece: Output) -> dict[str, Any]:
        deltas = self._parser.feed(piece.text, bool(piece.finish_reason))
        content, reasoning = ("".join(d.text for d in deltas if d.kind == kind) for kind in ("text", "reasoning"))
        calls = [self._call(delta) for delta in deltas if delta.kind == "call"]
        message: dict[str, Any] = {"role": "assistant"} if self._first else {}
        message["content"] = content or (None if calls else "")
        message |= dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {}
        message |= {"tool_calls": calls} if calls else {}
        fields: dict[str, Any] = {"delta" if self._request.stream else "message": message}
        if self._num_calls and piece.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if piece.logprobs is not None:
            fields["logprobs"] = self._logprobs.for_chat(piece.logprobs)
        return fields

    def _call(self, delta: Delta) -> dict[str, Any]:
        entry: dict[str, Any] = {"function": {"arguments": delta.text}}
        if delta.name:
            entry = {"id": new_id("call_"), "type": "function", "function": {"name": delta.name, **entry["function"]}}
            self._num_calls += 1
        return entry | ({"index": self._num_calls - 1} if self._request.stream else {})
