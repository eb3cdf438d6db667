"""Records which clients have requests, so that a restarted router knows whom to wait for."""

import asyncio
from collections.abc import Callable, Collection

from rayspec.cluster.tasks import wait_for_event


class BusyClients:
    """The clients that have requests, each with its epoch.

    A restarted router has no request until its client sends it again, in a later epoch. An update that began before
    then would find nothing to wait for, and the answer would have to be aborted.
    """

    def __init__(self, saved: dict[str, int], save: Callable[[dict[str, int]], None]) -> None:
        """`saved` is what an earlier incarnation of the router last gave to `save`."""
        self._epochs = dict(saved)
        self._save = save
        self._awaited = dict(saved)
        self._all_back = asyncio.Event()

    def add(self, client_id: str, epoch: int) -> None:
        """Note that a client has sent requests. Only its first after an idle time costs a write."""
        if self._epochs.get(client_id) != epoch:
            self._epochs[client_id] = epoch
            self._save(self._epochs)

        # An awaited client that is still in the same epoch has not yet noticed the restart.
        if client_id in self._awaited and epoch > self._awaited[client_id]:
            del self._awaited[client_id]
            if not self._awaited:
                self._all_back.set()

    def keep_only(self, client_ids: Collection[str]) -> None:
        """Drop the other clients, unless they are still awaited."""
        kept = {}
        for client_id, epoch in self._epochs.items():
            if client_id in client_ids or client_id in self._awaited:
                kept[client_id] = epoch
        if kept != self._epochs:
            self._epochs = kept
            self._save(kept)

    async def await_return(self, seconds: float) -> None:
        """Wait up to this long for the clients from before the restart to send their requests again."""
        if self._awaited:
            await wait_for_event(self._all_back, seconds)
        self._awaited.clear()
