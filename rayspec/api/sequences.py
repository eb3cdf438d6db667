"""Makes a call's engine requests from its prompts, within the limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayspec.api.limits import MAX_PROMPT_LOGPROBS, MAX_PROMPT_TOKENS, BoundedTokenizer
from rayspec.config.sampling_params import SamplingParams
from rayspec.errors import ContextLengthError, RequestError
from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.prompts import PreparedParams, Prompt, PromptEncoder, samples_of
from rayspec.protocol import EngineRequest


@dataclass(slots=True, frozen=True)
class Shape:
    """How a call's prompts become sequences."""

    n: int = 1  # for each prompt
    kept_tokens: int | None = None  # the most of a prompt, from its end; -1 for as many as fit
    add_special_tokens: bool = False
    may_cut_answer: bool = False  # `max_tokens` need not fit in the context


class SequenceMaker:
    def __init__(self, encoder: PromptEncoder, defaults: Mapping[str, float]) -> None:
        self.tokenizer = BoundedTokenizer(encoder)
        self._encoder, self._defaults = encoder, defaults

    def params(self, fields: Mapping[str, Any]) -> SamplingParams:
        return SamplingParams(**{**self._defaults, **fields})

    def prompt_tokens(self, prompts: list[Any], params: SamplingParams, shape: Shape) -> list[list[int]]:
        tokens, total = [], 0
        for prompt in prompts:
            stop_if_cancelled()
            if isinstance(prompt, str):
                prompt = self.tokenizer.encode(prompt, shape.add_special_tokens, must_fit=shape.kept_tokens is None)
            elif not isinstance(prompt, list) or set(map(type, prompt)) - {int}:
                raise RequestError("prompt: give a string, a list of token ids, or a list of either.")
            tokens.append(self._fitted(prompt, params.max_tokens, shape))
            if (total := total + len(prompt)) > MAX_PROMPT_TOKENS and len(prompts) > 1:
                raise RequestError(
                    f"prompt: the prompts may have {MAX_PROMPT_TOKENS} tokens in all. Split the request."
                )
        top = params.prompt_logprobs
        if top is not None and (values := sum(map(len, tokens)) * shape.n * (top + 1)) > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"The prompts' logprobs would be {values} values, and the limit is {MAX_PROMPT_LOGPROBS}. "
                "Ask for fewer of the likeliest tokens, lower n, or split the request."
            )
        return tokens

    def requests(
        self, source: Prompt, prompt: list[int], prepared: PreparedParams, shape: Shape
    ) -> list[EngineRequest]:
        """Make an engine request for each of a prompt's choices."""
        return samples_of(self._encoder.make_request(prompt, prepared, source), shape.n)

    def _fitted(self, prompt: list[int], asked: int | None, shape: Shape) -> list[int]:
        """The prompt, truncated if the request asks for that. It is refused if `max_tokens` would not fit after it."""
        context, kept = self._encoder.max_model_len, shape.kept_tokens
        if kept is not None:
            prompt = prompt[max(0, len(prompt) - (kept if kept >= 0 else context - (asked or 1))) :]
        if asked and len(prompt) + asked > context and not shape.may_cut_answer:
            raise ContextLengthError(
                f"This model's maximum context length is {context} tokens, and you asked for {len(prompt)} in the "
                f"prompt and {asked!s:.40} in the answer. Shorten the prompt or lower max_tokens."
            )
        return prompt
