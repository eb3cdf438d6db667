"""Builds the items of verify jobs."""

from collections.abc import Iterable

from rayspec.protocol import Segment, VerifyItem, blocks_for
from rayspec.scheduling.request import Request


def verify_item(request: Request, end: int) -> VerifyItem:
    """Run the target up to token `end`, and over the proposal if that is the last."""
    start, last = request.target.computed, end == len(request.tokens)
    guesses = request.proposal.tokens if last else []
    segment = Segment(request.tokens[start:end] + guesses, start, list(request.target.blocks))
    labels = request.tokens[start + 1 : end + 1] if request.scoring_prompt else []
    picks, history = (len(guesses) + 1, request.history()) if last else (0, None)
    return VerifyItem(segment, request.submission.sampling, picks, history, labels)


def step_item(request: Request) -> VerifyItem:
    """Score the drafter's step. The same pass verifies it, so if it is refused, the target's own has begun."""
    step = request.proposal.tokens[: request.proposal.step]
    segment = Segment(request.tokens[-1:] + step[:-1], request.target.computed, list(request.target.blocks))
    return VerifyItem(segment, request.submission.sampling, len(step), request.history(), step)


def imports_of(requests: Iterable[Request]) -> list[tuple[str, int, list[int]]]:
    """For each request that came with its prompt's KV: its id, the parcel's first block that it needs, and where to."""
    imports = []
    for request in requests:
        if (first := request.imported_from) is not None:
            imports.append(
                (request.id, first, request.target.blocks[first : blocks_for(len(request.submission.prompt))])
            )
            request.imported_from = None
    return imports
