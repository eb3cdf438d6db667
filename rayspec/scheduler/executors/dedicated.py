"""The executor for a draft model on a worker of its own."""

import dataclasses
import itertools

import numpy as np

from rayspec.protocol import MAX_DRAFT_LENGTH, NO_SLOTS, Array, DraftOutput, Drafts, PassCost, StepOutput
from rayspec.scheduler.executors import ahead
from rayspec.scheduler.executors.executor import AcceptanceRule, Executor, PendingStep, Routine
from rayspec.scheduler.scheduler import ReadyRequests, Scheduler
from rayspec.speculation.control.controller import Plan
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.speculation.selection import select

# A request has this draft length until the length for its present round is chosen.
_UNDECIDED = -1


class DedicatedExecutor(Executor):
    """Collects drafts from the drafter's worker, and sends them to the target. Lookups run in the target's worker.

    A round is two steps: `_draft`, and then `_verify`, which also commits. Requests can arrive, end or be preempted
    between the two, so the table records how far each request's round has come. Each overlap mode is one method,
    which looks at the table and starts the steps that are due.
    """

    max_draft_steps_in_flight = 2

    def __init__(
        self, scheduler: Scheduler, settings: Speculation, costs: tuple[PassCost, PassCost | None], rule: AcceptanceRule
    ) -> None:
        super().__init__(scheduler, settings, costs, rule)
        self.draft_mirror = scheduler.add_mirror()

        # Each slot's draft waits here to be verified. The counts are a column, so a freed slot loses its draft.
        self._drafts = Drafts.empty(scheduler.limits.num_slots, MAX_DRAFT_LENGTH)
        self._drafts.counts = self.table.add_column(0)

        # The tokens still to draft in the present round. The request can be verified once the number is zero.
        self._num_to_draft = self.table.add_column(_UNDECIDED)
        self._is_drafting = self.table.add_column(False)  # The request is in a draft step.
        self._needs_draft_prefill = self.table.add_column(False)  # The draft model is to follow the target's prefill.
        self._last_step_number = self.table.add_column(0)  # The number of the last step that the request was in.
        self._step_counter = itertools.count(1)

        self._branches: list[ahead.Branch] = []  # These are drafted ahead of the verification in flight.

    def complete(self, pending: PendingStep, output: object) -> None:
        super().complete(pending, output)
        both_workers_are_idle = not self.in_flight["target"] and not self.in_flight["drafter"]
        if self._branches and both_workers_are_idle:
            self._keep_hits()

    def restart_drafter(self) -> None:
        super().restart_drafter()
        self.draft_mirror.reset()

        proposer = self.scheduler.limits.proposer
        if proposer and proposer.reads_target:
            # The drafter's worker has lost the hidden states that belong to the cached blocks.
            self.scheduler.clear_prefix_cache()

    def _overlap_modes(self) -> list[str]:
        if not self.rule.allows_overlap:
            return ["none"]
        if self._drafter_is_standalone:
            return ["none", "batches", "ahead"]
        return ["none", "batches"]

    def _start_steps(self) -> None:
        # Nothing starts while branches are drafted, because the next drafts depend on the verification's outcome.
        while not self._branches:
            ready = self.scheduler.ready()
            if ready is None:
                return
            plan = self.controller.plan(self.table.progress(ready.decoding))

            num_steps_before = len(self._new_steps)
            if plan.forecast.overlap == "batches":
                self._run_two_batches(ready, plan)
            elif plan.forecast.overlap == "ahead":
                self._run_drafting_ahead(ready, plan)
            else:
                self._run_without_overlap(ready, plan)

            # Only if there are no drafts to wait for may a further step queue behind the new steps.
            has_started = len(self._new_steps) > num_steps_before
            if not has_started or plan.forecast.length > 0:
                return

    # The overlap modes

    def _run_without_overlap(self, ready: ReadyRequests, plan: Plan) -> None:
        """Draft for all the requests, and verify once the drafts are back."""
        if self._must_wait(plan):
            return

        undrafted = self._find_undrafted(ready.decoding, plan)
        if len(undrafted) == 0:
            self.start(self._verify(ready, plan, self._drafts.take(ready.decoding)))
        elif not self.in_flight["target"]:
            self.start(self._draft(undrafted, plan))

    def _run_drafting_ahead(self, ready: ReadyRequests, plan: Plan) -> None:
        """Verify, and meanwhile draft for the verification's likeliest outcomes. See the module `ahead`."""
        if self._must_wait(plan):
            return

        # A request whose last outcome was a miss has no draft. The plan says whether the target waits for a new draft.
        if plan.forecast.redrafts:
            undrafted = self._find_undrafted(ready.decoding, plan)
            if len(undrafted):
                if not self.in_flight["target"]:
                    self.start(self._draft(undrafted, plan))
                return

        # The drafts are cut here and not in the worker, because the branches must know which tokens are verified.
        drafts = self._drafts.take(ready.decoding)
        drafts.counts = select(drafts, plan.budget, len(ready.decoding), priced=True)
        self.start(self._verify(ready, plan, drafts))
        if self._drafter_is_full:
            return

        self._branches = ahead.choose_branches(ready.decoding, drafts, plan, self.controller.policy, self.scheduler)
        if self._branches:
            self.start(self._draft_ahead(self._branches, plan))
        else:
            self.start(self._draft(NO_SLOTS, plan))  # The draft model may still have prompts to prefill.

    def _run_two_batches(self, ready: ReadyRequests, plan: Plan) -> None:
        """Draft for one half of the requests while the target verifies the other half (MineDraft, arXiv 2603.18016).

        Each worker takes the requests that have waited longest for that worker, up to half of all the decoding
        requests. So there are no lasting batches to keep in balance.
        """
        decoding = ready.decoding
        draft_steps = self.in_flight["drafter"]
        target_steps = self.in_flight["target"]

        is_idle = (self.table.num_pending[decoding] == 0) & ~self._is_drafting[decoding]
        idle = decoding[is_idle]
        idle = idle[self._last_step_number[idle].argsort(kind="stable")]
        undrafted = self._find_undrafted(idle, plan)
        drafted = idle[self._num_to_draft[idle] == 0]

        to_draft = _choose_batch(undrafted, len(decoding), own_steps=draft_steps, other_steps=target_steps)
        to_verify = _choose_batch(drafted, len(decoding), own_steps=target_steps, other_steps=draft_steps)

        # An idle worker gets a step even without decoding requests, since the worker may have prompts to prefill.
        if len(to_verify) or not target_steps:
            batch = ReadyRequests(decoding=to_verify, prefilling=ready.prefilling)
            self.start(self._verify(batch, plan, self._drafts.take(to_verify)))
        if len(to_draft) or not draft_steps:
            self.start(self._draft(to_draft, plan))

    # The steps

    def _draft(self, decoding: Array, plan: Plan) -> Routine[DraftOutput | None]:
        """Draft for these requests, and prefill the prompts that the target is prefilling."""
        if self._drafter_is_full:
            return
        slots = np.append(decoding, self._take_prefills(except_for=decoding))
        if len(slots) == 0:
            return

        num_draft = np.zeros(len(slots), np.int64)
        num_draft[: len(decoding)] = self._num_to_draft[decoding]
        self._is_drafting[slots] = True
        self._last_step_number[slots] = next(self._step_counter)

        pending = self.make_draft_step(slots, num_draft, plan.budget)
        pending.num_decoding = len(decoding)
        output = yield pending

        self.observe_draft_step(pending, output)
        self._keep_drafts(pending, output)

    def _verify(self, ready: ReadyRequests, plan: Plan, drafts: Drafts) -> Routine[StepOutput]:
        """Verify the decoding requests' drafts, with any prefills that fit beside them, and commit the new tokens."""
        progress = self.table.progress(ready.decoding)
        scheduled = self._builder.schedule(
            ready, progress, plan, num_draft=np.zeros_like(ready.decoding), drafts=drafts
        )
        if scheduled is None:
            return

        # The drafts are used up, and each request's next round starts afresh.
        batch = scheduled.batch
        self._drafts.counts[batch.slots] = 0
        self._num_to_draft[batch.slots] = _UNDECIDED
        self._last_step_number[batch.slots] = next(self._step_counter)

        prefilling = batch.slots[batch.num_decoding :]
        self._needs_draft_prefill[prefilling] = self._drafter_is_standalone and plan.forecast.overlap != "none"

        pending = self._make_target_step(scheduled)
        output = yield pending

        self._observe_target_step(scheduled, pending, output)
        self._commit(batch, output)

    def _draft_ahead(self, branches: list[ahead.Branch], plan: Plan) -> Routine[DraftOutput | None]:
        """Draft for these outcomes of the verification in flight, and prefill the prompts that the target prefills."""
        branch_slots = np.array([branch.slot for branch in branches])
        prefilling = self._take_prefills(except_for=branch_slots)
        slots = np.append(branch_slots, prefilling)
        self._is_drafting[slots] = True

        zeros = [0] * len(prefilling)
        num_draft = [branch.num_guessed + branch.max_draft_length for branch in branches] + zeros
        num_exempt = [branch.num_guessed for branch in branches] + zeros
        assumed = [branch.assumed for branch in branches] + [[] for _ in prefilling]

        # The draft model would be idle otherwise, so a draft token costs only its verification.
        budget = dataclasses.replace(plan.budget, pass_price=0.0, token_price=plan.budget.row_price)
        pending = self.make_draft_step(slots, np.array(num_draft), budget, assumed, exempt=np.array(num_exempt))
        output = yield pending

        self.observe_draft_step(pending, output, label="draft ahead")
        self._is_drafting[slots[self.is_running(pending)]] = False
        if output is not None:
            for row, branch in enumerate(branches):
                branch.drafts = output.drafts
                branch.row = row

    # Helpers

    @property
    def _drafter_is_standalone(self) -> bool:
        proposer = self.scheduler.limits.proposer
        return proposer is not None and proposer.standalone

    @property
    def _drafter_is_full(self) -> bool:
        return len(self.in_flight["drafter"]) >= self.max_draft_steps_in_flight

    def _must_wait(self, plan: Plan) -> bool:
        """Return whether a mode that keeps all the requests in one batch must wait for a step in flight."""
        if self._is_drafting.any():
            return True
        if plan.forecast.length > 0:
            return bool(self.in_flight["target"])
        return not self._may_send_to_target()

    def _find_undrafted(self, decoding: Array, plan: Plan) -> Array:
        """Choose the draft lengths that are still undecided, and return the requests that still need their drafts."""
        undecided = decoding[self._num_to_draft[decoding] == _UNDECIDED]
        self._num_to_draft[undecided] = self._builder.draft_lengths(undecided, self.table.progress(undecided), plan)
        if not self.controller.can_draft:
            self._num_to_draft[decoding] = 0
        return decoding[self._num_to_draft[decoding] > 0]

    def _take_prefills(self, except_for: Array) -> Array:
        """Return the slots whose prompts the draft model is to prefill now, and mark those slots as served."""
        self._needs_draft_prefill[except_for] = False
        slots = (self._needs_draft_prefill & ~self._is_drafting).nonzero()[0]
        self._needs_draft_prefill[slots] = False
        if not self.controller.can_draft:
            return NO_SLOTS
        return slots

    def _keep_drafts(self, pending: PendingStep, output: DraftOutput | None) -> None:
        """Store a draft step's drafts. If the step failed, its requests are verified without drafts."""
        is_running = self.is_running(pending)
        self._is_drafting[pending.slots[is_running]] = False

        rows = is_running[: pending.num_decoding].nonzero()[0]
        slots = pending.slots[rows]
        self._num_to_draft[slots] = 0
        if output is not None:
            self._drafts.put(slots, output.drafts.take(rows))

    def _keep_hits(self) -> None:
        """Store the drafts of the branches that foresaw the verification's outcome, and drop the other branches."""
        for slot, draft in ahead.resolve_branches(self._branches, self.scheduler).items():
            self._drafts.put(np.array([slot]), draft)
            self._num_to_draft[slot] = 0
        self._branches = []


def _choose_batch(
    waiting: Array, num_decoding: int, own_steps: list[PendingStep], other_steps: list[PendingStep]
) -> Array:
    """Choose which of the waiting requests a worker takes now, given both workers' steps in flight."""
    # A full half of the requests may queue behind the worker's running step.
    if len(waiting) >= num_decoding // 2:
        if len(own_steps) >= 2:
            return NO_SLOTS
        return waiting[: (num_decoding + 1) // 2]

    # Fewer requests go only to an idle worker.
    if own_steps:
        return NO_SLOTS

    # Three small batches would go round for ever. The two smallest have at most two thirds of the requests, so such a
    # batch waits to join the batch that is coming from the other worker.
    num_coming = other_steps[0].num_decoding if other_steps else 0
    if num_coming > 0 and 3 * (len(waiting) + num_coming) <= 2 * num_decoding:
        return NO_SLOTS
    return waiting
