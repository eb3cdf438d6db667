"""Guesses with a small model. All the steps of a job run in one call."""

import itertools
import math
import time

from torch import Tensor

from rayspec.models.decoder import Decoder
from rayspec.protocol import Draft, DraftJob, DraftReply
from rayspec.protocol.runs import Run, still_going
from rayspec.workers.sampling import Sampler, Slot


class Drafter:
    def __init__(self, decoder: Decoder, sampler: Sampler) -> None:
        self._decoder = decoder
        self._sampler = sampler

    def draft(self, job: DraftJob) -> DraftReply:
        began, stopwatch = time.time(), time.perf_counter()
        drafts = [Draft() for _ in job.items]
        ends = itertools.accumulate(len(item.segment.tokens) for item in job.items)
        runs = {
            end - 1: Run(item, item.sampling, draft)
            for item, draft, end in zip(job.items, drafts, ends, strict=True)
            if item.guesses and item.sampling
        }
        self._decoder.copy_blocks(job.copies)
        hidden = self._decoder.forward([item.segment for item in job.items])[list(runs)]
        going = list(runs.values())
        while going:
            self._guess(job, hidden, going)
            if going := still_going(going, job.rule):
                hidden = self._decoder.forward([run.segment() for run in going])
        return DraftReply(drafts, time.perf_counter() - stopwatch, began)

    def _guess(self, job: DraftJob, hidden: Tensor, runs: list[Run]) -> None:
        logits, kernels = self._decoder.logits(hidden), self._decoder.kernels
        assert logits is not None  # a drafter has one rank
        wants_entropy = job.rule.max_entropy < math.inf
        entropies = [each.entropy for each in kernels.summarise(logits)] if wants_entropy else [0.0] * len(runs)
        tokens = self._sampler.pick(logits, [Slot(run.sampling, run.position, run.history()) for run in runs])
        noisy = kernels.summarise(logits)
        seconds = self._sampler.runners_up(logits, tokens) if job.runners_up else [None] * len(runs)
        for run, token, summary, entropy, second in zip(runs, tokens, noisy, entropies, seconds, strict=True):
            run.extend(job.rule, token, math.exp(-summary.log_total), entropy, second)
