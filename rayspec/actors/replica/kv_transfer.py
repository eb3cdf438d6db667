"""Moves a request's KV between the workers' caches and their host memory, and from there to another replica."""

import asyncio
import logging
from typing import Any

from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.cluster.calls import results
from rayspec.errors import RayspecError
from rayspec.protocol import encode

logger = logging.getLogger("rayspec")

SavedKV = dict[str, list[Any]]  # for each request, an object reference from each worker


class WorkerConnector:
    """A `KVConnector` over a replica's workers. Between replicas, the KV goes through Ray's object store.

    Its copies take the same way to a worker as the steps, so they run in order with them.
    """

    def __init__(self, group: WorkerGroup, seconds: float) -> None:
        """A worker waits up to `seconds` for the steps that come before a transfer."""
        self._group, self._seconds = group, seconds
        self._sent: SavedKV = {}
        self._copies: list[Any] = []

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        self._copy("save", request_id, blocks, hybrid_blocks)

    def load(self, request_id: str, first: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        self._copy("load", request_id, first, blocks, hybrid_blocks)

    def discard(self, request_id: str) -> None:
        self._copy("discard", request_id)

    def send(self, request_id: str) -> None:
        self._sent[request_id] = [each.send_blocks.remote(request_id, self._seconds) for each in self._group.holders]

    def take_sent(self) -> SavedKV:
        """Return the KV that has been sent since the last call, for the router to pass on."""
        sent, self._sent = self._sent, {}
        return sent

    def take_copies(self) -> list[Any]:
        """Return the ranks' calls since the last step. If one fails, the next step may have read the wrong KV."""
        copies, self._copies = self._copies, []
        return copies

    async def fetch(self, request_id: str, parts: list[Any], seconds: float) -> bool:
        """Bring a request's KV from another replica to the workers, and return whether all of it has arrived."""
        holders = self._group.holders
        calls = [worker.fetch_blocks.remote(request_id, [part]) for worker, part in zip(holders, parts, strict=True)]
        try:
            await results(calls, seconds, "fetching a request's KV")
        except RayspecError:
            logger.exception("A KV transfer failed, so request %s is prefilled again.", request_id)
            for worker in holders:  # This is a Ray call, because one through the channel could overtake the fetch.
                worker.copy_blocks.remote(encode(["discard", request_id]))
            return False
        return True

    def _copy(self, *message: object) -> None:
        group = self._group
        calls = [group.call(each, "copy_blocks", encode(message)) for each in group.holders]
        self._copies += calls[: len(group.ranks)]
        for call in calls[len(group.ranks) :]:
            asyncio.ensure_future(call).add_done_callback(_log_drafters_failure)


def _log_drafters_failure(copy: asyncio.Future[Any]) -> None:
    """Only log a drafter's failed copy, because a drafter that has lost its KV merely drafts worse."""
    if not copy.cancelled() and (error := copy.exception()):
        logger.info("The drafter could not copy its KV.", exc_info=error)
