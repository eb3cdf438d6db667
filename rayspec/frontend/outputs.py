"""What the engine returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rayspec.errors import DeadEndError, EngineError
from rayspec.protocol import EngineOutput, EngineRequest, Logprob, Stats


@dataclass(slots=True)
class Output:
    """A whole answer or, from a stream, its next piece. Only the last piece has a finish reason and stats."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # stop or length
    seed: int
    stats: Stats | None
    prompt_token_ids: list[int]
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # of every prompt token but the first
    lossy: bool = False  # reward-guided, and so not the target's own answer
    fingerprint: str = ""  # of all that decides the tokens besides the request
    stop_string: str | None = None  # the one that ended the answer, if any did


def piece_of(request: EngineRequest, output: EngineOutput, fingerprint: str = "") -> Output:
    if output.error:
        raise (DeadEndError if output.bad_request else EngineError)(output.error)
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
    )


def join(pieces: Sequence[Output]) -> Output:
    first, last = pieces[0], pieces[-1]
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
        first.fingerprint,
        last.stop_string,
    )


def gather(count: int, pieces: Iterable[tuple[int, Output]]) -> list[Output]:
    answers: list[list[Output]] = [[] for _ in range(count)]
    for index, piece in pieces:
        answers[index].append(piece)
    return [join(answer) for answer in answers]
