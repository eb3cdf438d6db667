"""The draft actors that an engine's replicas share, and which replica uses which.

An engine without a pool has an empty `DraftPool`, so the rest of the router need not ask whether there is one.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayspec.actors.router.pool_supervisor import PoolSupervisor
from rayspec.actors.router.replica_supervisor import ReplicaSupervisor
from rayspec.actors.router.state import RouterState
from rayspec.actors.worker.pool_actor import PoolActor
from rayspec.cluster.calls import Call, remote
from rayspec.cluster.placement_groups import DetachedActor
from rayspec.cluster.tasks import Tasks
from rayspec.models.specs.manifest import TensorManifest
from rayspec.models.specs.plan import ModelPlan
from rayspec.router.draft_pool import assign_drafters


@dataclass(slots=True, frozen=True)
class SavedPoolActor:
    """What a restarted router needs to know of one actor of the pool."""

    # An actor that was not loaded has no name here, and is started anew.
    name: str | None
    replica_ids: list[int]


class DraftPool:
    def __init__(self, router: RouterState, tasks: Tasks, replicas: Mapping[int, ReplicaSupervisor]) -> None:
        """`replicas` are the engine's replicas by their ids. The pool reads that mapping, which its owner changes."""
        self.supervisors: list[PoolSupervisor] = []
        self._router = router
        self._tasks = tasks
        self._replicas = replicas
        self._max_actors = router.wanted.topology.pool
        self._supervision: dict[PoolSupervisor, asyncio.Task[None]] = {}

    @property
    def num_down(self) -> int:
        """The number of actors that have failed, and are not back yet."""
        return len([supervisor for supervisor in self.supervisors if supervisor.error])

    async def start_actors(self, num_replicas: int) -> None:
        for _ in range(min(self._max_actors, num_replicas)):
            self._add_supervisor()
        await asyncio.gather(*[supervisor.start_actor() for supervisor in self.supervisors])

    async def load(self) -> list[str]:
        """Load the draft model into every actor, and return the warnings."""
        warnings = []
        for actor_warnings in await asyncio.gather(*[supervisor.load() for supervisor in self.supervisors]):
            warnings += actor_warnings
        return warnings

    async def manifests(self) -> dict[str, TensorManifest]:
        if not self.supervisors:
            return {}
        return {"draft": await self.supervisors[0].manifest()}

    def check_model(self, plan: ModelPlan) -> list[Call[None]]:
        """Ask each loaded actor whether it could load this draft model, and return the calls."""
        calls = []
        for supervisor in self.supervisors:
            if supervisor.is_loaded:
                calls.append(remote(supervisor.handle, PoolActor.check_model, self._router.store, "drafter", plan))
        return calls

    def supervise(self) -> None:
        """Keep every actor alive from now on."""
        for supervisor in self.supervisors:
            if supervisor not in self._supervision:
                self._supervision[supervisor] = self._tasks.spawn(supervisor.supervise())
        self.assign()

    def resize(self, num_replicas: int) -> None:
        """Start or end actors, so that there are no more of them than replicas that use them."""
        num_actors = min(self._max_actors, num_replicas)
        while len(self.supervisors) < num_actors:
            self._add_supervisor()
        while len(self.supervisors) > num_actors:
            least_used = min(self.supervisors, key=self._num_replicas_of)
            self.supervisors.remove(least_used)
            self._supervision.pop(least_used).cancel()
            least_used.kill()
        self.supervise()

    def assign(self) -> None:
        """Share the decode replicas among the actors that are up, and tell each replica whose actor has changed."""
        replicas = [replica for replica in self._replicas.values() if not replica.prefill_only]
        previous: dict[int, int] = {}
        loaded_indices = []
        for index, supervisor in enumerate(self.supervisors):
            previous |= dict.fromkeys(supervisor.replica_ids, index)
            if supervisor.is_loaded:
                loaded_indices.append(index)
        index_of_replica = assign_drafters([replica.id for replica in replicas], loaded_indices, previous)

        for supervisor in self.supervisors:
            supervisor.replica_ids = []
        for replica in replicas:
            actor = None
            if replica.id in index_of_replica:
                supervisor = self.supervisors[index_of_replica[replica.id]]
                supervisor.replica_ids.append(replica.id)
                actor = supervisor.handle
            if actor != replica.pool_actor:
                replica.pool_actor = actor
                self._tasks.spawn(replica.send_pool_actor())
        self._router.progress.notify()
        self._router.save()

    def kill(self) -> None:
        for supervisor in self.supervisors:
            supervisor.kill()

    def snapshot(self) -> list[SavedPoolActor]:
        return [SavedPoolActor(supervisor.name_if_loaded, supervisor.replica_ids) for supervisor in self.supervisors]

    def restore(self, saved_actors: list[SavedPoolActor], living: Mapping[str, DetachedActor[Any]]) -> None:
        """Take over the actors of an earlier incarnation of the router. `living` has those that were found."""
        for saved in saved_actors:
            supervisor = self._add_supervisor()
            supervisor.replica_ids = saved.replica_ids
            if saved.name and saved.name in living:
                supervisor.take_over(living[saved.name])

    def _add_supervisor(self) -> PoolSupervisor:
        supervisor = PoolSupervisor(self._router, on_change=self.assign)
        self.supervisors.append(supervisor)
        return supervisor

    def _num_replicas_of(self, supervisor: PoolSupervisor) -> int:
        return len(self._replicas.keys() & supervisor.replica_ids)
