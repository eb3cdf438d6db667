"""What the parts of a router share."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from rayspec.actors.router.change_log import ChangeLog
from rayspec.actors.router.recordings import Recordings
from rayspec.cluster.logs import LogBuffer
from rayspec.cluster.tasks import Condition
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.planning.model_state import ModelState
from rayspec.protocol import Vocabulary
from rayspec.router.dispatcher import Dispatcher
from rayspec.scheduler.totals import Totals


@dataclass(slots=True)
class RouterState:
    config: Config
    vocabulary: Vocabulary
    store: WeightStore
    dispatcher: Dispatcher
    log: LogBuffer

    # Call this after each use of the dispatcher. It passes on the dispatcher's commands and outputs.
    flush: Callable[[], None]
    # Call this after each change that a restarted router must know of.
    save: Callable[[], None]

    # Requests run on the committed models.
    committed: ModelState
    # The replicas are to load the wanted models. These differ from the committed ones only during a change.
    wanted: ModelState
    change_log: ChangeLog = field(default_factory=ChangeLog)

    is_paused: bool = False
    # This is true in a pause that lets unfinished answers go on under new weights.
    keeps_answers: bool = False

    # Each start or restart of the router has a new incarnation id.
    incarnation_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Every replica's KV cache has this size, so that any replica can take any request.
    num_blocks: int = 0
    # These are the totals of the coordinators that are gone.
    retired_totals: Totals = field(default_factory=Totals)
    recordings: Recordings = field(default_factory=Recordings)

    wanted_changed: Condition = field(default_factory=Condition)
    # This is notified when requests have moved or ended, and when a supervised actor has loaded, failed or gone.
    progress: Condition = field(default_factory=Condition)

    def want(self, models: ModelState) -> None:
        """Have every supervisor bring its actor to these models."""
        self.wanted = models
        self.wanted_changed.notify()

    async def wait_until_awake(self) -> None:
        await self.wanted_changed.wait_until(lambda: not self.wanted.asleep)
