"""Drafting ahead, after PEARL (arXiv 2408.11850) and SSD (arXiv 2603.03251).

While the target verifies a draft, the draft model prepares the next draft for each of the likeliest outcomes. In one
outcome, all the tokens are accepted and the target adds the draft model's own next token. In each other outcome, a
token is rejected in favour of the draft model's second choice.

After a hit, the next verification starts at once. After a miss, either the target waits for a new draft, or the request
has a round without a draft while its next draft is made.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from rayspec.protocol import Array, Drafts
from rayspec.scheduler.scheduler import Scheduler
from rayspec.speculation.control.controller import Plan
from rayspec.speculation.control.policies.policy import Policy
from rayspec.speculation.selection import path_chances


class _Outcome(NamedTuple):
    """One way in which the verification of a request's draft can end."""

    chance: float
    row: int  # The request's row in the drafts that are verified.
    num_accepted: int


@dataclass(slots=True)
class Branch:
    """A draft for one outcome of the verification in flight."""

    slot: int
    serial: int
    start: int  # The request's length before the verification.
    assumed: list[int]  # The tokens that the target is expected to give.
    # It is 1 if `assumed` lacks the target's last token, which the branch's first draft token must guess. Else it is 0.
    num_guessed: int
    max_draft_length: int  # The guessed token does not count.

    # Once the draft step is back, the branch's draft is in this row of these drafts.
    drafts: Drafts | None = None
    row: int = 0


def choose_branches(slots: Array, drafts: Drafts, plan: Plan, policy: Policy, scheduler: Scheduler) -> list[Branch]:
    """Choose the outcomes of a verification that are worth drafting ahead for, from the likeliest on."""
    rounds = plan.rounds
    length = plan.forecast.length
    verify_seconds = rounds.verifying(1, int(drafts.counts.sum()) + len(slots) - 1)
    seconds_saved_by_hit = _seconds_saved_by_hit(plan, len(slots))

    max_lengths = policy.limits(scheduler.table.progress(slots))
    if policy.priced:
        max_lengths = np.minimum(max_lengths, length)

    branches: list[Branch] = []
    for outcome in _likeliest_outcomes(drafts, plan):
        # A branch is free for as long as the drafting takes less time than the verification.
        seconds_without_branch = max(verify_seconds, rounds.drafting(len(branches), length + 1))
        seconds_with_branch = max(verify_seconds, rounds.drafting(len(branches) + 1, length + 1))
        if branches and seconds_with_branch - seconds_without_branch > outcome.chance * seconds_saved_by_hit:
            break

        branch = _make_branch(int(slots[outcome.row]), drafts, outcome, int(max_lengths[outcome.row]), scheduler)
        if branch is not None:
            branches.append(branch)
    return branches


def resolve_branches(branches: list[Branch], scheduler: Scheduler) -> dict[int, Drafts]:
    """Count the hits, and return each hit's draft by its slot. The verification and the branches must both be back."""
    table = scheduler.table
    running_slots = set()
    hits = {}
    for branch in branches:
        if table.serial[branch.slot] != branch.serial:
            continue
        running_slots.add(branch.slot)
        draft = _draft_if_hit(branch, table.token_ids(branch.slot))
        if draft is not None:
            hits[branch.slot] = draft

    table.stats["ahead_rounds"][list(running_slots)] += 1
    table.stats["ahead_hits"][list(hits)] += 1
    scheduler.totals.ahead_rounds += len(running_slots)
    scheduler.totals.ahead_hits += len(hits)
    return hits


def _seconds_saved_by_hit(plan: Plan, num_requests: int) -> float:
    forecast = plan.forecast
    if forecast.redrafts:
        # A miss makes the target wait for a new draft.
        return plan.rounds.drafting(1, forecast.length) / max(1, num_requests)
    # A miss loses the draft tokens that one round would have accepted.
    return (plan.rounds.tokens(forecast.length) - 1) / forecast.rate


def _likeliest_outcomes(drafts: Drafts, plan: Plan) -> list[_Outcome]:
    """List the outcomes that the draft model can foresee, from the likeliest on."""
    rates = plan.rounds.rates
    draft_lengths = drafts.counts.tolist()
    outcomes = []
    for row, chances in enumerate(path_chances(drafts, plan.budget).tolist()):
        draft_length = draft_lengths[row]
        survival = [1.0, *chances[:draft_length]]  # Entry i is the chance that at least i tokens are accepted.

        if draft_length > 0 or not plan.forecast.redrafts:
            outcomes.append(_Outcome(survival[-1] * rates.mean, row, num_accepted=draft_length))

        for position, runner_up in enumerate(drafts.runners_up[row, :draft_length].tolist()):
            if runner_up >= 0:
                rejection_chance = survival[position] - survival[position + 1]
                outcomes.append(_Outcome(rejection_chance * rates.runner_up, row, num_accepted=position))

    return sorted(outcomes, key=attrgetter("chance"), reverse=True)


def _make_branch(
    slot: int, drafts: Drafts, outcome: _Outcome, max_draft_length: int, scheduler: Scheduler
) -> Branch | None:
    """Make the branch for an outcome, or return None if the request could use no draft after that outcome."""
    table = scheduler.table
    request = table.requests[slot]
    start = int(table.num_tokens[slot])

    assumed = drafts.tokens[outcome.row, : outcome.num_accepted].tolist()
    accepts_whole_draft = outcome.num_accepted == drafts.counts[outcome.row]
    if not accepts_whole_draft:
        assumed.append(int(drafts.runners_up[outcome.row, outcome.num_accepted]))
    if any(token in request.source.sampling.stop_token_ids for token in assumed):
        return None

    length_after_outcome = start + outcome.num_accepted + 1
    max_length_with_draft = min(request.max_length - 1, scheduler.limits.draft_positions + 1)
    max_draft_length = min(max_draft_length, max_length_with_draft - length_after_outcome)
    if max_draft_length <= 0:
        return None

    return Branch(
        slot=slot,
        serial=int(table.serial[slot]),
        start=start,
        assumed=assumed,
        num_guessed=1 if accepts_whole_draft else 0,
        max_draft_length=max_draft_length,
    )


def _draft_if_hit(branch: Branch, token_ids: Array) -> Drafts | None:
    """Return the branch's draft if the request's tokens have turned out as the branch foresaw."""
    drafts = branch.drafts
    if drafts is None or drafts.counts[branch.row] <= branch.num_guessed:
        return None

    guessed = drafts.tokens[branch.row, : branch.num_guessed].tolist()
    if token_ids[branch.start :].tolist() != branch.assumed + guessed:
        return None
    return drafts.take(np.array([branch.row]), first=branch.num_guessed)
