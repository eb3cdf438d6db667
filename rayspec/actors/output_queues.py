"""Holds outputs until they are polled for, so that one call carries those of a whole round."""

import asyncio
import contextlib
from collections import defaultdict

from rayspec.protocol import EngineOutput

POLL_SECONDS = 2.0
# In health checks, which are a second apart. A router that is paused makes none, and so blames no client for that.
_ABANDONED_AFTER = 60
_FORGOTTEN_AFTER = 600


class OutputQueue:
    def __init__(self, epoch: int = 0) -> None:
        self.epoch = epoch
        self.missed = 0  # health checks since its client was last heard of
        self._outputs: list[EngineOutput] = []
        self._filled = asyncio.Event()

    def post(self, output: EngineOutput) -> None:
        if not self._outputs:
            self._filled.set()
        self._outputs.append(output)

    async def collect(self) -> list[EngineOutput]:
        """Wait for outputs and return them. After `POLL_SECONDS` with none, return an empty list."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._filled.wait()
        self._filled.clear()
        outputs, self._outputs = self._outputs, []
        return outputs


class OutputQueues:
    """An output queue for each client, and a record of which client owns each request.

    A client that may have missed outputs sends its requests again, in a new epoch. That voids its earlier calls.
    """

    def __init__(self) -> None:
        self._queues: defaultdict[str, OutputQueue] = defaultdict(OutputQueue)
        self._owners: dict[str, str] = {}  # request id to client id

    @property
    def owners(self) -> set[str]:
        """The clients that have unfinished requests."""
        return set(self._owners.values())

    def renew(self, client: str, epoch: int) -> list[str]:
        """Note a call from a client. If it begins a new epoch, return the requests of the earlier ones."""
        self._queues[client].missed = 0
        if epoch <= self._queues[client].epoch:
            return []
        self._queues[client] = OutputQueue(epoch)
        void = [each for each, owner in self._owners.items() if owner == client]
        for request_id in void:
            del self._owners[request_id]
        return void

    def is_current(self, client: str, epoch: int) -> bool:
        return epoch == self._queues[client].epoch

    def expect(self, client: str, request_id: str) -> None:
        self._owners[request_id] = client

    def post(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            owner = self._owners.pop(output.request_id) if output.finish_reason else self._owners[output.request_id]
            self._queues[owner].post(output)

    async def collect(self, client: str) -> list[EngineOutput]:
        return await self._queues[client].collect()

    def abandoned(self) -> list[str]:
        """Count a health check, and return the requests whose client has stopped polling."""
        for client, queue in list(self._queues.items()):
            queue.missed += 1
            if queue.missed > _FORGOTTEN_AFTER:
                del self._queues[client]
        gone = {client for client, queue in self._queues.items() if queue.missed > _ABANDONED_AFTER}
        return [each for each, client in self._owners.items() if client in gone] if gone else []
