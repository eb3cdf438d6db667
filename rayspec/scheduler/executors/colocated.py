"""The executor for a proposer that shares the target's worker."""

from rayspec.protocol import StepOutput
from rayspec.scheduler.executors.executor import Executor, Routine


class ColocatedExecutor(Executor):
    """Runs a round as one message. The next round may be sent before that message is answered."""

    def _overlap_modes(self) -> list[str]:
        return ["none"]

    def _start_steps(self) -> None:
        while self._may_send_to_target():
            has_started = self.start(self._run_round())
            if not has_started:
                break

    def _run_round(self) -> Routine[StepOutput]:
        """Run one round of speculative decoding, with any prefills that fit beside it."""
        # Schedule: choose the requests and their draft lengths, and allocate their blocks.
        ready = self.scheduler.ready()
        if ready is None:
            return
        progress = self.table.progress(ready.decoding)
        plan = self.controller.plan(progress)
        num_draft = self._builder.draft_lengths(ready.decoding, progress, plan)
        scheduled = self._builder.schedule(ready, progress, plan, num_draft)
        if scheduled is None:
            return

        # Draft and verify: `Worker.step` proposes the tokens, runs the target over them, and accepts a prefix.
        pending = self._make_target_step(scheduled)
        output = yield pending

        # Commit: learn from the round, append the new tokens, and finish the requests that have ended.
        self._observe_target_step(scheduled, pending, output)
        self._commit(scheduled.batch, output)
