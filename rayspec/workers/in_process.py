"""Runs an executor's steps on workers in this process. The simulator, the GPU check and the tests use it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rayspec.protocol import EngineOutput, RewardItem, Score, decode, encode
from rayspec.scheduler.executors.executor import Executor, PendingStep
from rayspec.workers.worker import Worker


@dataclass(slots=True)
class LocalWorkers:
    """The workers of one replica, without Ray."""

    target: Worker
    drafter: Worker  # This is the target's worker, unless the draft model is dedicated.
    reward: Callable[[list[RewardItem]], list[Score]] | None = None  # This stands in for the reward actor.
    encoded: bool = False  # Whether messages go through the codec, as they would between processes.

    def run(self, pending: PendingStep) -> Any:
        """Run one step on the worker that the step is for, and return that worker's output."""
        message = self._transmit(pending.message)
        if pending.role == "drafter":
            return self._transmit(self.drafter.draft(message))
        if pending.role == "reward":
            assert self.reward is not None
            return self._transmit(self.reward(message))

        output = self._transmit(self.target.step(message))
        if output.hidden_states is not None:
            self.drafter.store(output.hidden_states)
        return output

    def run_all(self, executor: Executor) -> list[EngineOutput]:
        """Run steps in the order in which the executor makes them, until every request has finished."""
        outputs = []
        steps = deque(executor.next_steps())
        while steps:
            pending = steps.popleft()
            executor.complete(pending, self.run(pending))
            outputs += executor.scheduler.outputs.take()
            steps.extend(executor.next_steps())
        return outputs

    def _transmit(self, message: object) -> Any:
        if self.encoded:
            return decode(encode(message))
        return message
