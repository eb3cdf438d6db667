"""The router's replicas: starting them, adding and removing some, and finding them again after a restart."""

import asyncio
import dataclasses
from dataclasses import dataclass
from typing import Any

from rayspec.actors.replica.coordinator import Coordinator
from rayspec.actors.replica.messages import Loaded
from rayspec.actors.replica.status import Status
from rayspec.actors.router.actor_supervisor import ActorSupervisor
from rayspec.actors.router.draft_pool import DraftPool, SavedPoolActor
from rayspec.actors.router.messages import AddedReplica
from rayspec.actors.router.replica_supervisor import ReplicaSupervisor
from rayspec.actors.router.state import RouterState
from rayspec.cluster.calls import remote
from rayspec.cluster.placement_groups import find_detached_actors
from rayspec.cluster.tasks import Tasks
from rayspec.errors import ConfigError

# A restarted router waits this long for its replicas, so that requests can go back to the replicas that had them.
_ADOPTION_SECONDS = 2.0


@dataclass(slots=True, frozen=True)
class SavedReplica:
    id: int
    prefill_only: bool
    num_restarts: int
    # A replica that was not loaded has no name here, and is started anew.
    coordinator_name: str | None


@dataclass(slots=True, frozen=True)
class SavedReplicaSet:
    """What a restarted router needs in order to find its actors again."""

    next_id: int
    replicas: list[SavedReplica]
    pool_actors: list[SavedPoolActor]


class ReplicaSet:
    def __init__(self, router: RouterState, tasks: Tasks) -> None:
        self.supervisors: dict[int, ReplicaSupervisor] = {}
        self.pool = DraftPool(router, tasks, self.supervisors)
        self._router = router
        self._tasks = tasks
        # A replica that is being added has no entry here until it has started.
        self._supervision: dict[int, asyncio.Task[None]] = {}
        self._next_id = 0

    @property
    def up(self) -> list[ReplicaSupervisor]:
        return [replica for replica in self.supervisors.values() if replica.is_up]

    @property
    def decoding(self) -> list[ReplicaSupervisor]:
        """The decode replicas that are being kept alive, whether or not they are up."""
        return [replica for replica in self._supervised if not replica.prefill_only]

    @property
    def all_supervisors(self) -> list[ActorSupervisor[Any]]:
        """The supervisors of the replicas and of the pool's actors."""
        return [*self.supervisors.values(), *self.pool.supervisors]

    # Starting and stopping

    async def place(self) -> None:
        """Start every worker, and estimate the size of the KV caches."""
        config = self._router.config
        for _ in range(config.prefill_replicas):
            self._new_replica(prefill_only=True)
        for _ in range(config.replicas):
            self._new_replica(prefill_only=False)

        replicas = self.supervisors.values()
        await asyncio.gather(*[replica.start_workers() for replica in replicas])
        estimates = await asyncio.gather(*[replica.estimate_blocks() for replica in replicas])
        self._router.num_blocks = min(estimates)
        # The pool's actors are placed last, so that none of them takes a device on a node that a replica needs whole.
        await self.pool.start_actors(config.replicas)

    async def load(self) -> Loaded:
        """Load the models everywhere, and begin to supervise."""
        replicas = list(self.supervisors.values())
        reports, pool_warnings = await asyncio.gather(self._load_replicas(), self.pool.load())
        await asyncio.gather(*[replica.send_pool_actor() for replica in replicas])

        # The last replica decodes, so it has the draft model unless the pool does.
        decoder = replicas[-1]
        call = remote(decoder.coordinator, Coordinator.manifests)
        manifests = await decoder.await_call(call, self._router.config.timeouts.job)
        manifests |= await self.pool.manifests()
        self._supervise_all()

        warnings: list[str] = []
        for report in reports:
            warnings += report.warnings
        warnings += pool_warnings
        return dataclasses.replace(reports[-1], warnings=tuple(dict.fromkeys(warnings)), manifests=manifests)

    def kill(self) -> None:
        for replica in self.supervisors.values():
            replica.kill()
        self.pool.kill()

    # Scaling

    async def add(self) -> AddedReplica:
        """Start one more replica, and return once it serves."""
        if self._router.committed.asleep:
            raise ConfigError("The engine is asleep. Wake it before you add a replica.")
        replica = self._new_replica(prefill_only=False)
        self.pool.assign()
        try:
            loaded = await replica.build()
        except BaseException:
            self.supervisors.pop(replica.id, None)
            raise
        self._grow_by(replica)
        return AddedReplica(replica.id, loaded.warnings)

    def remove(self, replica_id: int | None) -> int:
        """Stop a replica that is not the last to decode, and return its id. With no id, the most dispensable goes."""
        if replica_id is None:
            replica = self._most_dispensable()
        else:
            replica = self.supervisors.get(replica_id)

        if replica is None or replica.id not in self._supervision:
            ids = [supervised.id for supervised in self._supervised]
            raise ConfigError(f"There is no replica {replica_id!r} to remove. The ids are {ids}.")
        if self.decoding == [replica]:
            raise ConfigError("This is the last replica that decodes. Add another first, or close the engine.")
        self._shrink_by(replica)
        return replica.id

    def scale(self, step: int) -> None:
        """Start a replica in the background if `step` is 1, or stop one if it is -1."""
        if step > 0:
            self._grow_by(self._new_replica(prefill_only=False))
        elif step < 0:
            replica = self._most_dispensable()
            if replica:
                self._shrink_by(replica)

    # Status

    async def status(self) -> Status:
        """Ask every replica for its load, and sum those up."""
        router = self._router
        replicas = list(self.supervisors.values())
        loads = await asyncio.gather(*[replica.report_load() for replica in replicas])

        totals = router.retired_totals.copy()
        for replica in self.supervisors.values():
            totals.add(replica.totals)

        halt = None
        if router.committed.asleep:
            halt = "asleep"
        elif router.is_paused:
            halt = "paused"

        num_running = sum(load.running for load in loads)
        num_paused = sum(load.paused for load in loads)
        num_replicas = max(1, len(loads))
        return Status(
            replicas=[replica.info() for replica in replicas],
            running=num_running,
            paused=num_paused,
            waiting=max(0, router.dispatcher.num_undeferred - num_running - num_paused),
            target_cache_usage=sum(load.target_cache_usage for load in loads) / num_replicas,
            draft_cache_usage=sum(load.draft_cache_usage for load in loads) / num_replicas,
            swap_bytes=sum(load.swap_bytes for load in loads),
            predicted_work=router.dispatcher.work,
            replays=router.dispatcher.num_replays,
            totals=totals,
            drafting_off=[load.drafting_off for load in loads if load.drafting_off],
            drafters_down=self.pool.num_down,
            weights_version=router.committed.versions["target"],
            halt=halt,
        )

    # Restarts of the router

    def snapshot(self) -> SavedReplicaSet:
        replicas = [
            SavedReplica(replica.id, replica.prefill_only, replica.num_restarts, replica.name_if_loaded)
            for replica in self._supervised
        ]
        return SavedReplicaSet(self._next_id, replicas, self.pool.snapshot())

    async def restore(self, saved: SavedReplicaSet) -> None:
        """Take over the actors of an earlier incarnation of the router, and rebuild those that were lost."""
        names = [replica.coordinator_name for replica in saved.replicas]
        names += [actor.name for actor in saved.pool_actors]
        living = find_detached_actors([name for name in names if name])

        self._next_id = saved.next_id
        self.pool.restore(saved.pool_actors, living)
        for saved_replica in saved.replicas:
            replica = ReplicaSupervisor(self._router, saved_replica.id, saved_replica.prefill_only)
            replica.num_restarts = saved_replica.num_restarts
            if saved_replica.coordinator_name in living:
                replica.take_over(living[saved_replica.coordinator_name])
            else:
                replica.error = "It was down when the router was restarted."
            self.supervisors[replica.id] = replica
        self._supervise_all()

        def are_all_adopted() -> bool:
            return all(replica.is_up for replica in self.supervisors.values() if replica.is_loaded)

        await self._router.progress.wait_until(are_all_adopted, _ADOPTION_SECONDS)

    @property
    def _supervised(self) -> list[ReplicaSupervisor]:
        return [replica for replica in self.supervisors.values() if replica.id in self._supervision]

    def _new_replica(self, prefill_only: bool) -> ReplicaSupervisor:
        replica = ReplicaSupervisor(self._router, self._next_id, prefill_only)
        self.supervisors[replica.id] = replica
        self._next_id += 1
        return replica

    async def _load_replicas(self) -> list[Loaded]:
        """Load every replica, and then give each the smallest cache that any of them has room for."""
        replicas = self.supervisors.values()
        fitting_blocks = await asyncio.gather(*[replica.load() for replica in replicas])
        self._router.num_blocks = min(fitting_blocks)
        return await asyncio.gather(*[replica.warm_up() for replica in replicas])

    def _most_dispensable(self) -> ReplicaSupervisor | None:
        """Return a decode replica that is down, or else the least busy one. Among equals it is the newest."""

        def importance(replica: ReplicaSupervisor) -> tuple[bool, float, int]:
            work = 0.0
            if replica.is_up:
                work = self._router.dispatcher.replicas[replica.id].work
            return replica.is_up, work, -replica.id

        return min(self.decoding, key=importance, default=None)

    def _grow_by(self, replica: ReplicaSupervisor) -> None:
        """Keep one more decode replica alive. The first one brings back the prefill replicas."""
        is_first = not self.decoding
        self._supervise(replica)
        if is_first:
            for _ in range(self._router.config.prefill_replicas):
                self._supervise(self._new_replica(prefill_only=True))
        self.pool.resize(len(self.decoding))

    def _shrink_by(self, replica: ReplicaSupervisor) -> None:
        """Stop a replica. The last one that decodes takes the prefill replicas with it."""
        leaving = [replica]
        if self.decoding == [replica]:
            leaving = self._supervised
        for supervisor in leaving:
            self._supervision.pop(supervisor.id).cancel()
            del self.supervisors[supervisor.id]
            supervisor.kill()
        self.pool.resize(len(self.decoding))

    def _supervise_all(self) -> None:
        for replica in self.supervisors.values():
            self._supervise(replica)
        self.pool.supervise()

    def _supervise(self, replica: ReplicaSupervisor) -> None:
        self._supervision[replica.id] = self._tasks.spawn(replica.supervise())
