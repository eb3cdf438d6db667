"""Asks several proposers without a model, and keeps each request's best draft if it beats the draft model's."""

import dataclasses

import numpy as np

from rayspec.protocol import FIRST_LOOKUP, Array, DraftBudget, Drafts, PersistentBatch
from rayspec.speculation.proposers import PROPOSERS, proposer_class
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer
from rayspec.speculation.selection import path_chances

_PROBE_LENGTH = 3


class BestOf(Proposer):
    """Combines the lookup proposers that the budget names. Each is built when it is first named."""

    def __init__(self, num_slots: int, num_tokens: int) -> None:
        self._sizes = num_slots, num_tokens
        self._members: dict[str, Proposer] = {}

    def members(self, budget: DraftBudget) -> list[Proposer]:
        for name in budget.lookups:
            if name not in self._members:
                self._members[name] = proposer_class(PROPOSERS[name])(*self._sizes)
        return [self._members[name] for name in budget.lookups]

    def propose(self, request: DraftRequest) -> Proposal:
        budget, best = request.budget, None
        for source, member in enumerate(self.members(budget), FIRST_LOOKUP):
            drafts = member.propose(request).drafts
            drafts.sources[:] = source
            if best is None or not best.width:
                best = drafts
            elif drafts.width:
                best = _better_of(best, drafts, budget)
        return Proposal(best or Drafts.empty(len(request.slots)))

    def rewind(self, slots: Array, lengths: Array) -> None:
        for member in self._members.values():
            member.rewind(slots, lengths)

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        for member in self._members.values():
            member.release(batch, slots)


def worthwhile(lookups: Drafts, budget: DraftBudget, rivals: Drafts | None) -> tuple[Drafts, str]:
    """Cut the lookups to what is worth verifying in place of the draft model's tokens, and say what is left.

    `rivals` are the model's drafts if they are made already. If not, the budget says what to expect of them.
    """
    if not lookups.counts.any():
        return lookups, "no_match"
    chances = path_chances(lookups, budget)
    rival_gains = budget.model_gain if rivals is None else _gains(path_chances(rivals, budget), budget)
    better = (_gains(chances, budget) > rival_gains) & (chances[:, 0] >= budget.min_chance)
    counts, outcome = (_margins(chances, budget) > 0).sum(axis=1) * better, "used" if better.any() else "refused"
    if budget.probe and outcome == "refused":
        first = (lookups.counts > 0).argmax()
        counts[first], outcome = min(_PROBE_LENGTH, lookups.counts[first]), "probed"
    return dataclasses.replace(lookups, counts=counts), outcome


def _better_of(first: Drafts, second: Drafts, budget: DraftBudget) -> Drafts:
    """For each request, take the draft that is expected to yield more tokens. A tie goes to the first."""
    better = (path_chances(second, budget).sum(axis=1) > path_chances(first, budget).sum(axis=1)).nonzero()[0]
    best = Drafts.empty(len(first.counts), max(first.width, second.width))
    best.put(np.arange(len(first.counts)), first)
    best.put(better, second.take(better))
    return best


def _gains(chances: Array, budget: DraftBudget) -> Array:
    """The tokens that each draft is expected to yield, less the price of verifying them."""
    return np.maximum(_margins(chances, budget), 0).sum(axis=1)


def _margins(chances: Array, budget: DraftBudget) -> Array:
    return chances - (budget.row_price - budget.discounts[: chances.shape[1]])
