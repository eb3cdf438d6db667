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
    finish_reason: str | None  # stop, length, or abort after `pause("abort")`
    seed: int
    stats: Stats | None
    prompt_token_ids: list[int]
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # of every prompt token but the first
    lossy: bool = False  # reward-guided, and so not the target's own answer
    fingerprint: str = ""  # of all that decides the tokens besides the request
    stop_string: str | None = None  # the one that ended the answer, if any did
    index: int = 0  # among the samples of its prompt
    weights_version: int = 0  # of the weights that made its last token
    weights_spans: list[tuple[int, int]] = field(default_factory=list)  # (version, number of tokens), in order


def error_of(output: EngineOutput) -> EngineError:
    return (DeadEndError if output.bad_request else EngineError)(output.error)


def piece_of(request: EngineRequest, output: EngineOutput) -> Output:
    if output.error:
        raise error_of(output)
    weight_version = output.weight_version or WeightVersion(0, "")
    fingerprint = weight_version.fingerprint
    if fingerprint and request.template_date:
        fingerprint = fingerprint_of(fingerprint, request.template_date)
    return Output(
        output.text,
        output.token_ids,
        output.finish_reason,
        request.sampling.seed,
        output.stats,
        request.prompt,
        output.logprobs,
        output.prompt_logprobs,
        request.guidance is not None,
        fingerprint,
        output.stop_string,
        request.index,
        weight_version.version,
        [(weight_version.version, len(output.token_ids))] if output.token_ids else [],
    )


def join(pieces: Sequence[Output]) -> Output:
    """Join an answer's pieces. If several weights made them, its fingerprint is one that no single engine has."""
    first, last = pieces[0], pieces[-1]
    made = [piece for piece in pieces if piece.token_ids] or [last]
    fingerprints = _spans(made, lambda piece: piece.fingerprint)
    return Output(
        "".join(piece.text for piece in pieces),
        [token for piece in pieces for token in piece.token_ids],
        last.finish_reason,
        last.seed,
        last.stats,
        last.prompt_token_ids,
        None if first.logprobs is None else [each for piece in pieces for each in piece.logprobs or []],
        first.prompt_logprobs,
        first.lossy,
        made[0].fingerprint if len(fingerprints) == 1 else fingerprint_of(fingerprints),
        last.stop_string,
        last.index,
        made[-1].weights_version,
        [span for span in _spans(made, lambda piece: piece.weights_version) if span[1]],
    )


def _spans(pieces: Sequence[Output], key: Callable[[Output], Any]) -> list[tuple[Any, int]]:
    """For each run of pieces with an equal key, return that key and their number of tokens."""
    return [(value, sum(len(each.token_ids) for each in run)) for value, run in itertools.groupby(pieces, key)]


def gather(count: int, pieces: Iterable[tuple[int, Output]]) -> list[Output]:
    """Join the interleaved pieces of `count` answers, each of which comes with its answer's index."""
    answers: list[list[Output]] = [[] for _ in range(count)]
    for index, piece in pieces:
        answers[index].append(piece)
    return [join(answer) for answer in answers]
