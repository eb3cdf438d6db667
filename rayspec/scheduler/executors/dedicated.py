"""The executor for a draft model on a worker of its own."""

import dataclasses
import itertools

import numpy as np

from rayspec.protocol import MAX_DRAFT_LENGTH, NO_SLOTS, Array, DraftOutput, Drafts, PassCost
from rayspec.scheduler.executors import ahead
from rayspec.scheduler.executors.executor import AcceptanceRule, Executor, PendingStep
from rayspec.scheduler.scheduler import Scheduler
from rayspec.speculation.control.controller import Plan
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.speculation.selection import select

_UNASKED = -1


class DedicatedExecutor(Executor):
    """Collects drafts from the drafter's worker and sends them to the target. Lookups run in the target's worker."""

    draft_depth = 2  # the draft steps that may be in flight

    def __init__(
        self, scheduler: Scheduler, settings: Speculation, costs: tuple[PassCost, PassCost | None], rule: AcceptanceRule
    ) -> None:
        super().__init__(scheduler, settings, costs, rule)
        self.draft_mirror = scheduler.add_mirror()
        self._drafts = Drafts.empty(scheduler.limits.num_slots, MAX_DRAFT_LENGTH)
        self._drafts.counts = self.table.add_column(0)
        self._wanted = self.table.add_column(_UNASKED)  # this round's draft length; 0 once it can be verified
        self._drafting = self.table.add_column(False)  # it is in a draft step
        self._to_prefill = self.table.add_column(False)  # the draft model is to follow the target's prefill
        self._last_sent = self.table.add_column(0)  # the number of the last step that it was in
        self._step_numbers = itertools.count(1)
        self._branches: list[ahead.Branch] = []

    def complete(self, pending: PendingStep, output: object) -> None:
        super().complete(pending, output)
        if self._branches and not (self.in_flight["target"] or self.in_flight["drafter"]):
            for slot, draft in ahead.resolve(self._branches, self.scheduler):
                self._drafts.put(np.array([slot]), draft)
                self._wanted[slot] = 0
            self._branches = []

    def restart_drafter(self) -> None:
        super().restart_drafter()
        self.draft_mirror.reset()
        if (proposer := self.scheduler.limits.proposer) and proposer.reads_target:
            self.scheduler.clear_prefix_cache()  # the hidden states that belong to its blocks are gone

    def _overlaps(self) -> list[str]:
        return ["none", "batches", *["ahead"] * self._standalone] if self.rule.overlaps else ["none"]

    @property
    def _standalone(self) -> bool:
        return bool(self.scheduler.limits.proposer and self.scheduler.limits.proposer.standalone)

    @property
    def _drafter_is_full(self) -> bool:
        return len(self.in_flight["drafter"]) >= self.draft_depth

    def _next_steps(self) -> list[PendingStep]:
        ready = None if self._branches else self.scheduler.ready()
        if ready is None:
            return []
        is_decoding = self.table.is_decoding(ready)
        decoding, prefilling = ready[is_decoding], ready[~is_decoding]
        plan = self.controller.plan(self.table.progress(decoding))
        make_steps = self._two_batches if plan.forecast.overlap == "batches" else self._one_batch
        steps = [step for step in make_steps(decoding, prefilling, plan) if step]
        if steps and not plan.forecast.length:  # with no drafts to wait for, the next step may queue behind this one
            steps += self._next_steps()
        return steps

    def _one_batch(self, decoding: Array, prefilling: Array, plan: Plan) -> list[PendingStep | None]:
        """Draft, and then verify. With `ahead`, the draft model works on during the verification."""
        verifying = bool(self.in_flight["target"])
        if self._drafting.any() or (verifying and (plan.forecast.length or not self._may_queue())):
            return []
        if plan.forecast.redrafts and len(undrafted := self._ask(decoding, plan)):
            return [] if verifying else [self._draft(undrafted, plan)]
        drafts = self._drafts.take(decoding)
        if plan.forecast.overlap != "ahead":
            return [self._verify(decoding, prefilling, plan, drafts)]
        drafts.counts = select(drafts, plan.budget, len(decoding), priced=True)  # the branches must know the cut
        step = self._verify(decoding, prefilling, plan, drafts)
        if not self._drafter_is_full:
            self._branches = ahead.choose(decoding, drafts, plan, self.controller.policy, self.scheduler)
        return [step, self._draft_ahead(plan) if self._branches else self._draft(NO_SLOTS, plan)]

    def _two_batches(self, decoding: Array, prefilling: Array, plan: Plan) -> list[PendingStep | None]:
        """Draft for one half of the requests while the target verifies the other (MineDraft, arXiv 2603.18016).

        Each worker takes the requests that have waited for it longest, up to half of all that are decoding. So
        there are no lasting batches to keep in balance.
        """
        drafting, verifying, count = self.in_flight["drafter"], self.in_flight["target"], len(decoding)
        idle = decoding[(self.table.num_pending[decoding] == 0) & ~self._drafting[decoding]]
        idle = idle[self._last_sent[idle].argsort(kind="stable")]
        undrafted = _share(self._ask(idle, plan), count, drafting, verifying)
        drafted = _share(idle[self._wanted[idle] == 0], count, verifying, drafting)
        steps = []
        if len(drafted) or not verifying:
            steps.append(self._verify(drafted, prefilling, plan, self._drafts.take(drafted)))
        if len(undrafted) or not drafting:
            steps.append(self._draft(undrafted, plan))
        return steps

    def _ask(self, decoding: Array, plan: Plan) -> Array:
        """Settle this round's draft lengths, and return the requests that still need their drafts."""
        unasked = decoding[self._wanted[decoding] == _UNASKED]
        self._wanted[unasked] = self._draft_lengths(unasked, plan)
        self._wanted[decoding] *= self.controller.can_draft
        return decoding[self._wanted[decoding] > 0]

    def _verify(self, decoding: Array, prefilling: Array, plan: Plan, drafts: Drafts) -> PendingStep | None:
        step = self._target_step(decoding, prefilling, plan, np.zeros_like(decoding), drafts)
        if step:
            self._wanted[step.slots], self._drafts.counts[step.slots] = _UNASKED, 0
            self._last_sent[step.slots] = next(self._step_numbers)
            self._to_prefill[step.slots[len(decoding) :]] = self._standalone and plan.forecast.overlap != "none"
        return step

    def _draft(self, decoding: Array, plan: Plan) -> PendingStep | None:
        if self._drafter_is_full or not len(slots := np.append(decoding, self._prefills(decoding))):
            return None
        num_draft = self._wanted[slots] * (np.arange(len(slots)) < len(decoding))
        self._drafting[slots], self._last_sent[slots] = True, next(self._step_numbers)
        step = self.draft_step(slots, num_draft, plan.budget, self._keep_drafts)
        step.num_decoding = len(decoding)
        return step

    def _draft_ahead(self, plan: Plan) -> PendingStep:
        branches = self._branches
        slots = np.array([each.slot for each in branches])
        slots = np.append(slots, prefills := self._prefills(slots))
        self._drafting[slots], blank = True, [0] * len(prefills)
        num_draft = np.array([each.length + each.exempt for each in branches] + blank)
        assumed = [each.assumed for each in branches] + [[] for _ in prefills]

        def keep(pending: PendingStep, output: DraftOutput | None) -> None:
            self._drafting[pending.slots[self.is_running(pending)]] = False
            for index, branch in enumerate(branches):
                branch.drafts, branch.index = output.drafts if output else None, index

        # The model would idle otherwise, so a token costs only its verification.
        budget = dataclasses.replace(plan.budget, pass_price=0.0, token_price=plan.budget.row_price)
        return self.draft_step(slots, num_draft, budget, keep, assumed, np.array([b.exempt for b in branches] + blank))

    def _prefills(self, others: Array) -> Array:
        """Take the slots whose prompts the draft model is to prefill while the target does, except for `others`."""
        self._to_prefill[others] = False
        slots = (self._to_prefill & ~self._drafting).nonzero()[0]
        self._to_prefill[slots] = False
        return slots if self.controller.can_draft else NO_SLOTS

    def _keep_drafts(self, pending: PendingStep, output: DraftOutput | None) -> None:
        running = self.is_running(pending)
        self._drafting[pending.slots[running]] = False
        rows = running[: pending.num_decoding].nonzero()[0]
        self._wanted[pending.slots[rows]] = 0
        if output:
            self._drafts.put(pending.slots[rows], output.drafts.take(rows))


def _share(waiting: Array, count: int, own: list[PendingStep], others: list[PendingStep]) -> Array:
    """Choose the waiting requests that a worker takes now.

    A full half may queue behind its running step. Fewer go only to an idle worker.
    """
    if len(waiting) >= count // 2:
        return waiting[: (count + 1) // 2] if len(own) < 2 else NO_SLOTS
    # Three small batches would go round for ever. The two smallest hold at most two thirds: join those.
    coming = others[0].num_decoding if others else 0
    return NO_SLOTS if own or (coming and 3 * (len(waiting) + coming) <= 2 * count) else waiting
