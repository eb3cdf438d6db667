"""What the parts of a router share."""

import asyncio
import uuid
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rayspec.actors.router.change_log import ChangeLog
from rayspec.cluster.logs import LogBuffer
from rayspec.cluster.tasks import wait_for_event
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.planning.model_state import ModelState
from rayspec.protocol import Vocabulary
from rayspec.router.dispatcher import Dispatcher
from rayspec.scheduler.timeline import Interval
from rayspec.scheduler.totals import Totals

_RECORDED_STEPS = 100_000

Recording = defaultdict[int, deque[Interval]]  # by replica, over all its lives


def new_recording() -> Recording:
    return defaultdict(lambda: deque(maxlen=_RECORDED_STEPS))


@dataclass(slots=True)
class RouterState:
    config: Config
    vocabulary: Vocabulary
    dispatcher: Dispatcher
    flush: Callable[[], None]  # to call after each use of the dispatcher
    save: Callable[[], None]  # to call whenever the snapshot has changed
    log: LogBuffer
    store: WeightStore
    committed: ModelState  # what requests run on
    wanted: ModelState  # what the replicas are to hold; it differs only during a change
    paused: bool = False
    keeps_answers: bool = False  # The pause lets unfinished answers go on under new weights.
    change_log: ChangeLog = field(default_factory=ChangeLog)
    life: str = field(default_factory=lambda: uuid.uuid4().hex)  # names this run of the router
    blocks: int = 0  # the same in every replica, so that any can take any request
    retired: Totals = field(default_factory=Totals)  # of coordinators that are gone
    recordings: dict[str, Recording] = field(default_factory=dict)  # the traces that are being taken
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def want(self, state: ModelState) -> None:
        self._changed.set()
        self.wanted, self._changed = state, asyncio.Event()

    async def next_change(self, seconds: float | None = None) -> None:
        """Wait until something else is wanted, or for this long."""
        await wait_for_event(self._changed, seconds)

    async def awake(self) -> ModelState:
        """Wait while the engine sleeps, and return what is wanted then."""
        while self.wanted.asleep:
            await self.next_change()
        return self.wanted
