"""Turns prompts and sampling parameters into checked requests."""

import dataclasses
import datetime
import hashlib
import numbers
import secrets
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rayspec.config.sampling_params import SamplingParams
from rayspec.errors import ContextLengthError, RequestError
from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.messages.conversation import Conversation, content_of, is_conversation, require_conversation
from rayspec.frontend.structured_output.grammars import GrammarCompiler
from rayspec.frontend.templates.chat_template import ChatTemplate
from rayspec.protocol import (
    EngineRequest,
    Guidance,
    LogitsProcessorSpec,
    PackedLogitsProcessors,
    Sampling,
    Thinking,
    Vocabulary,
)

Prompt = str | Sequence[int] | Conversation

# A token has far fewer characters on average. So a text that is cut to this many a token can still fill the context.
MAX_CHARACTERS_PER_TOKEN = 16

_MIN_TEMPERATURE = 1e-5  # A lower temperature means greedy decoding.
_RANDOM_SEED_BITS = 53  # JavaScript's JSON keeps integers of this many bits exactly.


@dataclass(slots=True, frozen=True)
class PreparedParams:
    """Sampling parameters, checked and compiled once for all the prompts that they apply to."""

    params: SamplingParams
    sampling: Sampling  # `make_request` fills in the seed and the prompt's length.
    stop: list[str]


@dataclass(slots=True)
class ChatRules:
    """What a chat's formats of reasoning and of tool calls add to its logits processors."""

    thinking: Thinking | None = None
    call_openings: list[int] = field(default_factory=list)
    bad_words: list[list[int]] = field(default_factory=list)
    end_tokens: list[int] = field(default_factory=list)
    frame: str | None = None  # This Lark grammar surrounds the request's own grammar, which it calls @answer.


@dataclass(slots=True)
class PromptEncoder:
    """Tokenizes one model's prompts, and builds their engine requests."""

    tokenizer: Any  # This is a tokenizer of transformers.
    vocab_size: int
    vocabulary: Vocabulary
    max_model_len: int
    guidance: Guidance | None = None  # These are the engine's `reward` settings, if it has a reward.
    date: datetime.date | None = None  # A chat template prints this date in place of today's.
    grammars: GrammarCompiler = field(init=False)
    template: ChatTemplate = field(init=False)

    def __post_init__(self) -> None:
        self.grammars = GrammarCompiler(self.vocabulary)
        self.template = ChatTemplate(self.tokenizer, self.date)

    def request_for(
        self, prompt: Prompt, settings: SamplingParams | PreparedParams, today: datetime.date | None = None
    ) -> EngineRequest:
        """Encode a prompt, and build its checked request. If `today` is given, it stands in for the clock's date."""
        if not is_conversation(prompt):
            return self.make_request(self.encode(prompt), settings, source=prompt)

        token_ids, template_date = self._encode_chat(prompt, today)
        request = self.make_request(token_ids, settings, source=prompt)
        request.template_date = template_date
        return request

    def encode(self, prompt: Prompt) -> list[int]:
        """Return the token ids of a prompt in any of its forms."""
        if isinstance(prompt, str):
            return self.encode_text(prompt)
        if is_conversation(prompt):
            return self.encode_chat(prompt)  # type: ignore[arg-type]
        return require_token_ids(prompt)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        stop_if_cancelled()
        _require_unicode("The prompt", text)
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_chat(self, messages: Conversation) -> list[int]:
        token_ids, _ = self._encode_chat(messages, today=None)
        return token_ids

    def prepare(self, params: SamplingParams, chat_rules: ChatRules | None = None) -> PreparedParams:
        """Check sampling parameters against the model, and compile their logits processors."""
        self.require_known("logit_bias", params.logit_bias)
        self.require_known("stop_token_ids", params.stop_token_ids)
        self.require_known("allowed_token_ids", params.allowed_token_ids or ())
        texts = [*params.stop, *params.bad_words, params.prediction, params.cache_salt, params.lora or ""]
        _require_unicode(
            "A stop string, a bad word, the prediction, the cache salt or the adapter's name", "".join(texts)
        )

        chat_rules = chat_rules or ChatRules()
        stop_tokens = set(params.stop_token_ids)
        if not params.ignore_eos:
            stop_tokens.update(self.vocabulary.end_tokens, chat_rules.end_tokens)
        stop_token_ids = sorted(stop_tokens)

        temperature = params.temperature
        if temperature < _MIN_TEMPERATURE:
            temperature = 0.0

        top_k = max(params.top_k, 0)  # Both -1 and 0 mean no limit.
        top_p = params.top_p
        if top_p == 0:  # A `top_p` of zero keeps only the likeliest token.
            top_k = 1
            top_p = 1.0

        sampling = Sampling(
            seed=0,
            prompt_length=0,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            min_tokens=params.min_tokens,
            stop_token_ids=stop_token_ids,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            logits_processors=self._logits_processors(params, stop_token_ids, chat_rules),
            prediction=self._encode_prediction(params.prediction),
            processed_logprobs=params.logprobs_mode == "processed",
        )
        return PreparedParams(params, sampling, stop=list(params.stop))

    def make_request(
        self, prompt: list[int], settings: SamplingParams | PreparedParams, source: Prompt | None = None
    ) -> EngineRequest:
        """Build a checked request.

        `source` is the prompt before it was tokenized. For several prompts, `prepare` their settings first.
        """
        if isinstance(settings, SamplingParams):
            settings = self.prepare(settings)
        params = settings.params

        if not prompt:
            raise RequestError("The prompt is empty. Give it at least one token.")
        max_tokens = self._fit_max_tokens(len(prompt), params.max_tokens)
        self.require_known("prompt", prompt)

        seed = params.seed
        if seed is None:
            seed = secrets.randbits(_RANDOM_SEED_BITS)

        return EngineRequest(
            id=uuid.uuid4().hex,
            prompt=prompt,
            sampling=dataclasses.replace(settings.sampling, seed=seed, prompt_length=len(prompt)),
            max_tokens=max_tokens,
            stop=settings.stop,
            include_stop_str_in_output=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            continues_prompt=not is_conversation(source),
            priority=params.priority,
            cache_salt=params.cache_salt,
            guidance=self._guidance(params, source or prompt),
            lora=params.lora,
        )

    def require_known(self, name: str, tokens: Collection[int]) -> None:
        """Refuse token ids that are outside the vocabulary. `name` is the field that holds the ids."""
        if not tokens:
            return
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{name} holds the token id {token!s:.40}. Use ids from 0 to {self.vocab_size - 1}.")

    def _fit_max_tokens(self, num_prompt_tokens: int, max_tokens: int | None) -> int:
        """Lower `max_tokens` to what the context has room for. Only a request for no tokens may fill the context."""
        room = self.max_model_len - num_prompt_tokens
        if room < 0 or (room == 0 and max_tokens != 0):
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens, and the prompt has "
                f"{num_prompt_tokens}, which leaves no room for an answer. Shorten the prompt."
            )
        if max_tokens is None:
            return room
        return min(room, max_tokens)

    def _encode_chat(self, messages: Any, today: datetime.date | None) -> tuple[list[int], str]:
        """Return a conversation's token ids, and the date that its template printed."""
        rendered = self.template.prompt(require_conversation(messages), {}, date=self.date or today)
        return self.encode_text(rendered.text, add_special_tokens=False), rendered.template_date

    def _encode_prediction(self, text: str) -> list[int]:
        """Tokenize as much of a predicted answer as fits in the context, without tokens that the model lacks."""
        if not text:
            return []
        max_characters = MAX_CHARACTERS_PER_TOKEN * self.max_model_len
        token_ids = self.encode_text(text[:max_characters], add_special_tokens=False)
        return [token for token in token_ids[: self.max_model_len] if token < self.vocab_size]

    def _encode_bad_words(self, words: Iterable[str]) -> list[list[int]]:
        """Return each word's tokens at the start of a text, and after a space unless the space is a token itself."""
        spellings = []
        for word in words:
            at_start = self.encode_text(word.lstrip(), add_special_tokens=False)
            after_space = self.encode_text(" " + word.lstrip(), add_special_tokens=False)
            spellings.append(at_start)
            if after_space[1:] != at_start:
                spellings.append(after_space)
        return [token_ids for token_ids in spellings if token_ids]

    def _logits_processors(
        self, params: SamplingParams, stop_token_ids: list[int], chat: ChatRules
    ) -> PackedLogitsProcessors | None:
        """Pack whatever biases or forbids tokens. Return None if nothing does."""
        spec = LogitsProcessorSpec(
            logit_bias=params.logit_bias,
            allowed_token_ids=sorted(set(params.allowed_token_ids or ())),
            bad_words=self._encode_bad_words(params.bad_words) + chat.bad_words,
        )
        if params.min_tokens:
            spec.held_back = stop_token_ids

        if params.structured_outputs:
            kind, source = params.structured_outputs.given().popitem()
            spec.grammar = self.grammars.compile(kind, source)
            if chat.frame:
                spec.grammar = self.grammars.framed(chat.frame, spec.grammar)
            # A grammar holds back only the model's own end tokens. The chat's other end tokens are forbidden here,
            # or they could end the answer during its reasoning.
            spec.bad_words += [[token] for token in chat.end_tokens if token not in self.vocabulary.end_tokens]
            spec.call_openings = chat.call_openings

        if chat.thinking and (spec.grammar or chat.thinking.budget is not None):
            spec.thinking = chat.thinking

        if params.max_tokens != 0:
            _require_first_token(spec)
        if spec == LogitsProcessorSpec():
            return None
        return spec.pack()

    def _guidance(self, params: SamplingParams, source: Prompt) -> Guidance | None:
        """Return the request's reward guidance, if it has any."""
        threshold = params.reward_threshold
        if self.guidance is None:
            if threshold is not None:
                raise RequestError(
                    "reward_threshold: this engine has no reward. Start it with reward.model, or remove it."
                )
            return None

        if threshold is None:
            threshold = self.guidance.threshold
        if threshold > 1:  # No reward is above 1, so the target would write every step, which is exact decoding.
            return None

        if params.logprobs is not None or params.prompt_logprobs is not None:
            raise RequestError(
                "A reward-guided answer has no logprobs of the target. Remove them, or set reward_threshold=2."
            )
        return dataclasses.replace(self.guidance, threshold=threshold, problem=self._problem_text(source))

    def _problem_text(self, source: Any) -> str:
        """Return the text that a reward reads as the problem. Of a chat, that is the user's last message."""
        if isinstance(source, str):
            return source
        if not is_conversation(source):
            return self.tokenizer.decode(source, skip_special_tokens=True)

        for message in reversed(source):
            if message["role"] == "user":
                return content_of(message)
        return content_of(source[-1])


def split_prompts(given: Any) -> list[Prompt]:
    """Return the prompts in an argument that holds one prompt or many. Arrays in the prompts become lists."""
    if hasattr(given, "columns"):  # Iterating over a data frame would give the names of its columns.
        raise RequestError("A table is not a list of prompts. Give one of its columns, or use rayspec.data.generate.")

    given = without_arrays(given)
    if isinstance(given, str | bytes | bytearray | Mapping) or not isinstance(given, Iterable):
        return [given]  # type: ignore[list-item]  # If this is no prompt, encoding it will say so.

    items = [without_arrays(item) for item in given]
    is_token_ids = bool(items) and isinstance(items[0], numbers.Integral)
    if is_token_ids or is_conversation(items):
        return [items]
    return items


def split_conversations(given: Any) -> list[Conversation]:
    """Return the conversations in an argument that holds one conversation or many."""
    return [require_conversation(prompt) for prompt in split_prompts(given)]


def without_arrays(value: Any) -> Any:
    """Turn the arrays of numpy, pandas, Arrow and torch into lists, at any depth."""
    if isinstance(value, int):  # Most values are token ids, so they skip the other checks.
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_arrays(item) for item in value]
    return value


def require_token_ids(prompt: Any) -> list[int]:
    """Return a prompt as a list of token ids, or refuse a prompt that is not a sequence of integers."""
    if isinstance(prompt, bytes | bytearray):  # Python takes bytes for a sequence of integers.
        raise RequestError("A prompt holds bytes. Decode them, and give a string.")
    if not isinstance(prompt, Sequence) or not all(isinstance(token, numbers.Integral) for token in prompt):
        raise RequestError("A prompt must be a string, a list of token ids or a list of chat messages.")
    return [int(token) for token in prompt]


def seed_from(content: str) -> int:
    """Derive the seed of a batch line or a dataset row that has no seed, so that every run gives the same answer.

    The seed has 52 bits, which JavaScript's JSON can hold. Users' tokens depend on the seed, so it must never change.
    """
    digest = hashlib.sha256(content.encode()).hexdigest()
    return int(digest[:13], 16)


def samples_of(request: EngineRequest, count: int) -> list[EngineRequest]:
    """Make a request for each of a prompt's samples. Sample i has the request's seed plus i."""
    if count == 1:
        return [request]

    samples = []
    for index in range(count):
        seed = request.sampling.seed + index
        if seed > 0:
            seed %= 2**64  # A seed must fit in 64 bits. A negative seed already does.
        sample = dataclasses.replace(
            request,
            id=f"{request.id}.{index}",
            sampling=dataclasses.replace(request.sampling, seed=seed),
            group=request.id,
            index=index,
        )
        samples.append(sample)
    return samples


def _require_first_token(spec: LogitsProcessorSpec) -> None:
    """Refuse the settings under which not even a first token could be sampled."""
    if not spec.allowed_token_ids:
        return

    forbidden = {word[0] for word in spec.bad_words if len(word) == 1}
    candidates = set(spec.allowed_token_ids) - forbidden
    if not candidates:
        raise RequestError("bad_words: they forbid every token of allowed_token_ids. Remove one, or allow another.")
    if spec.grammar is None and candidates <= set(spec.held_back):
        raise RequestError(
            "min_tokens: every token of allowed_token_ids would end the answer. Allow another, or remove min_tokens."
        )


def _require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise RequestError(f"{name} is not valid Unicode: it holds half of a surrogate pair. Send UTF-8.") from None
