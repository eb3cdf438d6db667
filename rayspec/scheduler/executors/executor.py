"""The interface of an executor, and the parts of a round that all the executors share.

An executor does no I/O, and several of its steps can be in flight. So that a step still reads from top to bottom, each
step has a routine: a generator that makes the step, yields it, and goes on when the worker's output is back.
`ColocatedExecutor._run_round` is the routine of a whole round.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from rayspec.protocol import (
    Array,
    DraftBudget,
    DraftOutput,
    DraftReport,
    DraftStep,
    EngineRequest,
    PassCost,
    Step,
    StepOutput,
)
from rayspec.scheduler.executors.step_builder import ScheduledStep, StepBuilder
from rayspec.scheduler.request import Request
from rayspec.scheduler.scheduler import Batch, Scheduler
from rayspec.scheduler.timeline import Interval
from rayspec.speculation.control.controller import SpeculationController
from rayspec.speculation.control.policies.policy import Speculation

# The draft model is small, so it may catch up on this many prompt chunks in one step.
DRAFT_CHUNKS = 4

# A step may queue only behind a step that is shorter than this. Behind a longer step, a queued step would gain little
# and would delay new requests.
_SHORT_STEP_SECONDS = 0.05

OutputT = TypeVar("OutputT")


@dataclass(slots=True, eq=False)
class PendingStep:
    """A message on its way to a worker. Give the step back to `Executor.complete` once, with the worker's output."""

    role: str  # The worker's role: "target", "drafter" or "reward".
    message: Any  # By the role, it is a `Step`, a `DraftStep` or a list of `RewardItem`.
    slots: Array
    serials: Array  # See `RequestTable.serial`.
    expected_seconds: float = 0.0
    num_decoding: int = 0  # This many of the first slots are decoding, and the rest are prefilling.

    # `Executor.start` sets these fields.
    sent_time: float | None = None  # It is None if the step was queued behind another step.
    routine: "Routine[Any]" = field(init=False, repr=False)


# A routine yields one step and is sent that step's output. If there is nothing to run, the routine yields nothing.
Routine = Generator[PendingStep, OutputT, None]


class AcceptanceRule:
    """The hooks for a way of accepting tokens. This base class is exact speculation, which needs no hook."""

    allows_overlap = True  # A request's next step may be made before its last step is back.

    def admit(self, executor: "Executor", request: Request) -> None:
        """Take note of a new request."""

    def start_steps(self, executor: "Executor") -> None:
        """Start the rule's own steps, for the requests that the rule has deferred."""

    def annotate(self, executor: "Executor", step: Step) -> None:
        """Add to a step of the target before the step is sent."""

    def commit(self, executor: "Executor", batch: Batch, output: StepOutput) -> None:
        """Commit the tokens of a step of the target."""
        executor.scheduler.update(batch, output)


class Executor(ABC):
    """Turns the scheduler's requests into steps for the workers, and commits the workers' outputs.

    Call `next_steps` after every other call. Each worker must run its steps in the order in which they were made.
    """

    def __init__(
        self, scheduler: Scheduler, settings: Speculation, costs: tuple[PassCost, PassCost | None], rule: AcceptanceRule
    ) -> None:
        self.scheduler = scheduler
        self.table = scheduler.table
        self.rule = rule
        self.draft_mirror = scheduler.target_mirror  # This mirror is of the worker that has the draft model.

        limits = scheduler.limits
        target_cost, draft_cost = costs
        block_tokens = limits.proposer.block_tokens if limits.proposer else 0
        self.controller = SpeculationController(
            settings,
            target_cost,
            draft_cost,
            overlaps=self._overlap_modes(),
            max_prefill=DRAFT_CHUNKS * limits.prompt_chunk,
            tries_trees=limits.tries_trees and not block_tokens,
            block=block_tokens,
        )
        self._builder = StepBuilder(scheduler, self.controller, draft_cost)

        # `deliver` gets each step as soon as the step is made, which keeps steps in order with `KVConnector` calls.
        self.deliver: Callable[[PendingStep], None] = lambda _: None
        self.in_flight: dict[str, list[PendingStep]] = {"target": [], "drafter": [], "reward": []}
        self._new_steps: list[PendingStep] = []  # The present call of `next_steps` has made these steps.

        self.timeline: list[Interval] | None = None  # Steps are recorded while the timeline is a list.
        self.draft_cache_usage = 0.0
        self._last_target_end_time = 0.0  # The target's latest step ended at this time, on its worker's clock.

    # For the caller that drives the workers

    @property
    def deadline(self) -> float | None:
        """The time at which to call `next_steps` even if nothing has happened, or None if there is no such time."""
        return None

    def add(self, source: EngineRequest) -> None:
        if source.caller:
            self.controller.keep_callers_apart()
        request = self.scheduler.add(source)
        self.rule.admit(self, request)

    def next_steps(self) -> list[PendingStep]:
        """Make all the steps that can be sent now."""
        self._new_steps = []
        self._start_steps()
        self.rule.start_steps(self)
        return self._new_steps

    def complete(self, pending: PendingStep, output: object) -> None:
        """Resume a step's routine with its output. A failed draft step has the output None, and loses only drafts."""
        self.in_flight[pending.role].remove(pending)
        with contextlib.suppress(StopIteration):
            pending.routine.send(output)

    def request_ids(self, pending: PendingStep) -> list[str]:
        """Return the ids of a step's requests that are still running."""
        slots = pending.slots[self.is_running(pending)]
        return [self.table.requests[slot].id for slot in slots.tolist()]

    def is_running(self, pending: PendingStep) -> Array:
        """Return whether each of a step's slots still holds the request that it held when the step was made."""
        return self.table.has_same_request(pending.slots, pending.serials)

    def restart_drafter(self) -> None:
        """Draft again, with a draft model that has lost its cache. No draft step may be in flight."""
        self.table.num_draft_computed[:] = 0
        self.controller.drafter_up = True

    # For the subclasses and the acceptance rule

    def start(self, routine: Routine[OutputT]) -> bool:
        """Run a routine until it yields its step, and deliver that step. Returns False if the routine made no step."""
        pending = next(routine, None)
        if pending is None:
            return False
        pending.routine = routine

        queue = self.in_flight[pending.role]
        if not queue:
            pending.sent_time = self.scheduler.clock()
        queue.append(pending)

        self._new_steps.append(pending)
        self.deliver(pending)
        return True

    def make_draft_step(
        self,
        slots: Array,
        num_draft: Array,
        budget: DraftBudget,
        assumed: list[list[int]] | None = None,
        exempt: Array | None = None,
    ) -> PendingStep:
        """Make a step that only drafts. `DraftStep` describes the arguments."""
        return PendingStep(
            role="drafter",
            message=DraftStep(self.draft_mirror.update(slots), slots, num_draft, budget, assumed, exempt),
            slots=slots,
            serials=self.table.serial[slots],
            expected_seconds=self._builder.draft_seconds(slots, num_passes=int(num_draft.max())),
        )

    def observe_draft_step(self, pending: PendingStep, output: DraftOutput | None, label: str = "draft") -> None:
        """Learn from a step that only drafted, unless that step failed. `label` is its name in the timeline."""
        if output is not None:
            overhead = self._overhead(pending, output.report.timing.seconds)
            self._observe_draft_model(pending, output.report, label, overhead)

    @abstractmethod
    def _overlap_modes(self) -> list[str]:
        """Return the values of `speculation.overlap` that this executor can carry out."""

    @abstractmethod
    def _start_steps(self) -> None:
        """Start a routine for each step that can be sent now."""

    def _may_send_to_target(self) -> bool:
        """Return whether the target can take a step now. To keep the target busy, a step may follow a short step."""
        steps = self.in_flight["target"]
        if not steps:
            return True
        if len(steps) > 1 or not self.rule.allows_overlap:
            return False
        return steps[0].expected_seconds < _SHORT_STEP_SECONDS

    def _make_target_step(self, scheduled: ScheduledStep) -> PendingStep:
        self.rule.annotate(self, scheduled.message)
        batch = scheduled.batch
        return PendingStep(
            role="target",
            message=scheduled.message,
            slots=batch.slots,
            serials=batch.serials,
            expected_seconds=self._builder.target_seconds(scheduled),
            num_decoding=batch.num_decoding,
        )

    def _observe_target_step(self, scheduled: ScheduledStep, pending: PendingStep, output: StepOutput) -> None:
        """Learn the models' costs and the acceptance rates from a step of the target."""
        timing = output.timing
        work_seconds = timing.seconds
        if output.draft:
            work_seconds += output.draft.timing.seconds
        overhead = self._overhead(pending, work_seconds)

        # Besides its work, a queued step costs only the time for which the worker was idle before the step.
        end_time = timing.began + timing.seconds
        idle_seconds = end_time - work_seconds - self._last_target_end_time
        self._last_target_end_time = end_time
        lost_seconds = idle_seconds if overhead is None else overhead

        if output.draft:
            self._observe_draft_model(pending, output.draft, "draft", overhead=0.0)

        # The target runs no forward pass if all the step's requests ended in the step before.
        if timing.shapes:
            only_decoding = scheduled.only_decodes
            self.controller.observe_step(scheduled.plan, output, only_decoding, lost_seconds, self.scheduler.clock())
            self.scheduler.totals.verify_seconds += timing.seconds
            if self.timeline is not None:
                label = "verify" if only_decoding else "prompt"
                request_ids = self.request_ids(pending)
                interval = Interval.of("target", label, timing, overhead, request_ids, output.acceptance_stats)
                self.timeline.append(interval)

        if output.acceptance_stats:
            self._adapt_draft_lengths(pending, output)

    def _commit(self, batch: Batch, output: StepOutput) -> None:
        """Commit the tokens of a step of the target."""
        self.rule.commit(self, batch, output)

        # The draft model's KV for rejected draft tokens does not count.
        table = self.table
        np.minimum(table.num_draft_computed, table.num_tokens, out=table.num_draft_computed)

    # Helpers

    def _adapt_draft_lengths(self, pending: PendingStep, output: StepOutput) -> None:
        """Let the speculation policy change each request's draft length, by how the request's last draft fared."""
        is_running = self.is_running(pending)
        slots = pending.slots[is_running]
        self.table.draft_length[slots] = self.controller.policy.next_lengths(
            self.table.draft_length[slots], output.num_drafted[is_running], output.num_accepted[is_running]
        )

    def _observe_draft_model(
        self, pending: PendingStep, report: DraftReport, label: str, overhead: float | None
    ) -> None:
        """Learn from the draft model's part in a step."""
        table = self.table
        timing = report.timing
        is_running = self.is_running(pending)[report.rows]
        slots = pending.slots[report.rows][is_running]

        table.num_draft_computed[slots] = report.num_computed[is_running]
        table.stats["draft_seconds"][slots] += timing.seconds
        if report.remaining is not None:
            self.scheduler.predictions.revise(slots, report.remaining[is_running])
        self.draft_cache_usage = report.cache_usage
        self.scheduler.totals.draft_seconds += timing.seconds * report.share

        # With less than an even share of a pool's actor, a replica would pay for the other replicas' rows. The replica
        # would then draft less, and so pay ever more.
        share = max(report.share, 1 / report.replicas)
        self.controller.observe_draft(timing, overhead, share)

        if self.timeline is not None and timing.shapes:
            request_ids = [table.requests[slot].id for slot in dict.fromkeys(slots.tolist())]
            self.timeline.append(Interval.of("drafter", label, timing, overhead, request_ids))

    def _overhead(self, pending: PendingStep, work_seconds: float) -> float | None:
        """Return the seconds of a step's round trip beyond its work, or None if the step was queued."""
        if pending.sent_time is None:
            return None
        return self.scheduler.clock() - pending.sent_time - work_seconds
