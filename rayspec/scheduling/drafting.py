"""Builds the items of draft jobs, and takes their drafts."""

from dataclasses import dataclass

from rayspec.protocol import Draft, DraftItem, Segment
from rayspec.scheduling.request import Branch, Proposal, Request
from rayspec.scheduling.residency import Residency
from rayspec.scheduling.speculator import Plan, Speculator

DRAFT_CHUNKS = 4  # the drafter is small, so it may catch up on this many prompt chunks in one job
_PREDICTION_TOKENS = 16


@dataclass(slots=True)
class Entry:
    """An item of a draft job, and whom it is for."""

    request: Request
    item: DraftItem
    branch: Branch | None = None

    def take(self, draft: Draft) -> None:
        request, segment = self.request, self.item.segment
        if self.branch:
            self.branch.draft = draft
            return
        request.draft.computed = segment.start + len(segment.tokens)
        if self.item.guesses:
            request.proposal = Proposal.of(draft)
        if self.item.target_blocks:
            request.proposal.cached = 0  # an EAGLE-3 head runs accepted guesses again, on the target's real features
        if draft.remaining is not None:
            request.remaining = draft.remaining


def propose(requests: list[Request], plan: Plan, speculator: Speculator, residency: Residency) -> list[Entry]:
    """Give these decoding requests their turn: a proposal from lookup at once, an item for the drafter, or nothing."""
    asking, predicts = [], residency.limits.predictor == "draft"
    for request, proposal in zip(requests, speculator.look_up(requests, plan), strict=True):
        request.drafted = True
        if proposal and not (predicts and request.remaining is None):
            del proposal.tokens[residency.reserve_verification(request, len(proposal.tokens)) :]
            request.proposal = proposal
        elif plan.rounds.draft:
            asking.append(request)
    entries, budget = [], DRAFT_CHUNKS * residency.limits.prompt_chunk
    for request, wanted in zip(asking, speculator.policy.guesses(asking, plan.rounds, plan.forecast), strict=True):
        wanted = wanted or int(predicts and _prediction_due(request))
        if not (guesses := wanted and residency.reserve_guesses(request, wanted)):
            continue
        start, length = request.draft.computed, len(request.tokens)
        end = min(length, start + budget + 2)  # a drafter in step is at most two tokens behind
        if end < length and not budget:
            continue
        budget -= max(0, end - start - 2)
        item = _filling(request, end)
        if residency.limits.drafter == "eagle":
            item.target_blocks = list(request.target.blocks)
        if end == length:
            item.guesses, item.sampling, item.history = guesses, request.submission.sampling, request.history()
            if residency.limits.drafter == "foreign":
                item.history, item.sequence = list(request.tokens), request.id
        entries.append(Entry(request, item))
    return entries


def follow_prompts(chunks: list[tuple[Request, int]], residency: Residency) -> list[Entry]:
    """Items that let the drafter read each prompt, up to the given end, while the target does. They share a budget."""
    entries, budget = [], DRAFT_CHUNKS * residency.limits.prompt_chunk
    for request, end in chunks:
        if budget and residency.reserve_guesses(request, 1):
            start = request.draft.computed
            if rows := min(max(0, end - start), budget):
                entries.append(Entry(request, _filling(request, start + rows)))
                budget -= rows
    return entries


def _prediction_due(request: Request) -> bool:
    """The length head needs the drafter's state, even while guessing does not pay."""
    return request.remaining is None or request.draft_lag > _PREDICTION_TOKENS


def _filling(request: Request, end: int) -> DraftItem:
    start = request.draft.computed
    return DraftItem(Segment(request.tokens[start:end], start, list(request.draft.blocks)))
