"""The supervision loop, on a part that fails and refuses to start as the test says."""

import asyncio
import contextlib

from rayspec.cluster.supervision import Supervisor
from rayspec.errors import EngineError
from rayspec.scheduler.engine_core import Failure


class ScriptedPart(Supervisor):
    """Each start succeeds or fails as `starts` says, and a part that has started fails at once."""

    def __init__(self, starts, healthy_seconds):
        super().__init__(healthy_seconds)
        self.starts = list(starts)
        self.is_running = True
        self.delays = []
        self.events = []

    @property
    def is_started(self):
        return self.is_running

    async def start(self):
        if not self.starts.pop(0):
            raise EngineError("No device.")
        self.is_running = True

    async def check(self):
        return Failure("It died.")

    def stop(self, failure):
        self.is_running = False
        self.events.append(failure.cause)

    async def wait_before_start(self, seconds):
        if not self.starts:
            raise asyncio.CancelledError
        self.delays.append(seconds)

    def note_failed_start(self, error):
        self.events.append(str(error))


def supervised(starts, healthy_seconds):
    part = ScriptedPart(starts, healthy_seconds)
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(part.supervise())
    return part


def test_the_first_attempt_is_made_at_once_and_the_delays_then_double_up_to_a_minute():
    part = supervised([False] * 9, healthy_seconds=3600)
    assert part.delays == [0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert part.events == ["It died."] + ["No device."] * 9


def test_a_part_that_fails_soon_after_each_start_is_started_ever_more_slowly():
    assert supervised([True] * 4, healthy_seconds=3600).delays == [0, 1, 2, 4]


def test_the_delays_start_over_after_a_healthy_run():
    assert supervised([False, False, True, False, True], healthy_seconds=-1).delays == [0, 1, 2, 0, 1]
