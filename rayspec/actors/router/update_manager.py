"""Pauses an engine and changes what its replicas hold, inside the router.

A change makes a new `ModelState`, and each supervisor brings its replica to that. It is committed once one replica
holds it and no other that is up holds anything else. Until then no request runs on it, and a restarted router would go
back to the one before.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from rayspec.actors.router.base_supervisor import BaseSupervisor
from rayspec.actors.router.change_log import CommittedVersion
from rayspec.actors.router.load_checks import require_loadable
from rayspec.actors.router.replica_set import ReplicaSet
from rayspec.actors.router.state import RouterState
from rayspec.cluster.calls import logging_failure
from rayspec.errors import EngineError, RequestError
from rayspec.models.hub.digests import fingerprint_of
from rayspec.planning.model_state import ModelState, unknown_adapter
from rayspec.protocol import EngineRequest, WeightVersion
from rayspec.router.dispatcher import Superseded, Versions

logger = logging.getLogger("rayspec")

_POLL_SECONDS = 0.01
_ATTEMPTS = 2  # of each replica: in place, and then rebuilt


def _stamp_of(version: CommittedVersion, adapter_digest: str) -> WeightVersion:
    fingerprint = version.fingerprint
    if adapter_digest:
        fingerprint = fingerprint_of(fingerprint, adapter_digest)
    return WeightVersion(version.number, fingerprint, adapter_digest)


class UpdateManager(Versions):
    """Carries out the calls of the clients' `Controls`, and tells the dispatcher which weights a request gets."""

    def __init__(self, shared: RouterState, replicas: ReplicaSet, front_end: tuple[object, ...]) -> None:
        """`front_end` is what decides tokens besides the replicas, for the fingerprint."""
        self._shared, self._replicas, self._dispatcher = shared, replicas, shared.dispatcher
        self._front_end = front_end
        self._fingerprint: tuple[dict[str, str] | None, str] = None, ""  # an identity, and its cached fingerprint
        self._turn = asyncio.Lock()
        self._running: set[asyncio.Task[Any]] = set()
        self._reloading: ModelState | None = None  # the aim of a running change that loads or frees models
        self._warned = False  # that requests are waiting for a resume or a wake

    @property
    def refuses_requests(self) -> bool:
        """Whether the engine sleeps or is about to. If it is paused too, new requests wait instead."""
        shared = self._shared
        return not shared.paused and (shared.committed.asleep or bool(self._reloading and self._reloading.asleep))

    @property
    def can_free_adapters(self) -> bool:
        """Whether an adapter has lost its name and its last request, and no other change is under way."""
        state = self._shared.committed
        if self._running or set(state.adapters) == set(state.names.values()):
            return False
        return self._without_unused_adapters(state).adapters != state.adapters

    def bind(self, request: EngineRequest, began_on: WeightVersion | None) -> None:
        """Look up a request's adapter. A call that has tokens keeps its adapter, even if the name has moved since."""
        state = self._shared.committed
        if began_on and not self._may_continue(began_on):
            raise Superseded("The weights were updated while its client was out of reach.")
        if request.lora is None:
            return
        if request.adapter_digest:
            number = state.number_of(request.adapter_digest)
            if number is None or number not in self._shared.wanted.adapters:
                raise Superseded("Its adapter was replaced or removed while its client was out of reach.")
        else:
            number = state.names.get(request.lora)
            if number is None:
                raise RequestError(f"lora: {unknown_adapter(request.lora, state.names)}")
        request.adapter = number
        request.adapter_digest = state.digest_of(number)

    def weight_version(self, request: EngineRequest) -> WeightVersion:
        return _stamp_of(self._version, request.adapter_digest)

    async def pause(self, mode: str) -> None:
        if mode == "wait":  # in turn, since requests that a drafter's update has taken back would pass for finished
            await self._in_turn(self._drain_and_pause())
            return
        if mode == "keep":
            self._dispatcher.hold_all()
        else:
            for request_id in list(self._dispatcher.requests):
                self._dispatcher.abort(request_id)
        self._shared.paused = True
        self._shared.keeps_answers = mode == "keep"
        self.settle()

    async def resume(self) -> None:
        self._shared.paused = False
        self._shared.keeps_answers = False
        self.settle()

    async def set_asleep(self, asleep: bool) -> None:
        await self._in_turn(self._change(lambda state: dataclasses.replace(state, asleep=asleep), drains=asleep))

    async def update(self, model: str, files: list[str], whole: bool, version: int | None, change_id: str) -> int:
        """Load new weights, and return their version. A call that is repeated with the same id changes nothing."""
        changes_answers = model == "target" or self._shared.config.reward.on

        def updated(state: ModelState) -> ModelState:
            return state.updated(model, files, whole, version)

        async def change() -> int:
            await self._change(updated, change_id, files, drains=changes_answers)
            return self._shared.committed.versions[model]

        return await self._in_turn(change())

    async def set_adapter(self, name: str, file: str | None, change_id: str) -> None:
        """Give the name to the adapter in this file, or with no file remove it. Then free the unused adapters."""

        async def change() -> None:
            if file:
                await self._change(lambda state: state.with_adapter(name, file), change_id, [file])
            else:
                await self._change(lambda state: state.without_name(name), change_id)
            await self._free_unused_adapters()

        await self._in_turn(change())

    async def free_adapters(self) -> None:
        """Free the adapters that have neither a name nor a request. After a failure they stay until the next try."""
        with logging_failure("The adapters that are no longer used could not be freed.", logging.WARNING):
            await self._in_turn(self._free_unused_adapters())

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

    async def _drain_and_pause(self) -> None:
        shared = self._shared
        was_paused, shared.paused = shared.paused, True
        self.settle()
        try:
            await self._drain()
        except EngineError:
            shared.paused &= was_paused
            raise
        finally:
            self.settle()

    @property
    def _version(self) -> CommittedVersion:
        """The committed weights."""
        state = self._shared.committed
        if self._fingerprint[0] != state.fingerprint_parts:
            self._fingerprint = dict(state.fingerprint_parts), fingerprint_of(state.fingerprint_parts, *self._front_end)
        return CommittedVersion(state.versions["target"], self._fingerprint[1])

    def _may_continue(self, began_on: WeightVersion) -> bool:
        """Whether an answer with this stamp may go on under the committed weights."""
        versions = [self._version, *self._shared.change_log.kept_versions]
        return any(_stamp_of(version, began_on.adapter_digest) == began_on for version in versions)

    def _without_unused_adapters(self, state: ModelState) -> ModelState:
        in_use = {each.source.adapter_digest for each in self._dispatcher.requests.values()}
        return state.without_unused(in_use)

    async def _free_unused_adapters(self) -> None:
        state = self._shared.committed
        if self._without_unused_adapters(state).adapters != state.adapters:
            await self._change(self._without_unused_adapters)

    async def _change(
        self,
        changed: Callable[[ModelState], ModelState],
        change_id: str | None = None,
        files: Sequence[str] = (),
        drains: bool = False,
    ) -> None:
        """Commit the state that `changed` makes of the present one, and delete the files that are then unused.

        `files` are those that the caller has just stored. If models must be loaded or freed, new requests are held.
        Running ones finish first if the change `drains`, and are otherwise taken back until it is over.
        """
        shared = self._shared
        before = shared.committed
        version_before = self._version
        try:
            if change_id in shared.change_log.change_ids:
                return
            wanted = changed(before)
            if (wanted.topology, wanted.asleep) != (before.topology, before.asleep):
                self._reloading = wanted
                self.settle()
                if not drains:
                    self._dispatcher.hold_all()
                    shared.flush()
                await self._drain()
            await require_loadable(shared, self._replicas, wanted)
            keeps_answers = shared.keeps_answers  # A `resume` during the loading must not undo this.
            await self._switch(before, wanted)
            if change_id:
                shared.change_log.change_ids.append(change_id)
            if self._version != version_before:
                shared.change_log.note_update(version_before, keeps_answers)
        finally:
            self._reloading = None
            self.settle()
            unused = {*before.files, *files} - shared.committed.files
            asyncio.get_running_loop().run_in_executor(None, shared.store.delete, unused)  # about a second for 4 GB

    async def _drain(self) -> None:
        """Wait until every request has finished or is held."""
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
            await asyncio.sleep(_POLL_SECONDS)

    async def _switch(self, before: ModelState, wanted: ModelState) -> None:
        """Bring the replicas to `wanted` and commit it, or else bring them back to `before` and raise."""
        shared = self._shared
        shared.want(wanted)
        cause = await self._await_loading(new_drafter=wanted.topology.draft != before.topology.draft)
        if cause is None:
            shared.committed = wanted
            return
        shared.want(before)
        while not all(each.is_settled for each in self._replicas.up):  # their calls' time limits bound this
            await asyncio.sleep(_POLL_SECONDS)
        outcome = "sleeps on" if before.asleep else f"goes back to version {before.versions['target']}"
        raise EngineError(f"The change failed, and the engine {outcome}. {cause}")

    async def _await_loading(self, new_drafter: bool) -> str | None:
        """Wait until the wanted state can be committed, or return why it cannot.

        Unless the engine is to sleep, a decode replica must have loaded it, and for a new drafter so must an actor of
        the pool. An engine that has scaled to zero has neither, and waits for none.
        """
        shared, replicas = self._shared, self._replicas
        earlier = {each: each.failures for each in replicas.all_supervisors}
        deadline = time.monotonic() + shared.config.timeouts.load
        while True:
            kinds: list[Sequence[BaseSupervisor]] = [replicas.decoding, replicas.pool if new_drafter else []]
            required = [] if shared.wanted.asleep else [kind for kind in kinds if kind]
            lacking = [kind for kind in required if not any(each.holds_wanted for each in kind)]
            if not lacking and all(each.is_settled for each in replicas.all_supervisors):
                return None
            for kind in lacking:
                if all(each.failures - earlier.get(each, 0) >= _ATTEMPTS for each in kind):
                    return kind[0].error or "See Ray's logs."
            if time.monotonic() > deadline:
                return "The replicas did not load in time. Raise timeouts.load."
            await asyncio.sleep(_POLL_SECONDS)
