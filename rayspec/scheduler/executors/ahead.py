"""Drafting ahead, after PEARL (arXiv 2408.11850) and SSD (arXiv 2603.03251).

While the target verifies a draft, the draft model prepares the next one for the likeliest outcomes: all accepted and
then its own next token, or a rejection in favour of its second choice. On a hit, the next verification starts at once.
After a miss, either the target waits for a new draft, or the request has a round without one while the next is drafted.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rayspec.protocol import Array, Drafts
from rayspec.scheduler.scheduler import Scheduler
from rayspec.speculation.control.controller import Plan
from rayspec.speculation.control.policies.policy import Policy
from rayspec.speculation.selection import path_chances


@dataclass(slots=True)
class Branch:
    """A draft for one outcome of the verification in flight."""

    slot: int
    serial: int
    start: int  # the request's length before the verification
    assumed: list[int]  # the tokens that the target is expected to give
    exempt: int  # 1 if the last of those is not in `assumed`, and is the draft's first
    length: int  # the most tokens of the draft after that
    drafts: Drafts | None = None  # once they are back; this one is at `index`
    index: int = 0


def choose(slots: Array, drafts: Drafts, plan: Plan, policy: Policy, scheduler: Scheduler) -> list[Branch]:
    """Choose the outcomes of a verification that are worth drafting ahead for, likeliest first."""
    table, rounds, length, branches = scheduler.table, plan.rounds, plan.forecast.length, list[Branch]()
    verifying = rounds.verifying(1, int(drafts.counts.sum()) + len(slots) - 1)
    if plan.forecast.redrafts:  # the seconds that a hit saves
        saved = rounds.drafting(1, length) / max(1, len(slots))
    else:
        saved = (rounds.tokens(length) - 1) / plan.forecast.rate
    limits = policy.limits(table.progress(slots)).tolist()
    for chance, row, accepted in sorted(_outcomes(drafts, plan), key=lambda outcome: -outcome[0]):
        before, after = (max(verifying, rounds.drafting(len(branches) + more, length + 1)) for more in (0, 1))
        if branches and after - before > chance * saved:
            break
        slot, exempt = int(slots[row]), int(accepted == drafts.counts[row])
        request, start = table.requests[slot], int(table.num_tokens[slot])
        assumed = drafts.tokens[row, :accepted].tolist() + ([] if exempt else [int(drafts.runners_up[row, accepted])])
        room = min(request.max_length - 1, scheduler.limits.draft_positions + 1) - (start + accepted + 1)
        most = min(limits[row], length if policy.priced else limits[row], room)
        if most > 0 and not any(token in request.source.sampling.stop_token_ids for token in assumed):
            branches.append(Branch(slot, int(table.serial[slot]), start, assumed, exempt, most))
    return branches


def resolve(branches: list[Branch], scheduler: Scheduler) -> list[tuple[int, Drafts]]:
    """Once the verification and the branches are both back, return each slot that has a hit, with its next draft."""
    table = scheduler.table
    running = [each for each in branches if table.serial[each.slot] == each.serial]
    hits = {each.slot: draft for each in running if (draft := _foreseen(each, table.row(each.slot)))}
    for name, slots in ("ahead_rounds", {each.slot for each in running}), ("ahead_hits", hits):
        table.stats[name][list(slots)] += 1
        setattr(scheduler.totals, name, getattr(scheduler.totals, name) + len(slots))
    return list(hits.items())


def _outcomes(drafts: Drafts, plan: Plan) -> Iterator[tuple[float, int, int]]:
    """Yield each possible outcome's chance, its row in `drafts`, and its number of accepted tokens."""
    rates, counts = plan.rounds.rates, drafts.counts.tolist()
    for row, chances in enumerate(path_chances(drafts, plan.budget).tolist()):
        survivals = [1.0, *chances[: counts[row]]]
        if counts[row] or not plan.forecast.redrafts:
            yield survivals[-1] * rates.mean, row, counts[row]
        for position, token in enumerate(drafts.runners_up[row, : counts[row]].tolist()):
            if token >= 0:
                yield (survivals[position] - survivals[position + 1]) * rates.runner_up, row, position


def _foreseen(branch: Branch, tokens: Array) -> Drafts | None:
    drafts, index = branch.drafts, branch.index
    if drafts is None or drafts.counts[index] <= branch.exempt:
        return None
    expected = branch.assumed + drafts.tokens[index, : branch.exempt].tolist()
    return drafts.take(np.array([index]), branch.exempt) if tokens[branch.start :].tolist() == expected else None
