"""Estimates the memory that an answer takes in the server, and refuses a call whose answer would be too large."""

from rayspec.api.call import Call
from rayspec.errors import RequestError
from rayspec.frontend.outputs import Output
from rayspec.protocol import EngineRequest

MAX_TOP_LOGPROBS = 1 << 21  # over all the choices of a call
TYPICAL_TOKENS = 512  # An answer that may end by itself is expected to have at most this many.

# Each size covers the objects that arrive and their JSON. While a choice is being written, it takes up to twice that.
_PIECE_BYTES = 768
_TOKEN_BYTES = 96
_LOGPROB_BYTES = 384
_TOP_LOGPROB_BYTES = 512
_REPEATED_TOKEN_BYTES = 32


def size_of(piece: Output) -> int:
    size = _PIECE_BYTES + len(piece.token_ids) * _TOKEN_BYTES
    for logprobs in piece.logprobs, piece.prompt_logprobs:
        for logprob in logprobs or ():
            size += _logprob_size(len(logprob.top))
    return size


def repeated_size(call: Call) -> int:
    """The size of the prompts that a whole response repeats for each of its choices."""
    if call.stream or not call.repeats_prompts:
        return 0
    return sum(len(request.prompt) for request in call.requests) * _REPEATED_TOKEN_BYTES


def expected_size(call: Call, limit: int) -> int:
    """Estimate the most that a call's logprobs and repeated prompts will take at one time, up to `limit`.

    Raises RequestError if the call has too many top logprobs, or if it cannot fit in `limit` bytes.
    """
    certain = repeated_size(call)
    likely = 0
    num_top = 0
    for request in call.requests:
        sampling = request.sampling
        if sampling.prompt_logprobs is not None:
            certain += len(request.prompt) * _logprob_size(sampling.prompt_logprobs)
        if sampling.logprobs is not None:
            tokens = _expected_tokens(request)
            num_top += tokens * sampling.logprobs
            likely += tokens * _logprob_size(sampling.logprobs)
    if num_top > MAX_TOP_LOGPROBS:
        raise RequestError(
            f"The answers would have about {num_top} top logprobs, and the limit is {MAX_TOP_LOGPROBS}. "
            "Ask for fewer of the likeliest tokens, set a lower max_tokens or n, or split the request."
        )
    if certain > limit:
        raise RequestError(
            f"The prompts that the choices return would take {certain >> 20} MiB, and the server has {limit >> 20} MiB "
            "for answers. Lower n, or split the request."
        )
    if call.stream:  # A stream's tokens leave as they come.
        return certain
    return min(certain + likely, limit)


def _expected_tokens(request: EngineRequest) -> int:
    if not request.sampling.stop_token_ids:  # as with `ignore_eos`
        return request.max_tokens
    return min(request.max_tokens, max(TYPICAL_TOKENS, request.sampling.min_tokens))


def _logprob_size(num_top: int) -> int:
    return _LOGPROB_BYTES + num_top * _TOP_LOGPROB_BYTES
