"""The interface of an executor, and the steps that every one of them makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rayspec.protocol import (
    Array,
    DraftBudget,
    DraftOutput,
    DraftReport,
    Drafts,
    DraftStep,
    EngineRequest,
    PassCost,
    Step,
    StepOutput,
    context_read,
)
from rayspec.scheduler.mirror import Mirror
from rayspec.scheduler.request import Request
from rayspec.scheduler.scheduler import Batch, Scheduler
from rayspec.scheduler.timeline import Interval
from rayspec.speculation.control.controller import Plan, SpeculationController
from rayspec.speculation.control.policies.policy import Speculation

DRAFT_CHUNKS = 4  # the draft model is small, so it may catch up on this many prompt chunks in one step

_SHORT_STEP = 0.05  # seconds; behind a longer step, a queued one would gain little and hold up new requests
_PREDICTION_LAG = 16  # tokens by which the draft model may fall behind, if a length head reads its state


@dataclass(slots=True, eq=False)
class PendingStep:
    """A message on its way to a worker. Give it back to `Executor.complete`, once."""

    role: str  # of that worker: target, drafter or reward
    message: Any
    slots: Array
    serials: Array
    expected_seconds: float
    on_output: Callable[["PendingStep", Any], None]
    sent: float | None = None  # None if it was queued behind another
    num_decoding: int = 0


class AcceptanceRule:
    """The scheduler's hooks for a way of accepting tokens. This base class is exact speculation, which needs none."""

    overlaps = True  # a request's next step may be made before its last one is back

    def admit(self, executor: "Executor", request: Request) -> None:
        """Take note of a new request."""

    def own_steps(self, executor: "Executor") -> list[PendingStep]:
        """Make the steps for requests that the rule holds back from the target."""
        return []

    def annotate(self, executor: "Executor", step: Step) -> None:
        """Add to a step of the target before it is sent."""

    def commit(self, executor: "Executor", batch: Batch, output: StepOutput) -> None:
        """Commit the tokens of a step of the target."""
        executor.scheduler.update(batch, output)


class Executor(ABC):
    """Turns the scheduler's requests into steps for the workers, and commits their outputs.

    Call `next_steps` after every other call. Each worker must run its steps in the order that they were made.
    """

    draft_mirror: Mirror  # of the worker that has the draft model

    def __init__(
        self, scheduler: Scheduler, settings: Speculation, costs: tuple[PassCost, PassCost | None], rule: AcceptanceRule
    ) -> None:
        self.scheduler, self.table, self.rule = scheduler, scheduler.table, rule
        max_prefill = DRAFT_CHUNKS * scheduler.limits.prompt_chunk
        block = scheduler.limits.proposer.block_tokens if scheduler.limits.proposer else 0
        self.controller = SpeculationController(
            settings, *costs, self._overlaps(), max_prefill, scheduler.limits.tries_trees and not block, block
        )
        # Called with each step as soon as it is made, which keeps steps in order with the `KVConnector`'s calls.
        self.deliver: Callable[[PendingStep], None] = lambda _: None
        self.in_flight: dict[str, list[PendingStep]] = {"target": [], "drafter": [], "reward": []}
        self.timeline: list[Interval] | None = None  # steps are recorded while it is a list
        self.draft_cache_usage = 0.0
        self._draft_cost = costs[1]
        self._last_end = 0.0  # of the target's latest step, on its worker's clock

    @property
    def deadline(self) -> float | None:
        """The time at which to call `next_steps` even if nothing has happened, if there is one."""
        return None

    def add(self, request: EngineRequest) -> None:
        if request.caller:
            self.controller.keep_callers_apart()
        self.rule.admit(self, self.scheduler.add(request))

    def next_steps(self) -> list[PendingStep]:
        return self._next_steps() + self.rule.own_steps(self)

    def complete(self, pending: PendingStep, output: Any) -> None:
        """Take a step's output. It is None if a draft step failed, which costs only its drafts."""
        self.in_flight[pending.role].remove(pending)
        pending.on_output(pending, output)

    def request_ids(self, pending: PendingStep) -> list[str]:
        """The requests of a step that are still running."""
        return [self.table.requests[slot].id for slot in pending.slots[self.is_running(pending)].tolist()]

    def is_running(self, pending: PendingStep) -> Array:
        """Whether each of a step's slots still holds the request that it held then."""
        return self.table.serial[pending.slots] == pending.serials

    def restart_drafter(self) -> None:
        """Draft again, with a draft model that has lost its cache. None of its steps may be in flight."""
        self.table.draft_computed[:], self.controller.drafter_up = 0, True

    def send(self, pending: PendingStep) -> PendingStep:
        """Count a step as in flight, and hand it to `deliver`."""
        queue = self.in_flight[pending.role]
        pending.sent = None if queue else self.scheduler.clock()
        queue.append(pending)
        self.deliver(pending)
        return pending

    def draft_step(
        self,
        slots: Array,
        num_draft: Array,
        budget: DraftBudget,
        on_drafts: Callable[[PendingStep, DraftOutput | None], None],
        assumed: list[list[int]] | None = None,
        exempt: Array | None = None,
    ) -> PendingStep:
        """Make a step that only drafts."""

        def on_output(pending: PendingStep, output: DraftOutput | None) -> None:
            if output:
                overhead = self._overhead(pending, output.report.timing.seconds)
                self._note_draft(pending, output.report, "draft" if exempt is None else "draft ahead", overhead)
            on_drafts(pending, output)

        message = DraftStep(self.draft_mirror.update(slots), slots, num_draft, budget, assumed, exempt)
        seconds = self._draft_seconds(slots, int(num_draft.max()))
        return self.send(PendingStep("drafter", message, slots, self.table.serial[slots], seconds, on_output))

    @abstractmethod
    def _overlaps(self) -> list[str]:
        """The values of `speculation.overlap` that it can carry out."""

    @abstractmethod
    def _next_steps(self) -> list[PendingStep]: ...

    def _may_queue(self) -> bool:
        """Whether the target's next step can be sent now. It may queue behind a short step, to keep the target busy."""
        sent = self.in_flight["target"]
        return not sent or (len(sent) == 1 and self.rule.overlaps and sent[0].expected_seconds < _SHORT_STEP)

    def _draft_lengths(self, slots: Array, plan: Plan) -> Array:
        """The most tokens to ask of the draft model for each of these decoding requests."""
        table, limits, progress = self.table, self.scheduler.limits, self.table.progress(slots)
        lengths = self.controller.draft_lengths(progress, plan)
        if not plan.rounds.draft:
            return lengths
        if limits.predictor == "draft":  # the length head needs the model's state, even while drafting does not pay
            lengths = np.maximum(lengths, np.isnan(table.remaining[slots]) | (progress.draft_lag > _PREDICTION_LAG))
        possible = (progress.num_tokens <= limits.draft_positions) & (table.reserved[slots] == 0)
        possible &= ~self.scheduler.policy.due[slots]  # one round is not worth the model's catching up
        return np.minimum(lengths, progress.tokens_left - 1) * possible

    def _target_step(
        self, decoding: Array, prefilling: Array, plan: Plan, num_draft: Array, drafts: Drafts | None = None
    ) -> PendingStep | None:
        """Make a step of the target, if there is work for one. The last two arguments are for `decoding`."""
        table, progress = self.table, self.table.progress(decoding)
        num_lookup, budget = self.controller.lookups(progress, plan)
        num_lookup = np.minimum(num_lookup, progress.tokens_left - 1) * (table.reserved[decoding] == 0)
        if self.scheduler.limits.predictor == "draft":  # a lookup must not keep the length head from its first turn
            num_lookup *= (num_draft == 0) | ~np.isnan(table.remaining[decoding])
        wanted = np.maximum(num_lookup, num_draft if drafts is None else drafts.counts)
        batch = self.scheduler.schedule(decoding, wanted, prefilling)
        if batch is None:
            return None
        slots, room = batch.slots, batch.max_new[: len(decoding)] - 1
        lengths = np.zeros((2, len(slots)), np.int64)
        lengths[:, : len(decoding)] = np.minimum((num_draft, num_lookup), room)
        step = Step(self.scheduler.target_mirror.update(slots), slots, batch.chunks, lengths[0], lengths[1], budget)
        step.snapshots = batch.snapshots
        if drafts is not None and drafts.width:
            step.drafts, drafts.counts = Drafts.empty(len(slots), drafts.width), np.minimum(drafts.counts, room)
            step.drafts.put(np.arange(len(decoding)), drafts)
        self.rule.annotate(self, step)

        rows = batch.chunks + np.minimum(np.maximum(batch.max_new - 1, 0), plan.forecast.size) + table.reserved[slots]
        context = float(context_read(table.num_computed[slots], rows).sum())
        seconds = plan.rounds.target.seconds(int(rows.sum()), context)
        seconds += self._draft_seconds(decoding[num_draft > 0], plan.forecast.length)
        on_output = partial(self._commit, batch, plan)
        return self.send(PendingStep("target", step, slots, batch.serials, seconds, on_output, None, len(decoding)))

    def _commit(self, batch: Batch, plan: Plan, pending: PendingStep, output: StepOutput) -> None:
        """Learn from a step of the target, and commit its tokens."""
        table, timing, drafting = self.table, output.timing, output.draft
        worked, ended = timing.seconds + (drafting.timing.seconds if drafting else 0), timing.began + timing.seconds
        overhead = self._overhead(pending, worked)
        idle, self._last_end = ended - worked - self._last_end, ended  # all that a queued step costs besides its work
        if drafting:
            self._note_draft(pending, drafting, "draft", 0.0)
        if timing.shapes:  # empty if all its requests had ended in the step before
            decoding = batch.num_decoding == len(batch.slots) and not pending.message.to_judge
            lost = idle if overhead is None else overhead
            self.controller.observe_step(plan, output, decoding, lost, self.scheduler.clock())
            self.scheduler.totals.verify_seconds += timing.seconds
            if self.timeline is not None:
                name, ids = "verify" if decoding else "prompt", self.request_ids(pending)
                self.timeline.append(Interval.of("target", name, timing, overhead, ids, output.acceptance_stats))
        if output.acceptance_stats:
            running = self.is_running(pending)
            slots, drafted, accepted = batch.slots[running], output.num_drafted[running], output.num_accepted[running]
            table.draft_length[slots] = self.controller.policy.next_lengths(
                table.draft_length[slots], drafted, accepted
            )
        self.rule.commit(self, batch, output)
        np.minimum(table.draft_computed, table.num_tokens, out=table.draft_computed)

    def _note_draft(self, pending: PendingStep, report: DraftReport, name: str, overhead: float | None) -> None:
        """Learn from the draft model's part in a step. `name` is its label in the timeline."""
        table, timing, running = self.table, report.timing, self.is_running(pending)[report.rows]
        slots = pending.slots[report.rows][running]
        table.draft_computed[slots] = report.num_computed[running]
        table.stats["draft_seconds"][slots] += timing.seconds
        if report.remaining is not None:
            table.predict(slots, report.remaining[running])
        self.draft_cache_usage = report.cache_usage
        self.scheduler.totals.draft_seconds += timing.seconds * report.share
        # With less than an even share, a replica would pay for the others' rows, draft less, and so pay ever more.
        self.controller.observe_draft(timing, overhead, max(report.share, 1 / report.replicas))
        if self.timeline is not None and timing.shapes:
            ids = [table.requests[slot].id for slot in dict.fromkeys(slots.tolist())]
            self.timeline.append(Interval.of("drafter", name, timing, overhead, ids))

    def _draft_seconds(self, slots: Array, passes: int) -> float:
        """An estimate of the draft model's time to catch up with these requests and run this many passes."""
        if not (len(slots) and self._draft_cost):
            return 0.0
        context = int(self.table.num_tokens[slots].sum())
        lag = min(context - int(self.table.draft_computed[slots].sum()), self.controller.max_prefill)
        prefill = self._draft_cost.seconds(max(lag, 0), context_read(context / len(slots), max(lag, 1)))
        return prefill + passes * self._draft_cost.seconds(len(slots), context)

    def _overhead(self, pending: PendingStep, worked: float) -> float | None:
        """The seconds of a step's round trip beyond its work, or None if it was queued behind another."""
        return None if pending.sent is None else self.scheduler.clock() - pending.sent - worked
