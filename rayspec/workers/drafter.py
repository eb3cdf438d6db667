"""Guesses with a small model. All the steps of a job run in one call."""

import itertools
import time

from torch import Tensor

from rayspec.models.decoder import Decoder
from rayspec.protocol import Draft, DraftItem, DraftJob, DraftReply, Sampling, Segment
from rayspec.workers.sampling import Sampler, Slot


class _Run:
    """One item's guesses so far."""

    def __init__(self, item: DraftItem, sampling: Sampling, draft: Draft) -> None:
        self.item, self.sampling, self.draft = item, sampling, draft

    @property
    def position(self) -> int:
        return self.item.segment.start + len(self.item.segment.tokens) + len(self.draft.tokens)

    def slot(self) -> Slot:
        return Slot(self.sampling, self.position, self.item.history and self.item.history + self.draft.tokens)

    def extend(self, token: int) -> bool:
        """Take a guess. True if another should follow."""
        if token < 0:
            return False
        self.draft.tokens.append(token)
        return len(self.draft.tokens) < self.item.guesses and token not in self.sampling.stop_token_ids

    def segment(self) -> Segment:
        return Segment(self.draft.tokens[-1:], self.position - 1, self.item.segment.block_table)


class Drafter:
    def __init__(self, decoder: Decoder, sampler: Sampler) -> None:
        self._decoder = decoder
        self._sampler = sampler

    def draft(self, job: DraftJob) -> DraftReply:
        began = time.perf_counter()
        drafts = [Draft() for _ in job.items]
        ends = itertools.accumulate(len(item.segment.tokens) for item in job.items)
        runs = {
            end - 1: _Run(item, item.sampling, draft)
            for item, draft, end in zip(job.items, drafts, ends, strict=True)
            if item.guesses and item.sampling
        }
        hidden = self._decoder.forward([item.segment for item in job.items])[list(runs)]
        going = list(runs.values())
        while going and (going := self._guess(hidden, going)):
            hidden = self._decoder.forward([run.segment() for run in going])
        return DraftReply(drafts, time.perf_counter() - began)

    def _guess(self, hidden: Tensor, runs: list[_Run]) -> list[_Run]:
        """Add a guess to each run, and return those that go on."""
        logits = self._decoder.logits(hidden)
        assert logits is not None  # a drafter has one rank
        tokens = self._sampler.pick(logits, [run.slot() for run in runs])
        return [run for run, token in zip(runs, tokens, strict=True) if run.extend(token)]
