"""Runs a coordinator's steps: propose, verify, accept. It needs no torch, so the simulator and the tests run it too."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayspec.protocol import (
    NO_SLOTS,
    Array,
    DraftOutput,
    DraftReport,
    Drafts,
    DraftStep,
    HiddenStates,
    PersistentBatch,
    Shape,
    Step,
    StepOutput,
    TableUpdate,
    Timing,
)
from rayspec.speculation.proposers.best_of import BestOf, worthwhile
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer
from rayspec.speculation.selection import acceptance_stats, select
from rayspec.workers.target import Target
from rayspec.workers.verification import verify

logger = logging.getLogger("rayspec")

Clock = Callable[[], tuple[float, float]]  # the wall time, and the time spent inside the kernels so far


@dataclass(slots=True)
class _Proposed:
    """A round's drafts, with what its `StepOutput` is to say of them."""

    drafts: Drafts
    lookup: str | None = None
    report: DraftReport | None = None
    error: str | None = None
    device_tokens: Any = None  # see `Proposal`
    finish: Callable[[], DraftOutput] | None = None


class Worker:
    """Holds the target, a draft model or both, and a copy of the scheduler's table."""

    target: Target

    def __init__(self, num_slots: int, num_tokens: int, clock: Clock) -> None:
        self.batch = PersistentBatch(num_slots)
        self.drafter: Proposer | None = None
        self._lookups = BestOf(num_slots, num_tokens)
        self._clock = clock

    def step(self, step: Step) -> StepOutput:
        """Run one round: propose, verify and accept."""
        began, batch, slots = self._clock(), self.batch, step.slots
        self.apply(step.update)
        lengths, starts, live = batch.num_tokens[slots], batch.num_computed[slots], ~batch.finished[slots]
        chunks = np.minimum(step.chunks, lengths - starts) * live
        sampling = live & (starts + chunks == lengths)
        proposed = self._propose(step, np.maximum(batch.max_length[slots] - lengths - 1, 0) * sampling)
        drafts, probing = proposed.drafts, not step.budget.typical_length and proposed.lookup != "used"
        num_verified = select(drafts, step.budget, int(chunks.sum()), priced=not probing)

        output, following = verify(
            self.target, batch, step, chunks, sampling, drafts, num_verified, proposed.device_tokens, bool(self.drafter)
        )
        if proposed.finish:
            done = proposed.finish()
            drafts.put(done.report.rows, done.drafts)
            proposed.report, output.num_drafted = done.report, np.minimum(output.num_drafted, drafts.counts)
            output.num_accepted = np.minimum(output.num_accepted, output.num_drafted)
        if drafts.counts.any():
            output.acceptance_stats = acceptance_stats(drafts, step.budget, following)
        if output.hidden_states and self.drafter:
            self.store(output.hidden_states)
            output.hidden_states = None
        output.lookup, output.draft, output.draft_error = proposed.lookup, proposed.report, proposed.error
        output.timing = self._timing(began, output.timing.shapes, proposed.report.timing if proposed.report else None)
        return output

    def draft(self, step: DraftStep) -> DraftOutput:
        """Draft, for a target that is elsewhere or is not to verify yet."""
        self.apply(step.update)
        request = DraftRequest(self.batch, step.slots, step.num_draft, step.budget, step.assumed, step.exempt)
        return self._run_drafter(request, np.arange(len(step.slots)))[1]()

    def store(self, states: HiddenStates) -> None:
        """Give the proposer hidden states of the target."""
        if self.drafter:
            self.drafter.store(states)

    def apply(self, update: TableUpdate) -> None:
        """Bring the copy of the scheduler's table up to date."""
        for proposer in filter(None, (self._lookups, self.drafter)):
            if update.freed:
                proposer.release(self.batch, update.freed)
            if update.tokens:
                proposer.rewind(update.tokens.rows, update.tokens.starts)
        self.batch.apply(update)

    def _propose(self, step: Step, room: Array) -> _Proposed:
        """Make each request's draft: by a lookup if that promises more, and otherwise with the draft model."""
        num_draft, num_lookup = np.minimum(step.num_draft, room), np.minimum(step.num_lookup, room)
        parts, proposed, looked_up = [], _Proposed(Drafts.empty(0)), NO_SLOTS
        if step.drafts:
            step.drafts.counts = np.minimum(step.drafts.counts, room)
            parts.append((np.arange(len(room)), step.drafts))
        if len(rows := num_lookup.nonzero()[0]):
            found = self._lookups.propose(DraftRequest(self.batch, step.slots[rows], num_lookup[rows], step.budget))
            lookups, proposed.lookup = worthwhile(found.drafts, step.budget, step.drafts and step.drafts.take(rows))
            if len(chosen := lookups.counts.nonzero()[0]):
                parts.append((looked_up := rows[chosen], lookups.take(chosen)))
        num_draft[looked_up] = 0
        if len(rows := num_draft.nonzero()[0]):
            request = DraftRequest(self.batch, step.slots[rows], num_draft[rows], step.budget)
            request.is_async = self._can_verify_unread(step)
            try:
                proposal, finish = self._run_drafter(request, rows)
            except Exception as error:  # the round goes on without its drafts
                logger.exception("The draft model failed")
                proposed.error = f"The draft model failed: {error!r}"
            else:
                parts.append((rows, proposal.drafts))
                if proposal.finish:
                    proposed.device_tokens, proposed.finish = proposal.device_tokens, finish
                else:
                    proposed.report = finish().report
        proposed.drafts = Drafts.empty(len(room), max((drafts.width for _, drafts in parts), default=0))
        for rows, drafts in parts:
            proposed.drafts.put(rows, drafts)
        return proposed

    def _can_verify_unread(self, step: Step) -> bool:
        """Whether the host can send the target's pass without having seen the draft model's tokens."""
        budget = step.budget
        chooses = budget.tree or budget.max_entropy < math.inf or budget.max_verified is not None
        return not (chooses or step.to_judge or self.batch.needs_history[step.slots].any())

    def _run_drafter(self, request: DraftRequest, rows: Array) -> tuple[Proposal, Callable[[], DraftOutput]]:
        """Start the draft model. Returns its proposal, and a function that completes that: see `Proposal.finish`."""
        assert self.drafter is not None
        began, proposal = self._clock(), self.drafter.propose(request)

        def finish() -> DraftOutput:
            since_end = proposal.finish() if proposal.finish else 0.0
            timing = self._timing(began, proposal.shapes)
            timing.seconds = max(0.0, timing.seconds - since_end)
            assert proposal.num_computed is not None
            report = DraftReport(rows, proposal.num_computed, proposal.remaining, proposal.cache_usage, timing)
            return DraftOutput(proposal.drafts, report)

        return proposal, finish

    def _timing(self, began: tuple[float, float], shapes: list[Shape], other: Timing | None = None) -> Timing:
        """The time since `began`, without that of another model's work in it."""
        (now, in_kernels), other = self._clock(), other or Timing(0.0, 0.0, 0.0, [])
        start = began[0] + other.seconds
        return Timing(start, now - start, in_kernels - began[1] - other.kernel_seconds, shapes)
