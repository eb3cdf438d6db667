"""Estimates the memory that an answer takes in the server, and refuses a call whose answer would be too large."""

from rayspec.api.call import Call
from rayspec.errors import RequestError
from rayspec.frontend.outputs import Output
from rayspec.protocol import EngineRequest

_MAX_TOP_LOGPROBS = 1 << 21  # This limit is for all the choices of a call together.
_TYPICAL_NUM_TOKENS = 512  # An answer that may end by itself is expected to have at most this many tokens.

# Each size covers the objects that arrive and their JSON. While a choice is being written, it takes up to twice that.
_PIECE_BYTES = 768
_TOKEN_BYTES = 96
_LOGPROB_BYTES = 384
_TOP_LOGPROB_BYTES = 512
_REPEATED_TOKEN_BYTES = 32


def piece_bytes(piece: Output) -> int:
    """Estimate the memory of one piece of an answer."""
    num_bytes = _PIECE_BYTES + len(piece.token_ids) * _TOKEN_BYTES
    for logprob in piece.logprobs or ():
        num_bytes += _logprob_bytes(len(logprob.top))
    for logprob in piece.prompt_logprobs or ():
        num_bytes += _logprob_bytes(len(logprob.top))
    return num_bytes


def repeated_prompt_bytes(call: Call) -> int:
    """Estimate the memory of the prompts that a whole response repeats for each of its choices."""
    if call.stream or not call.repeats_prompts:
        return 0
    num_tokens = sum(len(request.prompt) for request in call.requests)
    return num_tokens * _REPEATED_TOKEN_BYTES


def expected_answer_bytes(call: Call, limit: int) -> int:
    """Estimate the most memory that a call's logprobs and repeated prompts will take at one time, up to `limit`.

    Raises RequestError if the call has too many top logprobs, or if the call cannot fit in `limit` bytes.
    """
    prompt_bytes = repeated_prompt_bytes(call)  # This much is certain.
    output_bytes = 0  # This much is only likely, since an answer may end early.
    num_top_logprobs = 0
    for request in call.requests:
        sampling = request.sampling
        if sampling.prompt_logprobs is not None:
            prompt_bytes += len(request.prompt) * _logprob_bytes(sampling.prompt_logprobs)
        if sampling.logprobs is not None:
            num_tokens = _expected_num_tokens(request)
            num_top_logprobs += num_tokens * sampling.logprobs
            output_bytes += num_tokens * _logprob_bytes(sampling.logprobs)

    if num_top_logprobs > _MAX_TOP_LOGPROBS:
        raise RequestError(
            f"The answers would have about {num_top_logprobs} top logprobs, and the limit is {_MAX_TOP_LOGPROBS}. "
            "Ask for fewer of the likeliest tokens, set a lower max_tokens or n, or split the request."
        )
    if prompt_bytes > limit:
        raise RequestError(
            f"The prompts that the choices return would take {prompt_bytes >> 20} MiB, "
            f"and the server has {limit >> 20} MiB for answers. Lower n, or split the request."
        )

    if call.stream:  # A stream's tokens leave as they come.
        return prompt_bytes
    return min(prompt_bytes + output_bytes, limit)


def _expected_num_tokens(request: EngineRequest) -> int:
    can_end_early = bool(request.sampling.stop_token_ids)  # A request with `ignore_eos` has no stop tokens.
    if not can_end_early:
        return request.max_tokens
    likely_num_tokens = max(_TYPICAL_NUM_TOKENS, request.sampling.min_tokens)
    return min(request.max_tokens, likely_num_tokens)


def _logprob_bytes(num_top_logprobs: int) -> int:
    return _LOGPROB_BYTES + num_top_logprobs * _TOP_LOGPROB_BYTES
