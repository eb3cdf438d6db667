"""The executor for a draft model that other replicas use too."""

from rayspec.protocol import DraftOutput, Drafts, PassCost, StepOutput
from rayspec.scheduler.executors.dedicated import DedicatedExecutor
from rayspec.scheduler.executors.executor import AcceptanceRule, PendingStep, Routine
from rayspec.scheduler.scheduler import ReadyRequests, Scheduler
from rayspec.speculation.control.controller import Plan
from rayspec.speculation.control.policies.policy import Speculation

# A draft step may take this multiple of the usual round trip, plus one plain step of the target, before it is late.
_TIMEOUT_ROUND_TRIPS = 2

# The usual round trip is a moving average over about this many draft steps.
_ROUND_TRIP_WINDOW = 16


class PoolExecutor(DedicatedExecutor):
    """Drafts on an actor of the draft pool, and does without the drafts that are late.

    1. Rounds run as they do with a dedicated draft model, while the executor learns the usual round trip.
    2. If the target is idle and a draft step passes its `deadline`, the rounds go on without drafts.
    3. When the late step is back, its drafts are dropped and drafting starts again.
    """

    # The actor takes calls on many threads. So that it sees this replica's steps in order, only one is in flight.
    max_draft_steps_in_flight = 1

    def __init__(
        self, scheduler: Scheduler, settings: Speculation, costs: tuple[PassCost, PassCost | None], rule: AcceptanceRule
    ) -> None:
        super().__init__(scheduler, settings, costs, rule)
        self._round_trip_seconds = 0.0  # The usual time of a draft step, with its wait for the actor.
        self._plain_step_seconds = 0.0  # The time of a step of the target without drafts.
        self._target_idle_since = 0.0  # The target's last step came back at this time.

    @property
    def deadline(self) -> float | None:
        """The time at which the idle target stops waiting for drafts, since they have taken far longer than usual."""
        draft_steps = self.in_flight["drafter"]
        if not draft_steps or self.in_flight["target"] or self.controller.drafter_late:
            return None

        sent_time = draft_steps[0].sent_time or 0.0
        overdue_time = sent_time + _TIMEOUT_ROUND_TRIPS * self._round_trip_seconds
        return max(self._target_idle_since, overdue_time) + self._plain_step_seconds

    def complete(self, pending: PendingStep, output: object) -> None:
        now = self.scheduler.clock()
        if pending.role == "target":
            self._target_idle_since = now
            super().complete(pending, output)
            return

        if output is not None and pending.sent_time is not None:
            self._observe_round_trip(now - pending.sent_time)
        super().complete(pending, output)
        self.controller.drafter_late = False

    def _start_steps(self) -> None:
        deadline = self.deadline
        if deadline is not None and self.scheduler.clock() >= deadline:
            self._stop_waiting_for_drafts()
        super()._start_steps()

    def _verify(self, ready: ReadyRequests, plan: Plan, drafts: Drafts) -> Routine[StepOutput]:
        self._plain_step_seconds = plan.rounds.verifying(plan.rounds.requests, 0)
        return super()._verify(ready, plan, drafts)

    def _keep_drafts(self, pending: PendingStep, output: DraftOutput | None) -> None:
        # Late drafts are of no use, because their requests have gone on without them.
        if not self.controller.drafter_late:
            super()._keep_drafts(pending, output)

    def _stop_waiting_for_drafts(self) -> None:
        self.controller.drafter_late = True
        self._is_drafting[:] = False
        self._branches = []

    def _observe_round_trip(self, seconds: float) -> None:
        """Add a draft step to the usual round trip. A late step counts only up to its timeout."""
        timeout_seconds = _TIMEOUT_ROUND_TRIPS * self._round_trip_seconds + self._plain_step_seconds
        seconds = min(seconds, timeout_seconds)
        self._round_trip_seconds += (seconds - self._round_trip_seconds) / _ROUND_TRIP_WINDOW
