"""Moves a request's KV between the workers' caches and their host memory, and from there to another replica."""

import asyncio
import logging
from collections.abc import Awaitable

from rayspec.actors.replica.messages import KVParts
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.actors.worker.actor import ChannelMethod, WorkerActor
from rayspec.cluster.calls import await_results, remote
from rayspec.errors import RayspecError
from rayspec.protocol import encode

logger = logging.getLogger("rayspec")


class WorkerConnector:
    """A `KVConnector` over a replica's workers. Between replicas, the KV goes through Ray's object store.

    A copy takes the same way to a worker as the steps do, so it runs in order with them.
    """

    def __init__(self, group: WorkerGroup, send_seconds: float) -> None:
        """A worker waits up to `send_seconds` for the steps that come before a transfer."""
        self._group = group
        self._send_seconds = send_seconds
        self._sent: dict[str, KVParts] = {}
        self._copies: list[Awaitable[bytes]] = []

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        self._copy(WorkerActor.save_blocks, encode([request_id, blocks, hybrid_blocks]))

    def load(self, request_id: str, first_block: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        self._copy(WorkerActor.load_blocks, encode([request_id, first_block, blocks, hybrid_blocks]))

    def discard(self, request_id: str) -> None:
        self._copy(WorkerActor.discard_blocks, encode(request_id))

    def send(self, request_id: str) -> None:
        self._sent[request_id] = [
            remote(worker, WorkerActor.send_blocks, request_id, self._send_seconds) for worker in self._group.kv_workers
        ]

    def take_sent(self) -> dict[str, KVParts]:
        """Return the KV that has been sent since the last call, by request, for the router to pass on."""
        sent = self._sent
        self._sent = {}
        return sent

    def take_copies(self) -> list[Awaitable[bytes]]:
        """Return the ranks' copies since the last step. If one fails, the next step may have read the wrong KV."""
        copies = self._copies
        self._copies = []
        return copies

    async def fetch(self, request_id: str, parts: KVParts, seconds: float) -> bool:
        """Bring a request's KV from another replica to the workers, and return whether all of it has arrived."""
        workers = self._group.kv_workers
        calls = []
        for worker, part in zip(workers, parts, strict=True):
            calls.append(remote(worker, WorkerActor.fetch_blocks, request_id, [part]))
        try:
            await await_results(calls, seconds, "fetching a request's KV")
        except RayspecError:
            logger.exception("A KV transfer failed, so request %s is prefilled again.", request_id)
            for worker in workers:
                # This is a Ray call, because a call through the socket could overtake the fetch.
                remote(worker, WorkerActor.discard_blocks, encode(request_id))
            return False
        return True

    def _copy(self, method: ChannelMethod, arguments: bytes) -> None:
        for worker in self._group.kv_workers:
            call = self._group.call_in_order(worker, method, arguments)
            if worker in self._group.ranks:
                self._copies.append(call)
            else:
                asyncio.ensure_future(call).add_done_callback(_log_drafters_failure)


def _log_drafters_failure(copy: asyncio.Future[bytes]) -> None:
    """Only log a drafter's failed copy, because a drafter that has lost its KV merely drafts worse."""
    if copy.cancelled():
        return
    error = copy.exception()
    if error:
        logger.info("The drafter could not copy its KV.", exc_info=error)
