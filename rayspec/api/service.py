"""Checks request bodies and turns them into calls. It runs no model."""

import dataclasses
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from rayspec.api import requests
from rayspec.api.call import Call
from rayspec.api.choices import ChatChoice, Choice, CompletionChoice
from rayspec.api.errors import ApiError
from rayspec.api.tools import Toolbox
from rayspec.errors import RequestError
from rayspec.launch import Launched
from rayspec.params import SamplingParams
from rayspec.prompts import Prompt
from rayspec.protocol import Submission

MAX_SEQUENCES = 4096  # prompts times n

Json = dict[str, Any]


class Service:
    def __init__(self, launched: Launched, served_names: Sequence[str] = ()) -> None:
        self.names = list(served_names) or [launched.model]
        self.routes = {"/v1/chat/completions": self.chat, "/v1/completions": self.completion}
        self._target = launched.model
        self._encoder = launched.encoder
        self._defaults = launched.sampling_defaults
        self._started = int(time.time())
        longest_token = max(map(len, self._encoder.tokenizer.get_vocab()))
        self._most_characters = longest_token * self._encoder.max_model_len

    def chat(self, body: Json) -> Call:
        request = requests.ChatRequest.read(body)
        model, fields = self.model_name(request.model), requests.sampling_fields(request, body)
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs: set logprobs to true as well.")
        toolbox = Toolbox(request, self._encoder)
        if structure := toolbox.structure(request.response_format.required_schema()):
            requests.constrain(fields, structure)
        if toolbox.needs_special_tokens():
            fields["skip_special_tokens"] = False
        params = self._params({"max_tokens": None} | fields, request.top_logprobs if request.logprobs else None)
        self._refuse_at_a_glance(request, sum(len(str(message.get("content"))) for message in request.messages))
        submissions = self._submissions(request, request.messages, toolbox.prompt(), params)
        choices: list[Choice] = [
            ChatChoice(request, self._encoder.vocabulary, toolbox.parser(), toolbox.max_calls) for _ in submissions
        ]
        return Call(request, model, submissions, choices)

    def completion(self, body: Json) -> Call:
        request = requests.CompletionRequest.read(body)
        model, fields = self.model_name(request.model), requests.sampling_fields(request, body)
        if (schema := request.response_format.required_schema()) is not None:
            requests.constrain(fields, {"json": schema})
        if request.echo and request.logprobs is not None:
            fields.setdefault("prompt_logprobs", request.logprobs)
        params = self._params({"max_tokens": 16} | fields, request.logprobs)
        many = isinstance(request.prompt, list) and request.prompt and not isinstance(request.prompt[0], int)
        prompts = list(request.prompt) if many else [request.prompt]
        if len(prompts) * request.n > MAX_SEQUENCES:
            raise RequestError(f"prompt: prompts times n may be at most {MAX_SEQUENCES}. Split the request.")
        submissions: list[Submission] = []
        choices: list[Choice] = []
        for prompt in prompts:
            submissions += self._submissions(request, prompt, self._tokens(request, prompt), params)
            echo = self._echo(request, prompt, submissions[-1].prompt) if request.echo else None
            choices += [CompletionChoice(request, self._encoder.vocabulary, echo) for _ in range(request.n)]
        return Call(request, model, submissions, choices)

    def tokenize(self, body: Json) -> Json:
        request = requests.TokenizeRequest.read(body)
        self.model_name(request.model)
        if (request.prompt is None) == (not request.messages) or (request.messages and request.add_special_tokens):
            raise RequestError("Give either a prompt, or messages without add_special_tokens.")
        if request.prompt is None:
            tokens = Toolbox(request, self._encoder).prompt()
        else:
            tokens = self._encoder.encode_text(request.prompt, request.add_special_tokens is not False)
        names = self._encoder.tokenizer.convert_ids_to_tokens(tokens) if request.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self._encoder.max_model_len,
            "tokens": tokens,
            "token_strs": names,
        }

    def detokenize(self, body: Json) -> Json:
        request = requests.DetokenizeRequest.read(body)
        self.model_name(request.model)
        self._encoder.require_known("tokens", request.tokens)
        return {"prompt": self._decode(request.tokens)}

    def model_card(self, name: str) -> Json:
        card = {"id": self.model_name(name), "object": "model", "created": self._started, "owned_by": "rayspec"}
        card |= {"lossy": True} if self._encoder.guidance else {}
        return card | {"root": self._target, "max_model_len": self._encoder.max_model_len}

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in (*self.names, self._target):
            advice = f"Ask for {self.names[0]}, or add the name with --served-model-name."
            raise ApiError(404, f"The model {asked!r:.200} is not served here. {advice}", "model_not_found", "model")
        return asked or self.names[0]

    def _params(self, fields: Mapping[str, Any], logprobs: int | None) -> SamplingParams:
        return SamplingParams(**{**self._defaults, **fields}, logprobs=logprobs)

    def _tokens(self, request: requests.CompletionRequest, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_at_a_glance(request, len(prompt))
            return self._encoder.encode_text(prompt, request.add_special_tokens)
        if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
            raise RequestError("prompt: give a string, a list of token ids, or a list of either.")
        return prompt

    def _submissions(
        self, request: requests.Generation, source: Prompt, prompt: list[int], params: SamplingParams
    ) -> list[Submission]:
        """One for each choice. Choice i has the seed plus i."""
        context, asked, kept = self._encoder.max_model_len, params.max_tokens, request.truncate_prompt_tokens
        if kept is not None:
            prompt = prompt[max(0, len(prompt) - (kept if kept >= 0 else context - (asked or 1))) :]
        first = self._encoder.submission(prompt, params, source)
        if asked and first.max_tokens < asked:
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and you asked for {len(prompt)} in the "
                f"prompt and {asked} in the answer. Shorten the prompt or lower max_tokens."
            )
        samplings = (
            dataclasses.replace(first.sampling, seed=_wrapped(first.sampling.seed + i)) for i in range(request.n)
        )
        return [dataclasses.replace(first, id=uuid.uuid4().hex, sampling=sampling) for sampling in samplings]

    def _refuse_at_a_glance(self, request: requests.Generation, characters: int) -> None:
        """Tokenizing megabytes takes seconds."""
        if characters > self._most_characters and request.truncate_prompt_tokens is None:
            raise RequestError(
                f"This model's maximum context length is {self._encoder.max_model_len} tokens, and the prompt has "
                f"{characters} characters. Shorten the prompt."
            )

    def _echo(self, request: requests.Generation, prompt: Any, tokens: list[int]) -> str:
        return prompt if isinstance(prompt, str) and request.truncate_prompt_tokens is None else self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        return self._encoder.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)


def _wrapped(seed: int) -> int:
    return seed % 2**64 if seed > 0 else seed
