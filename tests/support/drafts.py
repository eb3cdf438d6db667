"""Watches what a proposer with a model drafts for a lone request."""

from types import SimpleNamespace

import torch


def watch(rig):
    """Returns a list that gains, for each draft, the request's tokens, the draft, its scores and their logits."""
    runner, propose, drafts, seen = rig.proposer.runner, rig.proposer.propose, [], []
    choose = runner._choose
    runner._choose = lambda logits, *rest: (seen.append(logits.clone()), choose(logits, *rest))[1]

    def proposing(request):
        seen.clear()
        request.is_async = False
        proposal = propose(request)
        if count := proposal.drafts.counts[0]:
            history, found = request.batch.history(request.slots[0]).tolist(), proposal.drafts
            tokens, scores = found.tokens[0, :count].tolist(), torch.tensor(found.scores[0, :count])
            drafts.append(
                SimpleNamespace(history=history, tokens=tokens, scores=scores, logits=torch.cat(seen)[:count].cpu())
            )
        return proposal

    rig.proposer.propose = proposing
    return drafts
