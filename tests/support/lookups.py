"""Drives a proposer without a model as a worker would."""

import numpy as np

from rayspec.protocol import DraftBudget, NewRequest, PersistentBatch, Sampling, Spans, TableUpdate
from rayspec.speculation.proposers.proposer import DraftRequest

NUM_SLOTS = 8


class Lookups:
    """A batch of requests, and a lookup that drafts for them."""

    def __init__(self, proposer):
        self.proposer = proposer
        self.batch = PersistentBatch(NUM_SLOTS)
        self.drafts = None  # These are the drafts of the last `propose`, with their scores.

    def put(self, slot, prompt, answer=(), salt="", prediction=(), temporary=False):
        """Give a slot a new request."""
        tokens = Spans.of_lists([slot], [0], [[*prompt, *answer]])
        self.proposer.rewind(tokens.rows, tokens.starts)
        sampling = Sampling(0, len(prompt), prediction=list(prediction))
        request = NewRequest(slot, sampling, 10_000, history_key=salt, history_is_temporary=temporary)
        self.batch.apply(TableUpdate(added=[request], tokens=tokens))

    def append(self, slot, tokens):
        """Add tokens to a request's answer."""
        new_tokens = Spans.of_lists([slot], [self.batch.num_tokens[slot]], [tokens])
        self.batch.apply(TableUpdate(tokens=new_tokens))

    def finish(self, prompt, answer, salt="", temporary=False):
        """Run a request to its end, in the last slot."""
        slot = NUM_SLOTS - 1
        self.put(slot, prompt, answer, salt, temporary=temporary)
        self.proposer.release(self.batch, [slot])
        self.batch.apply(TableUpdate(freed=[slot]))

    def propose(self, slots, length):
        """Return the tokens of each slot's draft."""
        request = DraftRequest(self.batch, np.array(slots), np.full(len(slots), length), DraftBudget())
        self.drafts = self.proposer.propose(request).drafts
        rows = zip(self.drafts.tokens.tolist(), self.drafts.counts, strict=True)
        return [tokens[:count] for tokens, count in rows]
