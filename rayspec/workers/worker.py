"""Runs a coordinator's steps. `Worker.step` is one whole round of speculative decoding.

This module needs no torch, so the simulator and the property tests run the same code as the engine.
"""

import logging

import numpy as np

from rayspec.protocol import (
    Array,
    DraftOutput,
    DraftStep,
    HiddenStates,
    PersistentBatch,
    Step,
    StepOutput,
    TableUpdate,
)
from rayspec.speculation.proposers.best_of import BestOf, worthwhile
from rayspec.speculation.proposers.proposer import DraftRequest, Proposer
from rayspec.speculation.selection import acceptance_stats, select
from rayspec.workers.commit import commit, empty_output, target_choices
from rayspec.workers.drafting import DrafterRun, RoundDrafts, can_draft_async
from rayspec.workers.length_prediction import predict_remaining
from rayspec.workers.scheduled_tokens import ScheduledTokens
from rayspec.workers.stopwatch import Clock, Stopwatch
from rayspec.workers.target import Target
from rayspec.workers.verification import verify

logger = logging.getLogger("rayspec")


class Worker:
    """Has the target, a draft model or both, and a copy of the scheduler's request table."""

    # The worker's owner sets this once the target is loaded. A dedicated drafter's worker never has a target.
    target: Target

    def __init__(self, num_slots: int, num_tokens: int, clock: Clock) -> None:
        """The table has `num_slots` rows, and the lookup proposers make room for `num_tokens` tokens in all."""
        self.batch = PersistentBatch(num_slots)
        self.drafter: Proposer | None = None
        self._lookups = BestOf(num_slots, num_tokens)
        self._clock = clock

    def step(self, step: Step) -> StepOutput:
        """Run one round: update the table, draft, verify and commit."""
        stopwatch = Stopwatch(self._clock)

        # Update the table, and find out where each request stands.
        self.apply(step.update)
        scheduled = ScheduledTokens.of(self.batch, step)
        if scheduled.num_rows == 0:
            self.target.skip()
            return empty_output(len(step.slots), stopwatch.read(shapes=[]))

        # Draft, and choose the draft tokens that are worth verifying.
        proposed = self._propose(step, scheduled.max_draft_tokens)
        num_verified = select(proposed.drafts, step.budget, scheduled.num_rows, priced=not proposed.is_probe)

        # Verify: run the target once, and accept the draft tokens that equal the target's own samples.
        verification = verify(self.target, self.batch, step, scheduled, proposed, num_verified)
        proposed.resolve_stand_ins()
        num_drafted = np.minimum(num_verified, proposed.drafts.counts)

        # Commit: append each request's accepted tokens, and the target's sample after them.
        committed = commit(self.batch, scheduled, verification, num_drafted)
        output = committed.output
        if output.hidden_states is not None and self.drafter is not None:
            self.drafter.store(output.hidden_states)
            output.hidden_states = None  # Only a draft head in another worker needs them sent.

        # Report what the coordinator needs in order to plan the next rounds.
        output.remaining = predict_remaining(self.target, self.batch, scheduled, verification, committed)
        if proposed.drafts.counts.any():
            choices = target_choices(verification, committed, proposed.drafts)
            output.acceptance_stats = acceptance_stats(proposed.drafts, step.budget, choices)
        output.lookup = proposed.lookup_outcome
        output.draft = proposed.report
        output.draft_error = proposed.error
        output.timing = stopwatch.read(shapes=[verification.shape], excluding=proposed.report)
        return output

    def draft(self, step: DraftStep) -> DraftOutput:
        """Draft for a target that is in another worker, or that is not to verify yet."""
        assert self.drafter is not None
        self.apply(step.update)

        request = DraftRequest(self.batch, step.slots, step.num_draft, step.budget, step.assumed, step.exempt)
        all_requests = np.arange(len(step.slots))
        return DrafterRun(self.drafter, request, all_requests, self._clock).finish()

    def store(self, states: HiddenStates) -> None:
        """Give this worker's draft head the hidden states from a pass of the target."""
        if self.drafter is not None:
            self.drafter.store(states)

    def apply(self, update: TableUpdate) -> None:
        """Bring the copy of the scheduler's table up to date, and tell the proposers what changes."""
        proposers: list[Proposer] = [self._lookups]
        if self.drafter is not None:
            proposers.append(self.drafter)

        # The proposers come first, because they may still read the requests that are being freed.
        for proposer in proposers:
            if update.freed:
                proposer.release(self.batch, update.freed)
            if update.tokens is not None:
                proposer.rewind(update.tokens.rows, update.tokens.starts)
        self.batch.apply(update)

    def _propose(self, step: Step, max_draft_tokens: Array) -> RoundDrafts:
        """Get each request's draft: from a lookup if the lookup promises more, and otherwise from the draft model."""
        proposed = RoundDrafts(len(step.slots), drafter_is_colocated=self.drafter is not None)

        # A dedicated drafter's drafts come with the step.
        if step.drafts is not None:
            step.drafts.counts = np.minimum(step.drafts.counts, max_draft_tokens)
            proposed.add(np.arange(len(step.slots)), step.drafts)

        num_lookup = np.minimum(step.num_lookup, max_draft_tokens)
        num_draft = np.minimum(step.num_draft, max_draft_tokens)
        if num_lookup.any():
            looked_up = self._propose_by_lookup(step, num_lookup, proposed)
            num_draft[looked_up] = 0
        if num_draft.any():
            self._propose_by_model(step, num_draft, proposed)
        proposed.merge()

        is_drafting_off = step.budget.typical_length == 0
        proposed.is_probe = is_drafting_off and proposed.lookup_outcome != "used"
        return proposed

    def _propose_by_lookup(self, step: Step, num_lookup: Array, proposed: RoundDrafts) -> Array:
        """Add the lookups that are worth more than the draft model's drafts. Returns their requests' indices."""
        asked = num_lookup.nonzero()[0]
        request = DraftRequest(self.batch, step.slots[asked], num_lookup[asked], step.budget)
        candidates = self._lookups.propose(request).drafts

        model_drafts = None
        if step.drafts is not None:
            model_drafts = step.drafts.take(asked)
        lookups, proposed.lookup_outcome = worthwhile(candidates, step.budget, model_drafts)

        chosen = lookups.counts.nonzero()[0]
        if len(chosen):
            proposed.add(asked[chosen], lookups.take(chosen))
        return asked[chosen]

    def _propose_by_model(self, step: Step, num_draft: Array, proposed: RoundDrafts) -> None:
        """Add the drafts of this worker's own draft model. If the model fails, the round goes on without them."""
        asked = num_draft.nonzero()[0]
        request = DraftRequest(self.batch, step.slots[asked], num_draft[asked], step.budget)
        request.is_async = can_draft_async(self.batch, step)

        try:
            assert self.drafter is not None
            drafter_run = DrafterRun(self.drafter, request, asked, self._clock)
        except Exception as error:
            logger.exception("The draft model failed")
            proposed.error = f"The draft model failed: {error!r}"
            return
        proposed.add_drafter_run(drafter_run)
