"""The executor for a draft model that other replicas use too."""

from rayspec.protocol import Array, DraftOutput, Drafts, PassCost
from rayspec.scheduler.executors.dedicated import DedicatedExecutor
from rayspec.scheduler.executors.executor import AcceptanceRule, PendingStep
from rayspec.scheduler.scheduler import Scheduler
from rayspec.speculation.control.controller import Plan
from rayspec.speculation.control.policies.policy import Speculation

_PATIENCE = 2  # times the usual round trip
_MEMORY = 16  # round trips


class PoolExecutor(DedicatedExecutor):
    """Drafts on an actor of the pool, and does without drafts that are late.

    The actor takes calls on many threads. So that it sees this replica's in order, one is in flight at a time.
    """

    draft_depth = 1

    def __init__(
        self, scheduler: Scheduler, settings: Speculation, costs: tuple[PassCost, PassCost | None], rule: AcceptanceRule
    ) -> None:
        super().__init__(scheduler, settings, costs, rule)
        self._round_trip = 0.0  # the usual seconds of a draft step, with its wait for the actor
        self._plain_step = 0.0  # the seconds of a step of the target without drafts
        self._idle_since = 0.0  # when the target's last step came back

    @property
    def deadline(self) -> float | None:
        """When the idle target stops waiting for drafts: once they have taken far longer than usual."""
        if self.in_flight["target"] or self.controller.drafter_late or not self.in_flight["drafter"]:
            return None
        return max(self._idle_since, (self.in_flight["drafter"][0].sent or 0.0) + self._patience) + self._plain_step

    def complete(self, pending: PendingStep, output: object) -> None:
        now = self.scheduler.clock()
        if pending.role == "target":
            self._idle_since = now
        elif output and pending.sent is not None:
            seconds = min(now - pending.sent, self._patience + self._plain_step)
            self._round_trip += (seconds - self._round_trip) / _MEMORY
        super().complete(pending, output)
        self.controller.drafter_late &= pending.role == "target"

    @property
    def _patience(self) -> float:
        return _PATIENCE * self._round_trip

    def _next_steps(self) -> list[PendingStep]:
        if (deadline := self.deadline) is not None and self.scheduler.clock() >= deadline:
            self.controller.drafter_late, self._drafting[:], self._branches = True, False, []
        return super()._next_steps()

    def _verify(self, decoding: Array, prefilling: Array, plan: Plan, drafts: Drafts) -> PendingStep | None:
        self._plain_step = plan.rounds.verifying(plan.rounds.requests, 0)
        return super()._verify(decoding, prefilling, plan, drafts)

    def _keep_drafts(self, pending: PendingStep, output: DraftOutput | None) -> None:
        if not self.controller.drafter_late:  # or their requests have gone on without them
            super()._keep_drafts(pending, output)
