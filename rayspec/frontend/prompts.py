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

CHARACTERS_A_TOKEN = 16  # far more than usual, so that a text cut by it can still fill the context

_GREEDY_BELOW = 1e-5


@dataclass(slots=True, frozen=True)
class PreparedParams:
    """Sampling parameters, checked and compiled once for all the prompts that they apply to."""

    params: SamplingParams
    sampling: Sampling  # without its seed and its prompt's length
    stop: list[str]


@dataclass(slots=True)
class ChatRules:
    """What a chat's formats of reasoning and of tool calls add to its sampling."""

    thinking: Thinking | None = None
    call_openings: list[int] = field(default_factory=list)
    bad_words: list[list[int]] = field(default_factory=list)
    end_tokens: list[int] = field(default_factory=list)
    frame: str | None = None  # a Lark grammar around the request's own, which it calls @answer


@dataclass(slots=True)
class PromptEncoder:
    tokenizer: Any  # from transformers
    vocab_size: int
    vocabulary: Vocabulary
    max_model_len: int
    guidance: Guidance | None = None  # the engine's `reward` settings
    date: datetime.date | None = None  # for a chat template that prints today's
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
            return self.make_request(self.encode(prompt), settings, prompt)
        tokens, template_date = self._encode_chat(prompt, today)
        request = self.make_request(tokens, settings, prompt)
        request.template_date = template_date
        return request

    def encode(self, prompt: Prompt) -> list[int]:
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
        tokens, _ = self._encode_chat(messages, today=None)
        return tokens

    def prepare(self, params: SamplingParams, chat_rules: ChatRules | None = None) -> PreparedParams:
        for name, ids in (
            ("logit_bias", params.logit_bias),
            ("stop_token_ids", params.stop_token_ids),
            ("allowed_token_ids", params.allowed_token_ids or ()),
        ):
            self.require_known(name, ids)
        _require_unicode(
            "A stop string, a bad word, the prediction, the cache salt or the adapter's name",
            "".join([*params.stop, *params.bad_words, params.prediction, params.cache_salt, params.lora or ""]),
        )
        chat_rules = chat_rules or ChatRules()
        end_tokens = () if params.ignore_eos else (*self.vocabulary.end_tokens, *chat_rules.end_tokens)
        stop_token_ids = sorted({*params.stop_token_ids, *end_tokens})
        sampling = Sampling(
            seed=0,
            prompt_length=0,
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            top_k=max(params.top_k, 0) if params.top_p else 1,  # a `top_p` of zero keeps only the likeliest
            top_p=params.top_p or 1.0,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            min_tokens=params.min_tokens,
            stop_token_ids=stop_token_ids,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            logits_processors=self._rules(params, stop_token_ids, chat_rules),
            prediction=self._prediction(params.prediction),
            processed_logprobs=params.logprobs_mode == "processed",
        )
        return PreparedParams(params, sampling, list(params.stop))

    def make_request(
        self, prompt: list[int], settings: SamplingParams | PreparedParams, source: Prompt | None = None
    ) -> EngineRequest:
        """Build a checked request.

        `source` is what the tokens were made from. For several prompts, `prepare` their settings first.
        """
        prepared = settings if isinstance(settings, PreparedParams) else self.prepare(settings)
        params, room = prepared.params, self.max_model_len - len(prompt)
        if not prompt:
            raise RequestError("The prompt is empty. Give it at least one token.")
        if room < (params.max_tokens != 0):
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens, and the prompt has "
                f"{len(prompt)}, which leaves no room for an answer. Shorten the prompt."
            )
        self.require_known("prompt", prompt)
        seed = secrets.randbits(53) if params.seed is None else params.seed  # 53 bits survive JavaScript's JSON
        return EngineRequest(
            id=uuid.uuid4().hex,
            prompt=prompt,
            sampling=dataclasses.replace(prepared.sampling, seed=seed, prompt_length=len(prompt)),
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            stop=prepared.stop,
            include_stop_str_in_output=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            continues_prompt=not is_conversation(source),
            priority=params.priority,
            cache_salt=params.cache_salt,
            guidance=self._guidance(params, source or prompt),
            lora=params.lora,
        )

    def require_known(self, name: str, tokens: Collection[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{name} holds the token id {token!s:.40}. Use ids from 0 to {self.vocab_size - 1}.")

    def _encode_chat(self, messages: Any, today: datetime.date | None) -> tuple[list[int], str]:
        """Return a conversation's tokens, and the date that they show."""
        rendered = self.template.prompt(require_conversation(messages), {}, date=self.date or today)
        return self.encode_text(rendered.text, add_special_tokens=False), rendered.template_date

    def _prediction(self, text: str) -> list[int]:
        """Tokenize as much of a predicted answer as fits in the context, without tokens that the model lacks."""
        tokens = self.encode_text(text[: CHARACTERS_A_TOKEN * self.max_model_len], False) if text else []
        return [token for token in tokens[: self.max_model_len] if token < self.vocab_size]

    def _rules(
        self, params: SamplingParams, stop_token_ids: list[int], chat: ChatRules
    ) -> PackedLogitsProcessors | None:
        rules = LogitsProcessorSpec(
            params.logit_bias,
            sorted(set(params.allowed_token_ids or ())),
            self._spellings(params.bad_words) + chat.bad_words,
            stop_token_ids if params.min_tokens else [],
        )
        if params.structured_outputs:
            rules.grammar = self.grammars.compile(*params.structured_outputs.given().popitem())
            if chat.frame:
                rules.grammar = self.grammars.framed(chat.frame, rules.grammar)
            # The grammar holds back only the model's own end tokens, and these would end the answer in its reasoning.
            rules.bad_words += [[token] for token in chat.end_tokens if token not in self.vocabulary.end_tokens]
            rules.call_openings = chat.call_openings
        if chat.thinking and (rules.grammar or chat.thinking.budget is not None):
            rules.thinking = chat.thinking
        if params.max_tokens != 0:
            _require_a_choice(rules)
        return None if rules == LogitsProcessorSpec() else rules.pack()

    def _guidance(self, params: SamplingParams, source: Any) -> Guidance | None:
        """Return the request's reward guidance, if it has any.

        No reward is above 1, so such a threshold leaves the target alone, which is exact decoding.
        """
        asked = params.reward_threshold
        if self.guidance is None and asked is not None:
            raise RequestError("reward_threshold: this engine has no reward. Start it with reward.model, or remove it.")
        if self.guidance is None or (threshold := self.guidance.threshold if asked is None else asked) > 1:
            return None
        if params.logprobs is not None or params.prompt_logprobs is not None:
            raise RequestError(
                "A reward-guided answer has no logprobs of the target. Remove them, or set reward_threshold=2."
            )
        if is_conversation(source):
            source = content_of(next((each for each in reversed(source) if each["role"] == "user"), source[-1]))
        problem = source if isinstance(source, str) else self.tokenizer.decode(source, skip_special_tokens=True)
        return dataclasses.replace(self.guidance, threshold=threshold, problem=problem)

    def _spellings(self, words: Iterable[str]) -> list[list[int]]:
        """Each word's tokens at the start of a text, and after a space unless the space is a token itself."""
        spellings = []
        for word in words:
            bare, spaced = (self.encode_text(space + word.lstrip(), add_special_tokens=False) for space in ("", " "))
            spellings += [bare] if spaced[1:] == bare else [bare, spaced]
        return [tokens for tokens in spellings if tokens]


def split_prompts(given: Any) -> list[Prompt]:
    """Return the prompts in an argument that holds one prompt or many. Their arrays become lists."""
    if hasattr(given, "columns"):  # Iterating over a data frame would give the names of its columns.
        raise RequestError("A table is not a list of prompts. Give one of its columns, or use rayspec.data.generate.")
    given = without_arrays(given)
    if isinstance(given, str | bytes | bytearray | Mapping) or not isinstance(given, Iterable):
        return [given]  # type: ignore[list-item]  # If it is no prompt, encoding it will say so.
    items = [without_arrays(item) for item in given]
    if items and (isinstance(items[0], numbers.Integral) or is_conversation(items)):
        return [items]
    return items


def split_conversations(given: Any) -> list[Conversation]:
    """Return the conversations in an argument that holds one conversation or many."""
    return [require_conversation(prompt) for prompt in split_prompts(given)]


def without_arrays(value: Any) -> Any:
    """Turn the arrays of numpy, pandas, Arrow and torch into lists, at any depth."""
    if isinstance(value, int):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_arrays(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_arrays(each) for each in value]
    return value


def require_token_ids(prompt: Any) -> list[int]:
    if isinstance(prompt, bytes | bytearray):  # Python takes these for sequences of integers.
        raise RequestError("A prompt holds bytes. Decode them, and give a string.")
    if not isinstance(prompt, Sequence) or not all(isinstance(each, numbers.Integral) for each in prompt):
        raise RequestError("A prompt must be a string, a list of token ids or a list of chat messages.")
    return [int(token) for token in prompt]


def seed_from(content: str) -> int:
    """Derive the seed of a batch line or a dataset row that has none, so that every run gives it the same answer.

    The seed has 52 bits, which JavaScript's JSON can hold. Users' tokens depend on it, so it must never change.
    """
    return int(hashlib.sha256(content.encode()).hexdigest()[:13], 16)


def samples_of(request: EngineRequest, count: int) -> list[EngineRequest]:
    """Make a request for each of a prompt's samples. Sample i has the seed plus i."""
    if count == 1:
        return [request]
    samples = []
    for index, seed in enumerate(range(request.sampling.seed, request.sampling.seed + count)):
        sampling = dataclasses.replace(request.sampling, seed=seed % 2**64 if seed > 0 else seed)
        own = dataclasses.replace(request, id=f"{request.id}.{index}", sampling=sampling, group=request.id, index=index)
        samples.append(own)
    return samples


def _require_a_choice(rules: LogitsProcessorSpec) -> None:
    """Refuse the settings under which not even a first token could be sampled."""
    if not rules.allowed_token_ids:
        return
    left = set(rules.allowed_token_ids) - {word[0] for word in rules.bad_words if len(word) == 1}
    if not left:
        raise RequestError("bad_words: they forbid every token of allowed_token_ids. Remove one, or allow another.")
    if rules.grammar is None and left <= set(rules.held_back):
        raise RequestError(
            "min_tokens: every token of allowed_token_ids would end the answer. Allow another, or remove min_tokens."
        )


def _require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise RequestError(f"{name} is not valid Unicode: it holds half of a surrogate pair. Send UTF-8.") from None
