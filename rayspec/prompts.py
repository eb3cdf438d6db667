"""Turns prompts and sampling parameters into checked submissions."""

import dataclasses
import numbers
import secrets
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rayspec.errors import RequestError
from rayspec.grammar import compile_grammar
from rayspec.params import SamplingParams
from rayspec.protocol import Guidance, Sampling, Submission, Vocabulary

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Conversation

_GREEDY_BELOW = 1e-5


@dataclass(slots=True, frozen=True)
class PromptEncoder:
    tokenizer: Any  # from transformers
    vocab_size: int
    vocabulary: Vocabulary
    max_model_len: int
    guidance: Guidance | None = None  # the engine's `reward` settings

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.encode_text(prompt)
        if is_conversation(prompt):
            return self.encode_chat(prompt)  # type: ignore[arg-type]
        if not isinstance(prompt, Sequence) or not all(isinstance(each, numbers.Integral) for each in prompt):
            raise RequestError("A prompt must be a string, a list of token ids or a list of chat messages.")
        return [int(token) for token in prompt]  # type: ignore[arg-type]

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _require_unicode("The prompt", text)
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_chat(self, messages: Conversation, /, **template_options: Any) -> list[int]:
        require_conversation(messages)
        if not self.tokenizer.chat_template:
            raise RequestError("This model has no chat template. Give it a plain prompt (on the command line: --raw).")
        options = {"add_generation_prompt": True} | template_options | {"tokenize": False}
        flattened = [{**message, "content": content_of(message)} for message in messages]
        try:
            text = self.tokenizer.apply_chat_template(flattened, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"The model's chat template refused these messages: {error}") from error
        return self.encode_text(text, add_special_tokens=False)

    def submission(self, prompt: list[int], params: SamplingParams, source: Prompt | None = None) -> Submission:
        """`source` is what the tokens were made from."""
        room = self.max_model_len - len(prompt)
        if not prompt:
            raise RequestError("The prompt is empty. Give it at least one token.")
        if room < (params.max_tokens != 0):
            raise RequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, and the prompt has "
                f"{len(prompt)}, which leaves no room for an answer. Shorten the prompt."
            )
        for name, ids in (
            ("prompt", prompt),
            ("logit_bias", params.logit_bias),
            ("stop_token_ids", params.stop_token_ids),
            ("allowed_token_ids", params.allowed_token_ids or ()),
        ):
            self.require_known(name, ids)
        _require_unicode("A stop string or the cache salt", "".join(params.stop) + params.cache_salt)
        sampling = Sampling(
            seed=secrets.randbits(53) if params.seed is None else params.seed,  # 53 bits survive JavaScript's JSON
            prompt_length=len(prompt),
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias,
            min_tokens=params.min_tokens,
            stop_token_ids=sorted({*params.stop_token_ids, *(() if params.ignore_eos else self.vocabulary.end_tokens)}),
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            allowed_token_ids=list(params.allowed_token_ids) if params.allowed_token_ids else None,
            bad_words=self._spellings(params.bad_words),
            grammar=compile_grammar(*params.structured_outputs.given().popitem(), self.vocabulary)
            if params.structured_outputs
            else None,
        )
        return Submission(
            id=uuid.uuid4().hex,
            prompt=prompt,
            sampling=sampling,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            stop=list(params.stop),
            include_stop_str_in_output=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            priority=params.priority,
            cache_salt=params.cache_salt,
            guidance=self._guidance(params, source or prompt),
        )

    def _guidance(self, params: SamplingParams, source: Any) -> Guidance | None:
        """No reward is above 1, so such a threshold leaves the target alone, which is exact decoding."""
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

    def require_known(self, name: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{name} holds the token id {token}. Use ids from 0 to {self.vocab_size - 1}.")


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(isinstance(each, Mapping) for each in prompt)


def require_conversation(messages: Any) -> Conversation:
    if not is_conversation(messages) or not all(isinstance(message.get("role"), str) for message in messages):
        raise RequestError('A chat is a non-empty list of messages like {"role": "user", "content": "Hello"}.')
    return messages


def content_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, str) or (content is None and message["role"] == "assistant"):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError(
        "A message's content must be a string or a list of text parts. Images and audio are not supported."
    )


def _require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise RequestError(f"{name} is not valid Unicode: it holds half of a surrogate pair. Send UTF-8.") from None
