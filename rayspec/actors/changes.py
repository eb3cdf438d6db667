"""Pauses an engine and changes what its replicas hold, inside the router.

A change names a new `Served`, and each supervisor brings its replica to that. It is committed once one replica holds
it and no other that is up holds anything else. Until then a restarted router would go back to the one before, and no
request runs on it.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from rayspec.actors.keeper import Keeper
from rayspec.actors.replica_set import ReplicaSet
from rayspec.actors.served import Served, unknown_adapter
from rayspec.actors.shared import Shared
from rayspec.errors import EngineError, RequestError
from rayspec.models.digests import fingerprint_of
from rayspec.protocol import EngineRequest, Stamp
from rayspec.router.dispatcher import Versions

logger = logging.getLogger("rayspec")

_LOOK_SECONDS = 0.01
_ATTEMPTS = 2  # of each replica: in place, and then rebuilt


class Changes(Versions):
    def __init__(self, shared: Shared, replicas: ReplicaSet, front_end: tuple[object, ...]) -> None:
        """`front_end` is what decides tokens besides the replicas, for the fingerprint."""
        self._shared, self._replicas, self._dispatcher = shared, replicas, shared.dispatcher
        self._front_end = front_end
        self._fingerprint: tuple[dict[str, str] | None, str] = None, ""  # of that identity
        self._turn = asyncio.Lock()
        self._running: set[asyncio.Task[Any]] = set()
        self._reloading = False
        self._warned = False  # of the requests that are held

    def bind(self, request: EngineRequest) -> None:
        """A request that has begun keeps its adapter, even if the name has gone to another."""
        served = self._shared.committed
        if request.lora is None:
            return
        number = served.number_of(request.adapter_digest) if request.output else served.names.get(request.lora)
        if number is None:
            gone = "This request's adapter was replaced or removed while the router restarted. Send it again."
            raise RequestError(f"lora: {gone if request.output else unknown_adapter(request.lora, served.names)}")
        request.adapter, request.adapter_digest = number, served.digest_of(number)

    def stamp(self, request: EngineRequest) -> Stamp:
        served, adapter = self._shared.committed, request.adapter_digest
        if self._fingerprint[0] != served.identity:
            self._fingerprint = dict(served.identity), fingerprint_of(served.identity, *self._front_end)
        base = self._fingerprint[1]
        return Stamp(served.versions["target"], fingerprint_of(base, adapter) if adapter else base, adapter)

    async def pause(self, mode: str) -> None:
        shared, dispatcher, was_paused = self._shared, self._dispatcher, self._shared.paused
        shared.paused = True
        self.settle()
        if mode == "keep":
            dispatcher.hold_all()
        for request_id in list(dispatcher.requests) if mode == "abort" else ():
            dispatcher.abort(request_id)
        shared.flush()
        try:
            await self._drain()
        except EngineError:
            shared.paused &= was_paused
            self.settle()
            raise

    async def resume(self) -> None:
        self._shared.paused = False
        self.settle()

    async def set_asleep(self, asleep: bool) -> None:
        await self._in_turn(self._change(lambda served: dataclasses.replace(served, asleep=asleep), drains=asleep))

    async def update(self, model: str, files: list[str], whole: bool, version: int | None, update: str) -> int:
        """Returns the version. A caller whose call was lost can make it again, with the same `update` id."""

        def updated(served: Served) -> Served:
            return served if served.update == update else served.updated(model, files, whole, version, update)

        async def change() -> int:
            await self._change(updated, files, drains=model == "target" or self._shared.config.reward.on)
            return self._shared.committed.versions[model]

        return await self._in_turn(change())

    async def set_adapter(self, name: str, file: str | None) -> None:
        """Give a name to the adapter in this file, or to none."""

        def named(served: Served) -> Served:
            return served.with_adapter(name, file) if file else served.without_name(name)

        async def change() -> None:
            await self._change(named, [file] if file else [])
            in_use = {each.source.adapter for each in self._dispatcher.requests.values()}
            if self._shared.committed.without_unused(in_use).adapters != self._shared.committed.adapters:
                await self._change(lambda served: served.without_unused(in_use))

        await self._in_turn(change())

    def settle(self) -> None:
        """Hold new requests or release them, as the engine's state now asks, and save that state."""
        shared = self._shared
        if shared.paused or shared.committed.asleep or self._reloading:
            self._dispatcher.holds = True
        else:
            self._dispatcher.release()
            self._warned = False
        shared.flush()
        shared.save()

    def expire(self) -> None:
        """End the requests that have been held for too long."""
        timeouts, now = self._shared.config.timeouts, time.monotonic()
        waits = {request_id: now - each.since for request_id, each in self._dispatcher.held.items()}
        if not (self._warned or self._reloading) and max(waits.values(), default=0) > timeouts.stall:
            logger.warning("%d requests wait for the engine's resume() or wake().", len(waits))
            self._warned = True
        for request_id in (request_id for request_id, seconds in waits.items() if seconds > timeouts.pause):
            error = f"The engine has been paused for {timeouts.pause:g} s. Resume it, or raise timeouts.pause."
            self._dispatcher.abort(request_id, error)

    async def _in_turn(self, change: Coroutine[Any, Any, Any]) -> Any:
        """Make one change at a time, to its end even if its caller hangs up."""

        async def run() -> Any:
            async with self._turn:
                return await change

        self._running.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)

    async def _change(
        self, changed: Callable[[Served], Served], files: list[str] | None = None, drains: bool = False
    ) -> None:
        """`files` are new in the store. While models load, requests wait: in mid-answer, unless it `drains`."""
        shared, before = self._shared, self._shared.committed
        try:
            wanted = changed(before)
            self._reloading = (wanted.topology, wanted.asleep) != (before.topology, before.asleep)
            if self._reloading:
                self.settle()
                if not drains:
                    self._dispatcher.hold_all()
                    shared.flush()
                await self._drain()
            await self._switch(before, wanted)
        finally:
            self._reloading = False
            self.settle()
            unused = {*before.files, *(files or ())} - shared.committed.files
            asyncio.get_running_loop().run_in_executor(None, shared.store.delete, unused)  # about a second for 4 GB

    async def _drain(self) -> None:
        dispatcher, seconds = self._dispatcher, self._shared.config.timeouts.pause
        deadline = time.monotonic() + seconds
        while running := dispatcher.num_unheld:
            if not dispatcher.holds:
                raise EngineError("The engine was resumed before its requests had finished. Pause it again.")
            if time.monotonic() > deadline:
                raise EngineError(
                    f"{running} requests have not finished in {seconds:g} s, and nothing was changed. "
                    'Call pause("keep") or pause("abort") first, or raise timeouts.pause.'
                )
            await asyncio.sleep(_LOOK_SECONDS)

    async def _switch(self, before: Served, wanted: Served) -> None:
        """Bring the replicas to `wanted` and commit it, or else back to `before`."""
        shared, replicas = self._shared, self._replicas
        failures = {each: each.failures for each in replicas.keepers}
        deadline = time.monotonic() + shared.config.timeouts.load
        new_drafter = wanted.topology.draft != before.topology.draft
        shared.want(wanted)
        while True:
            kinds: list[Sequence[Keeper]] = [] if wanted.asleep else [replicas.decoding, replicas.pool * new_drafter]
            lacking = [kind for kind in kinds if kind and not any(each.holds_wanted for each in kind)]
            if not lacking and all(each.is_settled for each in replicas.keepers):
                shared.committed = wanted
                return
            hopeless = [k for k in lacking if all(e.failures >= failures.get(e, 0) + _ATTEMPTS for e in k)]
            if hopeless or time.monotonic() > deadline:
                break
            await asyncio.sleep(_LOOK_SECONDS)
        cause = hopeless[0][0].error if hopeless else "The replicas did not load in time. Raise timeouts.load."
        shared.want(before)
        while not all(each.is_settled for each in replicas.up):  # their calls' time limits bound this
            await asyncio.sleep(_LOOK_SECONDS)
        state = "sleeps on" if before.asleep else f"goes on with version {before.versions['target']}"
        raise EngineError(f"The change failed, and the engine {state}. {cause}")
