"""What the engine returns."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rayspec.errors import DeadEndError, EngineError
from rayspec.models.hub.digests import fingerprint_of
from rayspec.protocol import EngineOutput, EngineRequest, Logprob, Stats, WeightVersion


@dataclass(slots=True)
class Output:
    """A whole answer or, from a stream, its next piece. Only the last piece has a finish reason and stats."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # It is "stop" or "length", or "abort" after `pause("abort")`.
    seed: int
    stats: Stats | None
    prompt_token_ids: list[int]
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # Every prompt token but the first has one.
    lossy: bool = False  # The answer is reward-guided, and so is not the target's own.
    fingerprint: str = ""  # This identifies all that decides the tokens, besides the request.
    stop_string: str | None = None  # This stop string ended the answer.
    index: int = 0  # This is the answer's place among the samples of its prompt.
    weights_version: int = 0  # These weights made the last token.
    # Each span is a version of the weights and the number of tokens that it made, in order.
    weights_spans: list[tuple[int, int]] = field(default_factory=list)


def error_of(output: EngineOutput) -> EngineError:
    if output.bad_request:
        return DeadEndError(output.error)
    return EngineError(output.error)


def piece_of(request: EngineRequest, output: EngineOutput) -> Output:
    """Turn one of the engine's outputs into a piece of the answer, or raise the output's error."""
    if output.error:
        raise error_of(output)

    weight_version = output.weight_version or WeightVersion(0, "")
    fingerprint = weight_version.fingerprint
    if fingerprint and request.template_date:
        fingerprint = fingerprint_of(fingerprint, request.template_date)

    weights_spans = []
    if output.token_ids:
        weights_spans.append((weight_version.version, len(output.token_ids)))

    return Output(
        text=output.text,
        token_ids=output.token_ids,
        finish_reason=output.finish_reason,
        seed=request.sampling.seed,
        stats=output.stats,
        prompt_token_ids=request.prompt,
        logprobs=output.logprobs,
        prompt_logprobs=output.prompt_logprobs,
        lossy=request.guidance is not None,
        fingerprint=fingerprint,
        stop_string=output.stop_string,
        index=request.index,
        weights_version=weight_version.version,
        weights_spans=weights_spans,
    )


def join(pieces: Sequence[Output]) -> Output:
    """Join an answer's pieces. If several weights made them, the answer has a fingerprint that no single engine has."""
    first = pieces[0]
    last = pieces[-1]
    with_tokens = [piece for piece in pieces if piece.token_ids]
    last_made = with_tokens[-1] if with_tokens else last

    fingerprint = last_made.fingerprint
    fingerprint_spans = _spans(with_tokens, lambda piece: piece.fingerprint)
    if len(fingerprint_spans) > 1:
        fingerprint = fingerprint_of(fingerprint_spans)

    logprobs = None
    if first.logprobs is not None:
        logprobs = [logprob for piece in pieces for logprob in piece.logprobs or []]

    return Output(
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        finish_reason=last.finish_reason,
        seed=last.seed,
        stats=last.stats,
        prompt_token_ids=last.prompt_token_ids,
        logprobs=logprobs,
        prompt_logprobs=first.prompt_logprobs,
        lossy=first.lossy,
        fingerprint=fingerprint,
        stop_string=last.stop_string,
        index=last.index,
        weights_version=last_made.weights_version,
        weights_spans=_spans(with_tokens, lambda piece: piece.weights_version),
    )


def gather(count: int, pieces: Iterable[tuple[int, Output]]) -> list[Output]:
    """Join the interleaved pieces of `count` answers. Each piece comes with its answer's index."""
    answers: list[list[Output]] = [[] for _ in range(count)]
    for index, piece in pieces:
        answers[index].append(piece)
    return [join(answer) for answer in answers]


def _spans(pieces: Sequence[Output], key: Callable[[Output], Any]) -> list[tuple[Any, int]]:
    """For each run of pieces with an equal key, return that key and the run's number of tokens."""
    spans = []
    for value, run in itertools.groupby(pieces, key):
        num_tokens = sum(len(piece.token_ids) for piece in run)
        spans.append((value, num_tokens))
    return spans
