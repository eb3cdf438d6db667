"""Carries an executor's steps to a replica's workers, and their outputs back, for as long as the workers answer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rayspec.actors.replica.kv_transfer import WorkerConnector
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.cluster.tasks import Condition, Tasks, wait_for_event
from rayspec.config.settings import TimeoutsConfig
from rayspec.errors import RayspecError
from rayspec.scheduler.engine_core import Failure
from rayspec.scheduler.executors.executor import Executor, PendingStep

logger = logging.getLogger("rayspec")

# A step times out after timeouts.stall plus this multiple of the predicted time of the steps in flight.
_TIMEOUT_MULTIPLE = 10

# Passing a report on to its callers takes about 6 ms of CPU time, which a model on the same cores loses. So a CPU
# replica reports its streams at most this often. That is still 25 pieces a second, and slower rounds are not delayed.
_CPU_STREAM_REPORT_SECONDS = 0.04
# On any device, the tokens that no caller is waiting for are reported this often.
_QUIET_REPORT_SECONDS = 0.5


@dataclass(slots=True, frozen=True)
class _SentStep:
    pending: PendingStep
    calls: list[Awaitable[bytes]]


class StepLoop:
    """Keeps a replica's workers busy. Each step's output lets the executor make the next steps.

    After a failure of the target or the reward, the loop sends nothing more, and the router rebuilds the replica.
    """

    def __init__(
        self, executor: Executor, group: WorkerGroup, connector: WorkerConnector, timeouts: TimeoutsConfig
    ) -> None:
        self.executor = executor
        self.failure: Failure | None = None
        self.last_report_time = time.monotonic()
        # An exception in any of the coordinator's background tasks fails the replica.
        self.tasks = Tasks(on_failure=lambda error: self.fail(Failure(f"The coordinator failed: {error!r}.")))

        self._group = group
        self._connector = connector
        self._timeouts = timeouts
        self._sent: dict[str, asyncio.Queue[_SentStep]] = {role: asyncio.Queue() for role in executor.in_flight}
        self._step_ended = Condition()
        self._report_due = asyncio.Event()
        self._deadline_timer: asyncio.TimerHandle | None = None
        self._report_timer: asyncio.TimerHandle | None = None
        executor.deliver = self._deliver

    def start(self, on_drafter_failure: Callable[[Failure], None]) -> None:
        for role in self._sent:
            self.tasks.spawn(self._receive_outputs(role, on_drafter_failure))

    def send_steps(self) -> None:
        """Have the executor make the steps that it can make now. Call this after any change to the requests."""
        if self._deadline_timer:
            self._deadline_timer.cancel()
        if self.failure:
            return
        self.executor.next_steps()
        deadline = self.executor.deadline
        if deadline is not None:
            self._deadline_timer = asyncio.get_running_loop().call_at(deadline, self._on_deadline)

    def fail(self, failure: Failure) -> None:
        """Stop sending steps, and tell the router why. Only the first failure counts."""
        self.failure = self.failure or failure
        self._step_ended.notify()
        self.request_report()

    def request_report(self) -> None:
        """Have the router's poll return now."""
        self._report_due.set()

    async def wait_for_report(self, seconds: float) -> None:
        await wait_for_event(self._report_due, seconds)

    def note_report(self) -> None:
        self._report_due.clear()
        self.last_report_time = time.monotonic()
        if self._report_timer:
            self._report_timer.cancel()
            self._report_timer = None

    async def drain(self, *roles: str) -> None:
        """Wait until no step of these roles is in flight, or the replica has failed. Each step has a time limit."""
        in_flight = self.executor.in_flight
        await self._step_ended.wait_until(lambda: self.failure or not any(in_flight[role] for role in roles))

    def _deliver(self, pending: PendingStep) -> None:
        """Send a step that the executor has just made."""
        calls = self._group.send(pending.role, pending.message)
        if pending.role == "target":
            # The step is right only if the KV copies before it have succeeded, so they are awaited with it.
            calls += self._connector.take_copies()
        self._sent[pending.role].put_nowait(_SentStep(pending, calls))

    async def _receive_outputs(self, role: str, on_drafter_failure: Callable[[Failure], None]) -> None:
        """Hand one role's outputs to the executor, in the order of their steps, until the replica fails."""
        executor = self.executor
        while True:
            sent = await self._sent[role].get()
            output = None
            try:
                output = await self._group.receive(role, sent.calls, self._time_limit(role))
            except RayspecError as error:
                logger.warning("A step of replica %d's %s failed.", self._group.replica_id, role, exc_info=True)
                failure = Failure(str(error), executor.request_ids(sent.pending))
                if role == "drafter":
                    on_drafter_failure(failure)
                else:
                    self.fail(failure)

            if self.failure:
                return  # A step after a failed one has run on a request table that missed an update.
            if role == "target" and output and output.draft_error:
                on_drafter_failure(Failure(output.draft_error, executor.request_ids(sent.pending)))

            executor.complete(sent.pending, output)
            self.send_steps()
            self._step_ended.notify()
            self._schedule_report()

    def _schedule_report(self) -> None:
        """Have the last step reported, either now or once the interval between reports has passed."""
        seconds_left = self.last_report_time + self._report_interval() - time.monotonic()
        if seconds_left <= 0:
            self.request_report()
        elif self._report_timer is None:
            self._report_timer = asyncio.get_running_loop().call_later(seconds_left, self.request_report)

    def _report_interval(self) -> float:
        scheduler = self.executor.scheduler
        if scheduler.has_news:
            return 0.0
        if not scheduler.outputs.are_streamed:
            return _QUIET_REPORT_SECONDS
        if self._group.topology.target.device == "cpu":
            return _CPU_STREAM_REPORT_SECONDS
        return 0.0

    def _time_limit(self, role: str) -> float:
        """Return the seconds to wait for a step. They allow for long prompts, and for the other steps in flight."""
        if role == "reward":
            return self._timeouts.job
        expected_seconds = 0.0
        for steps in self.executor.in_flight.values():
            for pending in steps:
                expected_seconds += pending.expected_seconds
        return min(self._timeouts.job, self._timeouts.stall + _TIMEOUT_MULTIPLE * expected_seconds)

    def _on_deadline(self) -> None:
        async def send() -> None:
            self.send_steps()

        # This runs as a task, so that an exception fails the replica and is not merely logged by asyncio.
        self.tasks.spawn(send())
