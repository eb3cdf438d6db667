"""Drives a proposer without a model as a worker would."""

import numpy as np

from rayspec.protocol import DraftBudget, NewRequest, PersistentBatch, Sampling, Spans, TableUpdate
from rayspec.speculation.proposers.proposer import DraftRequest


class Lookups:
    def __init__(self, proposer):
        self.proposer, self.batch = proposer, PersistentBatch(8)

    def put(self, slot, prompt, answer=(), salt="", prediction=(), temporary=False):
        """Give a slot a new request."""
        spans = Spans.of_lists([slot], [0], [[*prompt, *answer]])
        self.proposer.rewind(spans.rows, spans.starts)
        sampling = Sampling(0, len(prompt), prediction=list(prediction))
        row = NewRequest(slot, sampling, 10_000, history_key=salt, history_is_temporary=temporary)
        self.batch.apply(TableUpdate(added=[row], tokens=spans))

    def append(self, slot, tokens):
        self.batch.apply(TableUpdate(tokens=Spans.of_lists([slot], [self.batch.num_tokens[slot]], [tokens])))

    def finish(self, prompt, answer, salt="", temporary=False):
        """Run a request to its end, in the last slot."""
        self.put(7, prompt, answer, salt, temporary=temporary)
        self.proposer.release(self.batch, [7])
        self.batch.apply(TableUpdate(freed=[7]))

    def propose(self, slots, length):
        request = DraftRequest(self.batch, np.array(slots), np.full(len(slots), length), DraftBudget())
        self.drafts = drafts = self.proposer.propose(request).drafts
        return [tokens[:count] for tokens, count in zip(drafts.tokens.tolist(), drafts.counts, strict=True)]
