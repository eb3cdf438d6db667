"""Asks several lookups for drafts, and keeps each request's best draft if that beats the draft model's."""

import dataclasses

import numpy as np

from rayspec.protocol import FIRST_LOOKUP, Array, DraftBudget, Drafts, PersistentBatch
from rayspec.speculation.proposers import PROPOSERS, proposer_class
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer
from rayspec.speculation.selection import path_chances

_PROBE_LENGTH = 3  # A probe verifies at most this many draft tokens.


class BestOf(Proposer):
    """Combines the lookups that the budget names. Each lookup is built when it is first named."""

    def __init__(self, num_slots: int, num_tokens: int) -> None:
        self._num_slots = num_slots
        self._num_tokens = num_tokens
        self._lookups: dict[str, Proposer] = {}

    def propose(self, request: DraftRequest) -> Proposal:
        best: Drafts | None = None
        for source, name in enumerate(request.budget.lookups, start=FIRST_LOOKUP):
            drafts = self._lookup_named(name).propose(request).drafts
            drafts.sources[:] = source
            if best is None or best.width == 0:
                best = drafts
            elif drafts.width > 0:
                best = _better_of(best, drafts, request.budget)

        if best is None:
            best = Drafts.empty(len(request.slots))
        return Proposal(best)

    def rewind(self, slots: Array, lengths: Array) -> None:
        for lookup in self._lookups.values():
            lookup.rewind(slots, lengths)

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        for lookup in self._lookups.values():
            lookup.release(batch, slots)

    def _lookup_named(self, name: str) -> Proposer:
        if name not in self._lookups:
            lookup_class = proposer_class(PROPOSERS[name])
            self._lookups[name] = lookup_class(self._num_slots, self._num_tokens)
        return self._lookups[name]


def worthwhile(lookups: Drafts, budget: DraftBudget, rivals: Drafts | None) -> tuple[Drafts, str]:
    """Cut the lookups' drafts to the tokens that are worth verifying in place of the draft model's tokens.

    `rivals` are the draft model's drafts, if they have been made already. If not, the budget says what they are
    expected to gain. Returns the cut drafts, and the outcome for `StepOutput.lookup`.
    """
    if not lookups.counts.any():
        return lookups, "no_match"

    chances = path_chances(lookups, budget)
    token_gains = _token_gains(chances, budget)
    rival_gains: Array | float = budget.model_gain
    if rivals is not None:
        rival_gains = _draft_gains(_token_gains(path_chances(rivals, budget), budget))

    is_better = (_draft_gains(token_gains) > rival_gains) & (chances[:, 0] >= budget.min_chance)
    num_gaining = (token_gains > 0).sum(axis=1)
    counts = np.where(is_better, num_gaining, 0)

    if is_better.any():
        outcome = "used"
    elif budget.probe:
        first_match = (lookups.counts > 0).argmax()
        counts[first_match] = min(_PROBE_LENGTH, lookups.counts[first_match])
        outcome = "probed"
    else:
        outcome = "refused"
    return dataclasses.replace(lookups, counts=counts), outcome


def _better_of(first: Drafts, second: Drafts, budget: DraftBudget) -> Drafts:
    """For each request, take the draft that is expected to yield more tokens. A tie goes to the first draft."""
    first_yields = path_chances(first, budget).sum(axis=1)
    second_yields = path_chances(second, budget).sum(axis=1)
    second_wins = (second_yields > first_yields).nonzero()[0]

    num_requests = len(first.counts)
    best = Drafts.empty(num_requests, max(first.width, second.width))
    best.put(np.arange(num_requests), first)
    best.put(second_wins, second.take(second_wins))
    return best


def _token_gains(chances: Array, budget: DraftBudget) -> Array:
    """Return [requests, width]: each token's chance of being accepted, less the price of verifying that token."""
    width = chances.shape[1]
    prices = budget.row_price - budget.discounts[:width]
    return chances - prices


def _draft_gains(token_gains: Array) -> Array:
    """Return what each draft gains if only its tokens that cover their price are verified."""
    return np.maximum(token_gains, 0).sum(axis=1)
