"""Checks request bodies and turns them into calls. It runs no model."""

import datetime
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.api.anthropic.call import MessagesCall
from rayspec.api.anthropic.requests import CountRequest, MessagesRequest
from rayspec.api.bodies import Json, constrain
from rayspec.api.call import Call, Job
from rayspec.api.errors import ApiError
from rayspec.api.limits import MAX_SEQUENCES
from rayspec.api.openai import requests
from rayspec.api.openai.call import ChoicesCall
from rayspec.api.openai.choices import ChatChoice, Choice, CompletionChoice
from rayspec.api.openai.offsets import Echo
from rayspec.api.openai.responses_call import ResponsesCall
from rayspec.api.openai.responses_request import ResponsesRequest
from rayspec.api.sequences import SequenceMaker, Shape
from rayspec.errors import RequestError
from rayspec.frontend.answer_structure import schema_structure
from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.chats import ChatRenderer
from rayspec.frontend.messages.conversation import Chat
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.parsers.answers import AnswerFormat
from rayspec.models.hub.digests import fingerprint_of
from rayspec.protocol import EngineRequest
from rayspec.sampling.thinking import ThinkingTracker

# These name the rules under which a request gets other tokens than an earlier release gave it. They are hashed into
# that request's fingerprint, so they must never change.
_STOPS_IN_CONTENT = "stop strings apply to the content"
_TIGHTENED_GRAMMAR = "strict tightens the grammar"


class Service:
    def __init__(
        self,
        handle: EngineHandle,
        served_names: Sequence[str] = (),
        parsers: Parsers | None = None,
        has_adapter: Callable[[str], bool] = lambda _: False,
        today: datetime.date | None = None,
    ) -> None:
        """If `today` is given, chat templates print it in place of the clock's date."""
        self.names = list(served_names) or [handle.model]
        self.routes: dict[str, Callable[[Json], Call]] = {
            "/v1/chat/completions": self.chat,
            "/v1/completions": self.completion,
            "/v1/responses": self.responses,
            "/v1/messages": self.messages,
        }
        self.parsers = parsers or Parsers()
        self.renderer = ChatRenderer(handle.encoder, self.parsers, today)
        self.fingerprint = self._fingerprint(handle.fingerprint)  # at the start
        self._has_adapter = has_adapter
        self._target = handle.model
        self._encoder = handle.encoder
        self._maker = SequenceMaker(handle.encoder, handle.sampling_defaults)
        self._started = int(time.time())

    def chat(self, body: Json) -> Call:
        request = requests.ChatRequest.read(body)
        model, fields = self.model_name(request.model), request.sampling_fields(body)
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs: set logprobs to true as well.")
        if request.echo:
            raise RequestError("echo: a chat cannot return its prompt. Remove it, or use /v1/completions.")
        fields["logprobs"] = request.top_logprobs if request.logprobs else None
        chat = request.chat(self.renderer.always_splits, request.response_format.required_schema())
        shape = Shape(request.n, request.truncate_prompt_tokens, request.add_special_tokens)
        job, answer = self._chat_job(model, chat, fields, shape, request.response_format.is_strict)
        return ChoicesCall(request, job, [ChatChoice(request, self._encoder.vocabulary, answer) for _ in job.requests])

    def responses(self, body: Json) -> Call:
        request = ResponsesRequest.read(body)
        model, fields = self.model_name(request.model), request.sampling_fields(body)
        job, answer = self._chat_job(model, request.chat(), fields, Shape(), request.has_strict_schema)
        return ResponsesCall(request, job, answer)

    def messages(self, body: Json) -> Call:
        request = MessagesRequest.read(body)
        model, fields = self.model_name(request.model), request.sampling_fields(body)
        shape = Shape(may_cut_answer=True)
        job, answer = self._chat_job(model, request.chat(), fields, shape, request.has_strict_schema)
        return MessagesCall(request, job, answer)

    def completion(self, body: Json) -> Call:
        request = requests.CompletionRequest.read(body)
        model, fields = self.model_name(request.model), request.sampling_fields(body)
        revisions = []
        if (schema := request.response_format.required_schema()) is not None:
            structure = schema_structure(schema, request.response_format.is_strict)
            constrain(fields, structure.outputs)
            if structure.is_tightened:
                revisions.append(_TIGHTENED_GRAMMAR)
        if request.echo and request.logprobs is not None:
            fields.setdefault("prompt_logprobs", request.logprobs)
        params = self._maker.params(
            {"max_tokens": 16, **fields, "logprobs": request.logprobs, "lora": self._lora(model)}
        )
        many = isinstance(request.prompt, list) and request.prompt and not isinstance(request.prompt[0], int)
        prompts = list(request.prompt) if many else [request.prompt]
        if len(prompts) * request.n > MAX_SEQUENCES:
            raise RequestError(f"prompt: prompts times n may be at most {MAX_SEQUENCES}. Split the request.")
        shape = Shape(request.n, request.truncate_prompt_tokens, request.add_special_tokens)
        tokens = self._maker.prompt_tokens(prompts, params, shape)
        prepared, sequences, choices = self._encoder.prepare(params), list[EngineRequest](), list[Choice]()
        for prompt, ids in zip(prompts, tokens, strict=True):
            stop_if_cancelled()
            sequences += (own := self._maker.requests(prompt, ids, prepared, shape))
            echo = self._echo(request, prompt, ids) if request.echo else None
            choices += [CompletionChoice(request, self._encoder, each, echo) for each in own]
        fingerprint = functools.partial(self._fingerprint, revisions=revisions)
        return ChoicesCall(request, Job(model, fingerprint, sequences, request.n), choices)

    def count_tokens(self, body: Json) -> Json:
        request = CountRequest.read(body)
        self.model_name(request.model)
        prompt = self.renderer.prompt(request.chat()).text
        return {"input_tokens": len(self._maker.tokenizer.encode(prompt, False, must_fit=False))}

    def tokenize(self, body: Json) -> Json:
        request = requests.TokenizeRequest.read(body)
        self.model_name(request.model)
        if (request.prompt is None) == (not request.messages):
            raise RequestError("Give either a prompt or messages.")
        chat = request.chat(self.renderer.always_splits)
        text = self.renderer.prompt(chat).text if request.prompt is None else request.prompt
        special = request.prompt is not None if request.add_special_tokens is None else request.add_special_tokens
        tokens = self._maker.tokenizer.encode(text, special, must_fit=False)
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
        # The batch form releases Python's global lock.
        return {"prompt": self._encoder.tokenizer.backend_tokenizer.decode_batch([request.tokens], False)[0]}

    def model_card(self, name: str) -> Json:
        """Describe the target or an adapter, by a name that is known to be served."""
        card: Json = {"id": name, "object": "model", "created": self._started, "owned_by": "rayspec"}
        card |= {"lossy": True} if self._encoder.guidance else {}
        card |= {"parent": self.names[0]} if self._lora(name) else {}
        return card | {"root": self._target, "max_model_len": self._encoder.max_model_len}

    def model_name(self, asked: str | None) -> str:
        """Check the `model` of a request, and fill it in if it is absent. It may have to ask the router."""
        if asked and self._lora(asked) and not self._has_adapter(asked):
            advice = f"Ask for {self.names[0]}, or add the name with --served-model-name."
            raise ApiError(404, f"The model {asked!r:.200} is not served here. {advice}", "model_not_found", "model")
        return asked or self.names[0]

    def _lora(self, model: str) -> str | None:
        """The adapter that a served name chooses, or None if it is one of the target's names."""
        return None if model in (*self.names, self._target) else model

    def _fingerprint(self, fingerprint: str, revisions: Sequence[str] = ()) -> str:
        """Extend the engine's fingerprint by the named parsers, since they change prompts and grammars.

        `revisions` are the names of the changed rules that apply to the request.
        """
        if self.parsers != Parsers():
            fingerprint = fingerprint_of(fingerprint, self.parsers.reasoning, self.parsers.tool_call)
        if revisions:
            fingerprint = fingerprint_of(fingerprint, *revisions)
        return fingerprint

    def _chat_job(
        self, model: str, chat: Chat, fields: Json, shape: Shape, strict_schema: bool
    ) -> tuple[Job, AnswerFormat]:
        """Make a chat's engine requests. Every protocol comes through here, and so gets the same tokens."""
        rendered = self.renderer.render(chat, strict_schema)
        revisions = []
        if rendered.structure:
            constrain(fields, rendered.structure.outputs)
            if rendered.structure.is_tightened:
                revisions.append(_TIGHTENED_GRAMMAR)
        if rendered.keeps_special_tokens:
            fields["skip_special_tokens"] = False
        params = self._maker.params({"max_tokens": None, "lora": self._lora(model)} | fields)
        (prompt,) = self._maker.prompt_tokens([rendered.prompt.text], params, shape)
        thinking = rendered.answer.thinking
        if thinking and params.stop:
            revisions.append(_STOPS_IN_CONTENT)
        sequences = self._maker.requests(
            chat.messages, prompt, self._encoder.prepare(params, rendered.logits_processors), shape
        )
        for sequence in sequences:
            sequence.continues_prompt = chat.continues
            sequence.reasoning_tags = thinking
            sequence.template_date = rendered.prompt.template_date
        tracker = ThinkingTracker(thinking, self._encoder.vocabulary) if thinking else None
        fingerprint = functools.partial(self._fingerprint, revisions=revisions)
        return Job(model, fingerprint, sequences, shape.n, tracker), rendered.answer

    def _echo(self, request: requests.CompletionRequest, prompt: Any, tokens: list[int]) -> Echo:
        tokenizer, with_offsets = self._encoder.tokenizer, request.logprobs is not None
        if isinstance(prompt, str) and request.truncate_prompt_tokens is None:
            return Echo.of_text(tokenizer, prompt, request.add_special_tokens, with_offsets)
        return Echo.of_tokens(tokenizer.backend_tokenizer, tokens, with_offsets)
