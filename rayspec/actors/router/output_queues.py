"""Holds outputs until they are polled for, so that one call carries those of a whole round."""

import asyncio
import uuid
from collections import defaultdict

from rayspec.cluster.calls import POLL_SECONDS
from rayspec.cluster.tasks import wait_for_event
from rayspec.protocol import EngineOutput

# These limits count health checks, which are a second apart. A router that is itself suspended makes no checks, and
# so blames no client for that time.
_CHECKS_UNTIL_ABANDONED = 60
_CHECKS_UNTIL_FORGOTTEN = 600


class OutputQueue:
    """The outputs that one client has not polled for yet."""

    def __init__(self, epoch: int = 0) -> None:
        self.epoch = epoch
        self.id = uuid.uuid4().hex  # A new id tells the client that requests or outputs have been dropped.
        self.num_missed_checks = 0  # This counts the health checks since the client was last heard from.
        self._outputs: list[EngineOutput] = []
        self._filled = asyncio.Event()

    def post(self, output: EngineOutput) -> None:
        if not self._outputs:
            self._filled.set()
        self._outputs.append(output)

    async def wait(self) -> None:
        """Wait until there are outputs, or for `POLL_SECONDS`."""
        await wait_for_event(self._filled, POLL_SECONDS)

    def take(self) -> list[EngineOutput]:
        outputs = self._outputs
        self._outputs = []
        self._filled.clear()
        return outputs


class OutputQueues:
    """An output queue for each client, and a record of which client owns each request.

    A client that may have missed outputs sends its requests again, in a new epoch. That voids its earlier calls.
    """

    def __init__(self) -> None:
        self._queues: defaultdict[str, OutputQueue] = defaultdict(OutputQueue)
        self._owners: dict[str, str] = {}  # This maps a request's id to its client's id.

    @property
    def busy_client_ids(self) -> set[str]:
        """The clients that have unfinished requests."""
        return set(self._owners.values())

    def queue_of(self, client_id: str) -> OutputQueue:
        return self._queues[client_id]

    def renew(self, client_id: str, epoch: int) -> list[str]:
        """Note a call from a client. If it begins a new epoch, return the requests of the earlier ones."""
        self._queues[client_id].num_missed_checks = 0
        if epoch <= self._queues[client_id].epoch:
            return []
        self._queues[client_id] = OutputQueue(epoch)
        return self._disown(client_id)

    def expect(self, client_id: str, request_id: str) -> None:
        self._owners[request_id] = client_id

    def post(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            owner = self._owners[output.request_id]
            if output.finish_reason:
                del self._owners[output.request_id]
            self._queues[owner].post(output)

    def take_abandoned(self) -> list[str]:
        """Count a health check, and return the requests whose client has stopped polling.

        A client that was only suspended later finds that its queue has a new id, and sends those requests again.
        """
        abandoned = []
        for client_id, queue in list(self._queues.items()):
            queue.num_missed_checks += 1
            if queue.num_missed_checks == _CHECKS_UNTIL_ABANDONED:
                request_ids = self._disown(client_id)
                if request_ids:
                    abandoned += request_ids
                    queue.id = uuid.uuid4().hex
            if queue.num_missed_checks == _CHECKS_UNTIL_FORGOTTEN:
                del self._queues[client_id]
        return abandoned

    def _disown(self, client_id: str) -> list[str]:
        request_ids = [request_id for request_id, owner in self._owners.items() if owner == client_id]
        for request_id in request_ids:
            del self._owners[request_id]
        return request_ids
