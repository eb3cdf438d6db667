"""Pauses an engine, and changes the models and adapters that its replicas have loaded, inside the router.

A change makes a new `ModelState`, and each supervisor brings its replica to that state. The change is committed once
one replica has loaded it, and no replica that is up has anything else. Until then no request runs on the new state,
and a restarted router would go back to the one before.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from rayspec.actors.router.actor_supervisor import ActorSupervisor
from rayspec.actors.router.load_checks import require_loadable
from rayspec.actors.router.messages import AdapterUpdate, WeightUpdate
from rayspec.actors.router.replica_set import ReplicaSet
from rayspec.actors.router.state import RouterState
from rayspec.actors.router.weight_versions import WeightVersions
from rayspec.cluster.calls import Result, logging_failure
from rayspec.errors import EngineError
from rayspec.planning.model_state import ModelState
from rayspec.planning.reward import drafter_decides_tokens

logger = logging.getLogger("rayspec")

# Each replica has two attempts to load a change: one in place, and one after it has been rebuilt.
_LOAD_ATTEMPTS = 2


class UpdateManager:
    """Carries out the calls of the clients' `Controls`."""

    def __init__(self, router: RouterState, replicas: ReplicaSet, versions: WeightVersions) -> None:
        self._router = router
        self._replicas = replicas
        self._versions = versions
        self._dispatcher = router.dispatcher
        self._timeouts = router.config.timeouts

        self._change_lock = asyncio.Lock()
        self._unfinished_changes: set[asyncio.Task[Any]] = set()
        # While a change loads or frees models, this is the state that it leads to.
        self._reloading_to: ModelState | None = None
        self._has_warned_of_pause = False

    @property
    def refuses_requests(self) -> bool:
        """Whether the engine sleeps or is about to. If it is paused too, new requests wait instead."""
        if self._router.is_paused:
            return False
        is_falling_asleep = self._reloading_to is not None and self._reloading_to.asleep
        return self._router.committed.asleep or is_falling_asleep

    @property
    def can_free_adapters(self) -> bool:
        """Whether an adapter has lost its name and its last request, and no other change is under way."""
        return not self._unfinished_changes and self._has_unused_adapters()

    async def pause(self, mode: str) -> None:
        """Make new requests wait. The present requests finish ("wait"), end ("abort"), or wait too ("keep")."""
        if mode == "wait":
            # This waits for its turn, since requests that a drafter's update has taken back would pass for finished.
            await self._in_turn(self._pause_after_draining())
            return

        if mode == "keep":
            self._dispatcher.pause_all()
        else:
            for request_id in list(self._dispatcher.requests):
                self._dispatcher.abort(request_id)
        self._router.is_paused = True
        self._router.keeps_answers = mode == "keep"
        self.update_admission()

    def resume(self) -> None:
        self._router.is_paused = False
        self._router.keeps_answers = False
        self.update_admission()

    async def set_asleep(self, asleep: bool) -> None:
        def edit(models: ModelState) -> ModelState:
            return dataclasses.replace(models, asleep=asleep)

        await self._in_turn(self._change(edit, finishes_requests=asleep))

    async def update_weights(self, update: WeightUpdate) -> int:
        """Load new weights, and return their version."""
        changes_answers = update.model == "target" or drafter_decides_tokens(self._router.config)

        def edit(models: ModelState) -> ModelState:
            return models.updated(update.model, update.files, update.is_whole, update.version)

        async def change() -> int:
            await self._change(edit, update.change_id, update.files, finishes_requests=changes_answers)
            return self._router.committed.versions[update.model]

        return await self._in_turn(change())

    async def update_adapter(self, update: AdapterUpdate) -> None:
        """Add, replace or remove an adapter, and then free the adapters that are unused."""

        def edit(models: ModelState) -> ModelState:
            if update.file:
                return models.with_adapter(update.name, update.file)
            return models.without_name(update.name)

        async def change() -> None:
            new_files = [update.file] if update.file else []
            await self._change(edit, update.change_id, new_files)
            await self._free_unused_adapters()

        await self._in_turn(change())

    async def free_adapters(self) -> None:
        """Free the adapters that have neither a name nor a request. After a failure they stay until the next try."""
        with logging_failure("The adapters that are no longer used could not be freed.", logging.WARNING):
            await self._in_turn(self._free_unused_adapters())

    def update_admission(self) -> None:
        """Pause or resume the admission of requests, as the engine's state now asks, and save that state."""
        router = self._router
        if router.is_paused or router.committed.asleep or self._reloading_to:
            self._dispatcher.pause_admission()
        else:
            self._dispatcher.resume()
            self._has_warned_of_pause = False
        router.flush()
        router.save()

    def expire_requests(self) -> None:
        """End the requests that have been paused for too long, and warn once of a pause that may be forgotten."""
        now = time.monotonic()
        seconds_paused = {request_id: now - request.since for request_id, request in self._dispatcher.paused.items()}

        is_long_pause = max(seconds_paused.values(), default=0) > self._timeouts.stall and not self._reloading_to
        if is_long_pause and not self._has_warned_of_pause:
            logger.warning("%d requests wait for the engine's resume() or wake().", len(seconds_paused))
            self._has_warned_of_pause = True

        limit = self._timeouts.pause
        for request_id, seconds in seconds_paused.items():
            if seconds > limit:
                error = f"The engine has been paused for {limit:g} s. Resume it, or raise timeouts.pause."
                self._dispatcher.abort(request_id, error)

    async def _in_turn(self, change: Coroutine[Any, Any, Result]) -> Result:
        """Make one change at a time, and make it to its end even if its caller hangs up."""

        async def run() -> Result:
            async with self._change_lock:
                return await change

        task = asyncio.create_task(run())
        self._unfinished_changes.add(task)
        task.add_done_callback(self._unfinished_changes.discard)
        return await asyncio.shield(task)

    async def _pause_after_draining(self) -> None:
        router = self._router
        was_paused = router.is_paused
        router.is_paused = True
        self.update_admission()
        try:
            await self._drain()
        except EngineError:
            if not was_paused:
                router.is_paused = False
            raise
        finally:
            self.update_admission()

    def _has_unused_adapters(self) -> bool:
        models = self._router.committed
        if set(models.adapters) == set(models.names.values()):
            return False  # Every adapter has a name, so the requests need not be searched.
        return self._without_unused_adapters(models).adapters != models.adapters

    def _without_unused_adapters(self, models: ModelState) -> ModelState:
        digests_in_use = {request.source.adapter_digest for request in self._dispatcher.requests.values()}
        return models.without_unused(digests_in_use)

    async def _free_unused_adapters(self) -> None:
        if self._has_unused_adapters():
            await self._change(self._without_unused_adapters)

    async def _change(
        self,
        edit: Callable[[ModelState], ModelState],
        change_id: str | None = None,
        new_files: Sequence[str] = (),
        finishes_requests: bool = False,
    ) -> None:
        """Commit the state that `edit` makes of the present one, and delete the files that are then unused.

        `new_files` are the files that the caller has just stored. If models must be loaded or freed, new requests
        wait. The running requests then finish first if `finishes_requests`, and otherwise they wait too.
        """
        router = self._router
        before = router.committed
        version_before = self._versions.committed
        try:
            if change_id in router.change_log.change_ids:
                return
            wanted = edit(before)

            if wanted.topology != before.topology or wanted.asleep != before.asleep:
                self._reloading_to = wanted
                self.update_admission()
                if not finishes_requests:
                    self._dispatcher.pause_all()
                    router.flush()
                await self._drain()
            await require_loadable(router, self._replicas, wanted)

            keeps_answers = router.keeps_answers  # A `resume` during the loading must not undo this.
            await self._commit_or_roll_back(before, wanted)
            if change_id:
                router.change_log.change_ids.append(change_id)
            if self._versions.committed != version_before:
                router.change_log.note_update(version_before, keeps_answers)
        finally:
            self._reloading_to = None
            self.update_admission()
            unused_files = {*before.files, *new_files} - router.committed.files
            # Deleting 4 GB takes about a second, so it is done on a thread.
            asyncio.get_running_loop().run_in_executor(None, router.store.delete, unused_files)

    async def _drain(self) -> None:
        """Wait until every request has finished or is paused."""
        dispatcher = self._dispatcher
        seconds = self._timeouts.pause
        await self._router.progress.wait_until(
            lambda: not (dispatcher.num_unpaused and dispatcher.is_admission_paused), seconds
        )

        if not dispatcher.num_unpaused:
            return
        if not dispatcher.is_admission_paused:
            raise EngineError("The engine was resumed before its requests had finished. Pause it again.")
        raise EngineError(
            f"{dispatcher.num_unpaused} requests have not finished in {seconds:g} s, and nothing was changed. "
            'Call pause("keep") or pause("abort") first, or raise timeouts.pause.'
        )

    async def _commit_or_roll_back(self, before: ModelState, wanted: ModelState) -> None:
        """Bring the replicas to `wanted` and commit it, or else bring them back to `before` and raise."""
        router = self._router
        router.want(wanted)
        cause = await self._await_loading(has_new_drafter=wanted.topology.draft != before.topology.draft)
        if cause is None:
            router.committed = wanted
            return

        router.want(before)
        # The time limits of the supervisors' calls bound this wait.
        await router.progress.wait_until(lambda: all(replica.is_settled for replica in self._replicas.up))
        if before.asleep:
            outcome = "sleeps on"
        else:
            outcome = f"goes back to version {before.versions['target']}"
        raise EngineError(f"The change failed, and the engine {outcome}. {cause}")

    async def _await_loading(self, has_new_drafter: bool) -> str | None:
        """Wait until the wanted state can be committed, or return why it cannot."""
        earlier_failures = {supervisor: supervisor.num_failures for supervisor in self._replicas.all_supervisors}

        def can_commit() -> bool:
            are_all_settled = all(supervisor.is_settled for supervisor in self._replicas.all_supervisors)
            return are_all_settled and not self._groups_that_must_still_load(has_new_drafter)

        def is_out_of_attempts(supervisor: ActorSupervisor[Any]) -> bool:
            return supervisor.num_failures - earlier_failures.get(supervisor, 0) >= _LOAD_ATTEMPTS

        def failure_cause() -> str | None:
            for group in self._groups_that_must_still_load(has_new_drafter):
                if all(is_out_of_attempts(supervisor) for supervisor in group):
                    return group[0].error or "See Ray's logs."
            return None

        await self._router.progress.wait_until(lambda: can_commit() or failure_cause(), self._timeouts.load)
        if can_commit():
            return None
        return failure_cause() or "The replicas did not load in time. Raise timeouts.load."

    def _groups_that_must_still_load(self, has_new_drafter: bool) -> list[Sequence[ActorSupervisor[Any]]]:
        """Return the groups of actors of which one must load the wanted state before it is committed, and none has yet.

        The decode replicas are one group, and for a new drafter the pool's actors are another. An engine that is to
        sleep, or that has scaled to zero, waits for neither.
        """
        if self._router.wanted.asleep:
            return []
        groups: list[Sequence[ActorSupervisor[Any]]] = [self._replicas.decoding]
        if has_new_drafter:
            groups.append(self._replicas.pool.supervisors)
        return [group for group in groups if group and not any(supervisor.has_wanted_models for supervisor in group)]
