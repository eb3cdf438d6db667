"""Drafting ahead, after PEARL (arXiv 2408.11850) and SSD (arXiv 2603.03251).

While the target verifies a proposal, the drafter prepares the next one for the likeliest outcomes: all accepted
and then its own next guess, or a rejection in favour of its second choice. Each outcome is a branch with KV blocks
of its own from the fork on. A hit swaps those blocks into the lane, and a miss only frees them.
"""

from rayspec.paging.blocks import Lane
from rayspec.protocol import BLOCK_SIZE, DraftItem, Segment
from rayspec.scheduling.drafting import Entry
from rayspec.scheduling.request import Branch, Proposal, Request
from rayspec.scheduling.residency import Residency
from rayspec.scheduling.speculator import Plan, Speculator


def branch_out(
    requests: list[Request], plan: Plan, speculator: Speculator, residency: Residency
) -> tuple[list[Entry], list[tuple[int, int]]]:
    """The items for requests that are being verified, and the blocks to copy first."""
    rounds, entries, copies = plan.rounds, list[Entry](), []
    length = plan.forecast.length
    verifying = rounds.verifying(1, sum(len(each.proposal.tokens) + 1 for each in requests) - 1)
    redrafting = rounds.drafting(1, length) / max(1, len(requests))
    for chance, request, accepted in _outcomes(requests, speculator):
        before, after = (max(verifying, rounds.drafting(len(entries) + more, length + 1)) for more in (0, 1))
        if entries and after - before > chance * redrafting:
            break
        guesses = (
            min(speculator.policy.limit(request), length)
            if speculator.policy.priced
            else speculator.policy.limit(request)
        )
        if entry := _branch(request, accepted, guesses, residency):
            entries.append(entry)
            fork = len(request.tokens) + accepted - entry.item.lead
            if fork % BLOCK_SIZE:
                copies.append(
                    (request.draft.blocks[fork // BLOCK_SIZE], entry.item.segment.block_table[fork // BLOCK_SIZE])
                )
    return entries, copies


def resolve(request: Request, residency: Residency) -> bool:
    """Once the verdict and the branches are both back. True if a branch gave the next proposal."""
    pool, branches, hit = residency.draft_pool, request.branches, False
    request.branches = []
    for branch in branches:
        proposal = None if hit or request.finished else _foreseen(request, branch)
        if proposal:
            pool.shrink(request.draft, branch.shared_blocks * BLOCK_SIZE)
            request.draft.blocks += branch.tail.blocks
            request.draft.computed = len(request.tokens)
            del proposal.tokens[residency.reserve_verification(request, len(proposal.tokens)) :]
            request.proposal, request.drafted, hit = proposal, True, True
        else:
            pool.release(branch.tail)
    return hit


def _outcomes(requests: list[Request], speculator: Speculator) -> list[tuple[float, Request, int]]:
    """Each outcome's chance, request and number of accepted guesses, likeliest first."""
    acceptance, outcomes = speculator.acceptance, []
    for request in requests:
        proposal = request.proposal
        if proposal.from_model:
            survivals = [1.0, *acceptance.survivals(proposal.bins[: len(proposal.tokens)])]
            outcomes.append((survivals[-1] * acceptance.mean, request, len(proposal.tokens)))
            outcomes += [
                ((survivals[position] - survivals[position + 1]) * acceptance.runner_up, request, position)
                for position, token in enumerate(proposal.runners_up[: len(proposal.tokens)])
                if token >= 0
            ]
    return sorted(outcomes, key=lambda outcome: -outcome[0])


def _branch(request: Request, accepted: int, guesses: int, residency: Residency) -> Entry | None:
    proposal, sampling = request.proposal, request.submission.sampling
    lead = int(accepted == len(proposal.tokens))  # the target's own token is still to be guessed
    assumed = proposal.tokens[:accepted] + ([] if lead else [proposal.runners_up[accepted]])
    length = len(request.tokens) + accepted + 1  # after this outcome
    guesses = min(guesses, request.output_left - accepted - 2, residency.limits.draft_positions + 1 - length)
    fork = length - 1 - lead  # the first position that the branch writes
    branch = Branch(length, None if lead else assumed[-1], fork // BLOCK_SIZE, Lane())
    if guesses < 1 or any(token in sampling.stop_token_ids for token in assumed):
        return None
    if not residency.draft_pool.grow(branch.tail, length + guesses - 1 - branch.shared_blocks * BLOCK_SIZE):
        return None
    request.branches.append(branch)
    table = request.draft.blocks[: branch.shared_blocks] + branch.tail.blocks
    history = request.tokens + assumed if sampling.needs_history else None
    segment = Segment(assumed[-1:] or request.tokens[-1:], fork, table)
    return Entry(request, DraftItem(segment, guesses + lead, sampling, history, lead), branch)


def _foreseen(request: Request, branch: Branch) -> Proposal | None:
    lead, draft = int(branch.token is None), branch.draft
    if draft is None or len(draft.tokens) <= lead or len(request.tokens) != branch.length:
        return None
    return Proposal.of(draft, lead) if request.tokens[-1] == (draft.tokens[0] if lead else branch.token) else None
