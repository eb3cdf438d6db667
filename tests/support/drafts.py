"""Watches what a proposer with a model drafts for a lone request."""

from dataclasses import dataclass

import torch


@dataclass
class WatchedDraft:
    history: list[int]  # These are the request's tokens before the draft.
    tokens: list[int]
    scores: torch.Tensor
    logits: torch.Tensor  # [draft tokens, vocabulary]


def watch(rig):
    """Return a list that gains a `WatchedDraft` for each draft that the rig's proposer makes."""
    runner = rig.proposer.runner
    real_sample = runner._sample
    real_likeliest_tokens = runner._likeliest_tokens
    real_propose = rig.proposer.propose
    watched = []
    logits_of_step = []

    def sample(logits, *arguments, **options):
        logits_of_step.append(logits.clone())
        return real_sample(logits, *arguments, **options)

    def likeliest_tokens(hidden_states, *arguments, **options):
        logits_of_step.append(runner._logits(hidden_states))
        return real_likeliest_tokens(hidden_states, *arguments, **options)

    def propose(request):
        logits_of_step.clear()
        request.is_async = False
        proposal = real_propose(request)

        num_tokens = proposal.drafts.counts[0]
        if num_tokens > 0:
            draft = WatchedDraft(
                history=request.batch.history(request.slots[0]).tolist(),
                tokens=proposal.drafts.tokens[0, :num_tokens].tolist(),
                scores=torch.tensor(proposal.drafts.scores[0, :num_tokens]),
                logits=torch.cat(logits_of_step)[:num_tokens].cpu(),
            )
            watched.append(draft)
        return proposal

    runner._sample = sample
    runner._likeliest_tokens = likeliest_tokens
    rig.proposer.propose = propose
    return watched
