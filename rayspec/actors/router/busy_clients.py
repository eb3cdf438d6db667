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
        """`saved` is what an earlier run of the router last gave to `save`."""
        self._epochs, self._save = dict(saved), save
        self._awaited = dict(saved)
        self._all_back = asyncio.Event()

    def add(self, client: str, epoch: int) -> None:
        """Note that a client has sent requests. Only its first after an idle time costs a write."""
        if self._epochs.get(client) != epoch:
            self._epochs[client] = epoch
            self._save(self._epochs)
        if epoch > self._awaited.get(client, epoch):  # in the same epoch, it has not yet noticed the restart
            del self._awaited[client]
            if not self._awaited:
                self._all_back.set()

    def keep_only(self, clients: Collection[str]) -> None:
        """Drop the other clients, unless they are still awaited."""
        kept = {each: epoch for each, epoch in self._epochs.items() if each in clients or each in self._awaited}
        if kept != self._epochs:
            self._epochs = kept
            self._save(kept)

    async def await_return(self, seconds: float) -> None:
        """Wait until the earlier run's clients have sent their requests again, or give up on them after this long."""
        if self._awaited:
            await wait_for_event(self._all_back, seconds)
        self._awaited.clear()
