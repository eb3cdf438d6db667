"""Turns the speculation controller's plan into draft lengths, a message for the target, and an expected time."""

from dataclasses import dataclass

import numpy as np

from rayspec.protocol import Array, Drafts, PassCost, Step, context_read
from rayspec.scheduler.scheduler import Batch, ReadyRequests, Scheduler
from rayspec.speculation.control.controller import Plan, SpeculationController
from rayspec.speculation.control.policies.policy import Progress


@dataclass(slots=True)
class ScheduledStep:
    """A step of the target that has its blocks, and must now be sent."""

    batch: Batch
    message: Step
    plan: Plan
    drafting_slots: Array  # The target's own worker is to draft for these requests.

    @property
    def only_decodes(self) -> bool:
        """Whether the step is a plain round, which prefills and scores nothing."""
        return self.batch.num_decoding == len(self.batch.slots) and not self.message.to_judge


class StepBuilder:
    """Builds the steps of the target, wherever the drafts are made."""

    def __init__(self, scheduler: Scheduler, controller: SpeculationController, draft_cost: PassCost | None) -> None:
        self._scheduler = scheduler
        self._table = scheduler.table
        self._controller = controller
        self._draft_cost = draft_cost

    def draft_lengths(self, slots: Array, progress: Progress, plan: Plan) -> Array:
        """Return the most tokens to ask of the draft model, for each of these decoding requests."""
        scheduler = self._scheduler
        num_draft = self._controller.draft_lengths(progress, plan)
        if plan.rounds.draft is None:
            return num_draft
        num_draft = scheduler.predictions.adjust_draft_lengths(slots, num_draft, progress.draft_lag)
        num_draft = self._limit_lengths(slots, progress, num_draft)

        is_beyond_context = progress.num_tokens > scheduler.limits.draft_positions
        # A paused request's turn is one round, which is not worth the draft model's catching up.
        has_turn = scheduler.policy.has_turn[slots]
        num_draft[is_beyond_context | has_turn] = 0
        return num_draft

    def schedule(
        self, ready: ReadyRequests, progress: Progress, plan: Plan, num_draft: Array, drafts: Drafts | None = None
    ) -> ScheduledStep | None:
        """Schedule a step of the target, or return None if there is no work for a step.

        `progress`, `num_draft` and `drafts` have an entry for each decoding request. The target's own worker is to
        draft `num_draft` tokens, whereas another worker has made the `drafts`. The `drafts` are cut in place to the
        tokens for which there are blocks.
        """
        scheduler = self._scheduler
        decoding = ready.decoding

        num_lookup, budget = self._controller.lookups(progress, plan)
        num_lookup = self._limit_lengths(decoding, progress, num_lookup)
        num_lookup = scheduler.predictions.adjust_lookup_lengths(decoding, num_lookup, num_draft)

        num_model_tokens = num_draft if drafts is None else drafts.counts
        batch = scheduler.schedule(ready, num_lookahead_tokens=np.maximum(num_lookup, num_model_tokens))
        if batch is None:
            return None

        message = Step(
            update=scheduler.target_mirror.update(batch.slots),
            slots=batch.slots,
            chunks=batch.num_scheduled_tokens,
            num_draft=_fit_to_batch(num_draft, batch),
            num_lookup=_fit_to_batch(num_lookup, batch),
            budget=budget,
            snapshots=batch.snapshots,
        )
        if drafts is not None and drafts.width:
            drafts.counts = np.minimum(drafts.counts, batch.num_lookahead_tokens)
            message.drafts = Drafts.empty(len(batch.slots), drafts.width)
            message.drafts.put(np.arange(batch.num_decoding), drafts)

        return ScheduledStep(batch, message, plan, drafting_slots=decoding[num_draft > 0])

    def target_seconds(self, scheduled: ScheduledStep) -> float:
        """Estimate the time of a step of the target, with the drafting that the target's own worker does."""
        table = self._table
        batch = scheduled.batch
        plan = scheduled.plan

        max_draft_rows = np.maximum(batch.max_new_tokens - 1, 0)
        num_draft_rows = np.minimum(max_draft_rows, plan.forecast.size)
        num_rows = scheduled.message.chunks + num_draft_rows + table.num_rule_tokens[batch.slots]
        num_context_tokens = float(context_read(table.num_computed[batch.slots], num_rows).sum())

        verify_seconds = plan.rounds.target.seconds(int(num_rows.sum()), num_context_tokens)
        return verify_seconds + self.draft_seconds(scheduled.drafting_slots, num_passes=plan.forecast.length)

    def draft_seconds(self, slots: Array, num_passes: int) -> float:
        """Estimate the draft model's time to catch up with these requests, and to run this many forward passes."""
        cost = self._draft_cost
        if cost is None or len(slots) == 0:
            return 0.0

        progress = self._table.progress(slots)
        num_context_tokens = int(progress.draft_context.sum())
        num_missing_tokens = max(int(progress.draft_lag.sum()), 0)
        num_prefill_tokens = min(num_missing_tokens, self._controller.max_prefill)

        prefill_context = context_read(num_context_tokens / len(slots), max(num_prefill_tokens, 1))
        prefill_seconds = cost.seconds(num_prefill_tokens, prefill_context)
        return prefill_seconds + num_passes * cost.seconds(len(slots), num_context_tokens)

    def _limit_lengths(self, slots: Array, progress: Progress, lengths: Array) -> Array:
        """Return a copy of these draft lengths, cut so that each request has a token left for the target to sample.

        A request gets no draft while the acceptance rule is adding tokens to the request's step.
        """
        lengths = np.minimum(lengths, progress.tokens_left - 1)
        lengths[self._table.num_rule_tokens[slots] > 0] = 0
        return lengths


def _fit_to_batch(lengths: Array, batch: Batch) -> Array:
    """Cut the decoding requests' draft lengths to their blocks, and add a zero for each prefilling request."""
    fitted = np.zeros(len(batch.slots), np.int64)
    fitted[: batch.num_decoding] = np.minimum(lengths, batch.num_lookahead_tokens)
    return fitted
