"""Checks request bodies and turns them into calls. It runs no model."""

import datetime
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.api.anthropic.call import MessagesCall
from rayspec.api.anthropic.requests import CountRequest, MessagesRequest
from rayspec.api.bodies import Json, set_structured_outputs
from rayspec.api.call import Call, RequestGroup
from rayspec.api.errors import ApiError
from rayspec.api.limits import MAX_SEQUENCES, BoundedTokenizer
from rayspec.api.openai.call import ChoicesCall
from rayspec.api.openai.choices import ChatChoiceWriter, ChoiceWriter, CompletionChoiceWriter
from rayspec.api.openai.offsets import Echo
from rayspec.api.openai.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from rayspec.api.openai.responses_call import ResponsesCall
from rayspec.api.openai.responses_request import ResponsesRequest
from rayspec.api.prompts import PromptOptions, tokenize_prompts
from rayspec.config.sampling_params import SamplingParams
from rayspec.errors import RequestError
from rayspec.frontend.answer_structure import Structure, schema_structure
from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.chats import ChatRenderer
from rayspec.frontend.messages.conversation import Chat
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.parsers.answers import AnswerFormat
from rayspec.frontend.prompts import samples_of
from rayspec.models.hub.digests import fingerprint_of
from rayspec.protocol import EngineRequest
from rayspec.sampling.thinking import ThinkingTracker

# A revision names a rule under which a request gets other tokens than an earlier release gave it. These names are
# hashed into such a request's fingerprint, so they must never change.
_STOPS_IN_CONTENT = "stop strings apply to the content"
_TIGHTENED_GRAMMAR = "strict tightens the grammar"

_DEFAULT_COMPLETION_TOKENS = 16  # This is OpenAI's default on the completions route.


@dataclass(slots=True, frozen=True)
class _PreparedChat:
    group: RequestGroup
    answer_format: AnswerFormat


class Service:
    """The routes of one engine, without HTTP. The server and batch files both use it."""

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
        self.fingerprint = self._fingerprint(handle.fingerprint)  # A weight update does not change this field.

        self._has_adapter = has_adapter
        self._target = handle.model
        self._encoder = handle.encoder
        self._tokenizer = BoundedTokenizer(handle.encoder)
        self._sampling_defaults = handle.sampling_defaults
        self._start_time = int(time.time())

    def chat(self, body: Json) -> Call:
        """Prepare a call of OpenAI's chat route."""
        request = ChatRequest.read(body)
        model = self.model_name(request.model)
        fields = request.sampling_fields(body)

        chat = request.chat(self.renderer.always_splits, request.response_format.required_schema())
        options = PromptOptions(request.n, request.truncate_prompt_tokens, request.add_special_tokens)
        prepared = self._prepare_chat(model, chat, fields, options, request.response_format.is_strict)

        vocabulary = self._encoder.vocabulary
        writers = [ChatChoiceWriter(request, vocabulary, prepared.answer_format) for _ in prepared.group.requests]
        return ChoicesCall(request, prepared.group, writers)

    def responses(self, body: Json) -> Call:
        """Prepare a call of OpenAI's Responses API."""
        request = ResponsesRequest.read(body)
        model = self.model_name(request.model)
        fields = request.sampling_fields(body)
        prepared = self._prepare_chat(model, request.chat(), fields, PromptOptions(), request.has_strict_schema)
        return ResponsesCall(request, prepared.group, prepared.answer_format)

    def messages(self, body: Json) -> Call:
        """Prepare a call of Anthropic's Messages API."""
        request = MessagesRequest.read(body)
        model = self.model_name(request.model)
        fields = request.sampling_fields(body)
        options = PromptOptions(may_cut_answer=True)
        prepared = self._prepare_chat(model, request.chat(), fields, options, request.has_strict_schema)
        return MessagesCall(request, prepared.group, prepared.answer_format)

    def completion(self, body: Json) -> Call:
        """Prepare a call of OpenAI's completions route, which can have several prompts."""
        request = CompletionRequest.read(body)
        model = self.model_name(request.model)
        fields = request.sampling_fields(body)
        fields.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)

        revisions = []
        schema = request.response_format.required_schema()
        if schema is not None:
            structure = schema_structure(schema, request.response_format.is_strict)
            revisions += _apply_structure(structure, fields)
        params = self._sampling_params(model, fields)

        prompts = request.prompts()
        if len(prompts) * request.n > MAX_SEQUENCES:
            raise RequestError(f"prompt: prompts times n may be at most {MAX_SEQUENCES}. Split the request.")
        options = PromptOptions(request.n, request.truncate_prompt_tokens, request.add_special_tokens)
        prompt_token_ids = tokenize_prompts(self._tokenizer, prompts, params, options)
        prepared_params = self._encoder.prepare(params)

        engine_requests: list[EngineRequest] = []
        writers: list[ChoiceWriter] = []
        for prompt, token_ids in zip(prompts, prompt_token_ids, strict=True):
            stop_if_cancelled()
            engine_request = self._encoder.make_request(token_ids, prepared_params, source=prompt)
            echo = self._echo(request, prompt, token_ids)
            for sample in samples_of(engine_request, request.n):
                engine_requests.append(sample)
                writers.append(CompletionChoiceWriter(request, self._encoder, sample, echo))

        fingerprint = functools.partial(self._fingerprint, revisions=revisions)
        group = RequestGroup(model, fingerprint, engine_requests, request.n)
        return ChoicesCall(request, group, writers)

    def count_tokens(self, body: Json) -> Json:
        """Answer Anthropic's route that counts a prompt's tokens."""
        request = CountRequest.read(body)
        self.model_name(request.model)
        text = self.renderer.prompt(request.chat()).text
        token_ids = self._tokenizer.encode(text, add_special_tokens=False, must_fit=False)
        return {"input_tokens": len(token_ids)}

    def tokenize(self, body: Json) -> Json:
        """Answer vLLM's route that tokenizes a text or a chat."""
        request = TokenizeRequest.read(body)
        self.model_name(request.model)
        has_prompt = request.prompt is not None
        has_messages = bool(request.messages)
        if has_prompt == has_messages:
            raise RequestError("Give either a prompt or messages.")

        text = request.prompt
        if text is None:
            text = self.renderer.prompt(request.chat(self.renderer.always_splits)).text
        add_special_tokens = request.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = has_prompt  # A chat template writes its own special tokens.
        token_ids = self._tokenizer.encode(text, add_special_tokens, must_fit=False)

        token_strs = None
        if request.return_token_strs:
            token_strs = self._encoder.tokenizer.convert_ids_to_tokens(token_ids)
        return {
            "count": len(token_ids),
            "max_model_len": self._encoder.max_model_len,
            "tokens": token_ids,
            "token_strs": token_strs,
        }

    def detokenize(self, body: Json) -> Json:
        """Answer vLLM's route that turns token ids into text."""
        request = DetokenizeRequest.read(body)
        self.model_name(request.model)
        self._encoder.require_known("tokens", request.tokens)

        # `decode_batch` releases Python's global lock, and `decode` does not.
        tokenizer = self._encoder.tokenizer.backend_tokenizer
        (text,) = tokenizer.decode_batch([request.tokens], skip_special_tokens=False)
        return {"prompt": text}

    def model_card(self, name: str) -> Json:
        """Describe the target or an adapter, by a name that is known to be served."""
        card: Json = {"id": name, "object": "model", "created": self._start_time, "owned_by": "rayspec"}
        if self._encoder.guidance:
            card["lossy"] = True
        if self._adapter_name(name):
            card["parent"] = self.names[0]
        card["root"] = self._target
        card["max_model_len"] = self._encoder.max_model_len
        return card

    def model_name(self, asked: str | None) -> str:
        """Check the `model` of a request, and fill it in if it is absent. The check may have to ask the router."""
        if not asked:
            return self.names[0]
        if self._adapter_name(asked) and not self._has_adapter(asked):
            advice = f"Ask for {self.names[0]}, or add the name with --served-model-name."
            message = f"The model {asked!r:.200} is not served here. {advice}"
            raise ApiError(404, message, code="model_not_found", param="model")
        return asked

    def _prepare_chat(
        self, model: str, chat: Chat, fields: Json, options: PromptOptions, strict_schema: bool
    ) -> _PreparedChat:
        """Make a chat's engine requests. Every protocol comes through here, and so gets the same tokens."""
        rendered = self.renderer.render(chat, strict_schema)
        thinking = rendered.answer.thinking

        revisions = []
        if rendered.structure:
            revisions += _apply_structure(rendered.structure, fields)
        if rendered.keeps_special_tokens:
            fields["skip_special_tokens"] = False
        fields.setdefault("max_tokens", None)  # By default, an answer can fill the context.
        params = self._sampling_params(model, fields)
        if thinking and params.stop:
            revisions.append(_STOPS_IN_CONTENT)

        (token_ids,) = tokenize_prompts(self._tokenizer, [rendered.prompt.text], params, options)
        prepared_params = self._encoder.prepare(params, rendered.rules)
        engine_request = self._encoder.make_request(token_ids, prepared_params, source=chat.messages)
        engine_request.continues_prompt = chat.continues
        engine_request.reasoning_tags = thinking
        engine_request.template_date = rendered.prompt.template_date

        thinking_tracker = None
        if thinking:
            thinking_tracker = ThinkingTracker(thinking, self._encoder.vocabulary)
        group = RequestGroup(
            model=model,
            fingerprint=functools.partial(self._fingerprint, revisions=revisions),
            requests=samples_of(engine_request, options.n),
            n=options.n,
            thinking_tracker=thinking_tracker,
        )
        return _PreparedChat(group, rendered.answer)

    def _sampling_params(self, model: str, fields: Json) -> SamplingParams:
        """Check a body's sampling fields, which override the model's own defaults."""
        values = {**self._sampling_defaults, **fields, "lora": self._adapter_name(model)}
        return SamplingParams(**values)

    def _adapter_name(self, model: str) -> str | None:
        """Return the adapter that a served name chooses, or None for one of the target's names."""
        if model in self.names or model == self._target:
            return None
        return model

    def _fingerprint(self, fingerprint: str, revisions: Sequence[str] = ()) -> str:
        """Extend the engine's fingerprint by the named parsers, since they change prompts and grammars.

        `revisions` are the names of the changed rules that apply to the request.
        """
        if self.parsers != Parsers():
            fingerprint = fingerprint_of(fingerprint, self.parsers.reasoning, self.parsers.tool_call)
        if revisions:
            fingerprint = fingerprint_of(fingerprint, *revisions)
        return fingerprint

    def _echo(self, request: CompletionRequest, prompt: str | list[int], token_ids: list[int]) -> Echo | None:
        """Return a prompt as its choices repeat it, or None if the request does not ask for that."""
        if not request.echo:
            return None
        tokenizer = self._encoder.tokenizer
        with_offsets = request.logprobs is not None
        if isinstance(prompt, str) and request.truncate_prompt_tokens is None:
            return Echo.of_text(tokenizer, prompt, request.add_special_tokens, with_offsets)
        return Echo.of_tokens(tokenizer.backend_tokenizer, token_ids, with_offsets)


def _apply_structure(structure: Structure, fields: Json) -> list[str]:
    """Add a constraint to these sampling fields, and return the revisions that apply to the constraint."""
    set_structured_outputs(fields, structure.outputs)
    if structure.is_tightened:
        return [_TIGHTENED_GRAMMAR]
    return []
