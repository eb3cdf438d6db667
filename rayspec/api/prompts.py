"""Tokenizes a call's prompts, and fits them to the context and to the limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from rayspec.api.limits import MAX_PROMPT_LOGPROBS, MAX_PROMPT_TOKENS, BoundedTokenizer
from rayspec.config.sampling_params import SamplingParams
from rayspec.errors import ContextLengthError, RequestError
from rayspec.frontend.cancellation import stop_if_cancelled


@dataclass(slots=True, frozen=True)
class PromptOptions:
    """How a call's prompts become engine requests."""

    n: int = 1  # Each prompt has this many choices.
    truncate_prompt_tokens: int | None = None  # A prompt keeps this many of its last tokens, or with -1 all that fit.
    add_special_tokens: bool = False
    may_cut_answer: bool = False  # If true, `max_tokens` need not fit in the context.


def tokenize_prompts(
    tokenizer: BoundedTokenizer, prompts: Sequence[object], params: SamplingParams, options: PromptOptions
) -> list[list[int]]:
    """Return the token ids of each prompt, which is a text or is token ids already."""
    prompt_token_ids = []
    num_tokens_given = 0
    for prompt in prompts:
        stop_if_cancelled()
        token_ids = _tokenize(tokenizer, prompt, options)
        prompt_token_ids.append(_fit_to_context(token_ids, params.max_tokens, tokenizer.max_model_len, options))

        num_tokens_given += len(token_ids)
        if num_tokens_given > MAX_PROMPT_TOKENS and len(prompts) > 1:
            raise RequestError(f"prompt: the prompts may have {MAX_PROMPT_TOKENS} tokens in all. Split the request.")

    if params.prompt_logprobs is not None:
        num_tokens = sum(len(token_ids) for token_ids in prompt_token_ids)
        num_values = num_tokens * options.n * (params.prompt_logprobs + 1)
        if num_values > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"The prompts' logprobs would be {num_values} values, and the limit is {MAX_PROMPT_LOGPROBS}. "
                "Ask for fewer of the likeliest tokens, lower n, or split the request."
            )
    return prompt_token_ids


def _tokenize(tokenizer: BoundedTokenizer, prompt: object, options: PromptOptions) -> list[int]:
    if isinstance(prompt, str):
        must_fit = options.truncate_prompt_tokens is None
        return tokenizer.encode(prompt, options.add_special_tokens, must_fit)
    # The types are compared exactly, because `isinstance` takes true and false for integers.
    if isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
        return prompt
    raise RequestError("prompt: give a string, a list of token ids, or a list of either.")


def _fit_to_context(
    token_ids: list[int], max_tokens: int | None, max_model_len: int, options: PromptOptions
) -> list[int]:
    """Truncate a prompt if the request asks for that. Refuse the prompt if `max_tokens` would not fit after it."""
    num_kept = options.truncate_prompt_tokens
    if num_kept == -1:
        num_kept = max_model_len - (max_tokens or 1)
    if num_kept is not None:
        num_dropped = max(0, len(token_ids) - num_kept)
        token_ids = token_ids[num_dropped:]

    if max_tokens and len(token_ids) + max_tokens > max_model_len and not options.may_cut_answer:
        raise ContextLengthError(
            f"This model's maximum context length is {max_model_len} tokens, and you asked for {len(token_ids)} in the "
            f"prompt and {max_tokens!s:.40} in the answer. Shorten the prompt or lower max_tokens."
        )
    return token_ids
