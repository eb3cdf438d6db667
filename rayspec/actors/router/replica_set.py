"""The router's replicas and its draft pool: which there are, and finding them again after a restart."""

import asyncio
import dataclasses
from dataclasses import dataclass

from rayspec.actors.replica.model_loader import Loaded
from rayspec.actors.router.base_supervisor import BaseSupervisor
from rayspec.actors.router.change_log import ChangeLog
from rayspec.actors.router.pool_supervisor import PoolSupervisor
from rayspec.actors.router.replica_supervisor import Supervisor
from rayspec.actors.router.state import RouterState, new_recording
from rayspec.cluster.placement_groups import find_lasting_actors
from rayspec.cluster.tasks import Tasks
from rayspec.errors import ConfigError
from rayspec.models.specs.manifest import TensorManifest
from rayspec.planning.model_state import ModelState
from rayspec.router.draft_pool import assign_drafters
from rayspec.scheduler.totals import Totals

ENGINE_TRACE = "engine"  # the recording that lasts as long as the engine

_ADOPTION_SECONDS = 2.0


@dataclass(slots=True, frozen=True)
class Snapshot:
    """What a restarted router needs of its replicas. An actor that is not up has no name here."""

    blocks: int
    state: ModelState
    paused: bool
    keeps_answers: bool
    change_log: ChangeLog
    traced: bool
    retired: Totals
    replays: int
    next_id: int
    replicas: dict[int, tuple[bool, int, str | None]]  # by id: whether it only prefills, its restarts and its name
    pool: list[tuple[str | None, list[int]]]  # each draft actor's name, and the replicas that it serves


class ReplicaSet:
    def __init__(self, shared: RouterState, tasks: Tasks) -> None:
        self.supervisors: dict[int, Supervisor] = {}
        self.pool: list[PoolSupervisor] = []
        self._shared, self._tasks, self._pool_size = shared, tasks, shared.wanted.topology.pool
        self._supervision: dict[BaseSupervisor, asyncio.Task[None]] = {}
        self._next_id = 0

    @property
    def up(self) -> list[Supervisor]:
        return [each for each in self.supervisors.values() if each.up]

    @property
    def decoding(self) -> list[Supervisor]:
        return [each for each in self.supervisors.values() if not each.prefill_only and each in self._supervision]

    @property
    def all_supervisors(self) -> list[BaseSupervisor]:
        return [*self.supervisors.values(), *self.pool]

    async def place(self) -> None:
        config = self._shared.config
        supervisors = [self._new(n < config.prefill_replicas) for n in range(config.prefill_replicas + config.replicas)]
        self.pool = [self._new_drafter() for _ in range(min(self._pool_size, config.replicas))]
        self._shared.blocks = min(await asyncio.gather(*(each.place() for each in supervisors)))
        await asyncio.gather(*(each.place() for each in self.pool))  # last, so that none splits a replica's node

    async def load(self) -> Loaded:
        async def load_replicas() -> list[Loaded]:
            self._shared.blocks = min(await asyncio.gather(*(each.load() for each in self.supervisors.values())))
            return await asyncio.gather(*(each.warm_up() for each in self.supervisors.values()))

        loaded, drafters = await asyncio.gather(load_replicas(), asyncio.gather(*(each.load() for each in self.pool)))
        await asyncio.gather(*(each.name_drafter() for each in self.supervisors.values()))
        manifests: dict[str, TensorManifest] = await [*self.supervisors.values()][-1].call(
            "manifests", seconds=self._shared.config.timeouts.job
        )
        manifests |= {"draft": await self.pool[0].manifest()} if self.pool else {}
        self._supervise_all()
        warnings = [warning for some in (*(each.warnings for each in loaded), *drafters) for warning in some]
        return dataclasses.replace(loaded[-1], warnings=tuple(dict.fromkeys(warnings)), manifests=manifests)

    async def add(self) -> tuple[int, tuple[str, ...]]:
        """Start one more replica. Returns its id and its warnings, once it serves."""
        if self._shared.committed.asleep:
            raise ConfigError("The engine is asleep. Wake it before you add a replica.")
        supervisor = self._new(prefill_only=False)
        self._assign_drafters()
        try:
            loaded = await supervisor.build()
        except BaseException:
            self.supervisors.pop(supervisor.id, None)
            raise
        self._grow_by(supervisor)
        return supervisor.id, loaded.warnings

    def remove(self, replica_id: int | None) -> int:
        """Stop a replica that is not the last to decode. With no id, the most dispensable goes."""
        supervisor = self._most_dispensable() if replica_id is None else self.supervisors.get(replica_id)
        if supervisor is None or supervisor not in self._supervision:
            ids = [each.id for each in self.supervisors.values() if each in self._supervision]
            raise ConfigError(f"There is no replica {replica_id!r} to remove. The ids are {ids}.")
        if self.decoding == [supervisor]:
            raise ConfigError("This is the last replica that decodes. Add another first, or close the engine.")
        self._shrink_by(supervisor)
        return supervisor.id

    def scale(self, step: int) -> None:
        """Start a replica in the background if `step` is 1, or stop one if it is -1."""
        if step > 0:
            self._grow_by(self._new(prefill_only=False))
        elif step < 0 and (supervisor := self._most_dispensable()):
            self._shrink_by(supervisor)

    def stop(self) -> None:
        for supervisor in self.supervisors.values():
            supervisor.stop()
        for drafter in self.pool:
            drafter.stop()

    def snapshot(self) -> Snapshot:
        shared = self._shared
        replicas = {
            each.id: (each.prefill_only, each.restarts, each.actor.name if each.actor and each.loaded else None)
            for each in self.supervisors.values()
            if each in self._supervision
        }
        pool = [(each.actor.name if each.actor and each.loaded else None, each.replicas) for each in self.pool]
        # A pause that still waits for requests is not saved, or they would be held when they are sent again.
        paused = shared.paused and not shared.dispatcher.num_unheld
        return Snapshot(
            blocks=shared.blocks,
            state=shared.committed,
            paused=paused,
            keeps_answers=shared.keeps_answers,
            change_log=shared.change_log,
            traced=ENGINE_TRACE in shared.recordings,
            retired=shared.retired,
            replays=shared.dispatcher.replays,
            next_id=self._next_id,
            replicas=replicas,
            pool=pool,
        )

    async def resume(self, saved: Snapshot) -> None:
        """Take over the replicas and the draft actors of an earlier run of the router, and rebuild the lost ones."""
        shared, self._next_id = self._shared, saved.next_id
        shared.blocks, shared.committed, shared.wanted = saved.blocks, saved.state, saved.state
        shared.paused = saved.paused
        shared.keeps_answers = saved.keeps_answers
        shared.change_log = saved.change_log
        shared.recordings |= {ENGINE_TRACE: new_recording()} if saved.traced else {}
        shared.retired, shared.dispatcher.replays = saved.retired, saved.replays
        names = [name for _, _, name in saved.replicas.values()] + [name for name, _ in saved.pool]
        actors = find_lasting_actors([name for name in names if name])
        for name, replicas in saved.pool:
            self.pool.append(drafter := self._new_drafter())
            drafter.actor, drafter.loaded, drafter.replicas = actors.get(name or ""), name in actors, replicas
        for replica_id, (prefill_only, restarts, name) in saved.replicas.items():
            supervisor = self._new(prefill_only, replica_id)
            supervisor.actor, supervisor.loaded, supervisor.restarts = actors.get(name or ""), name in actors, restarts
            supervisor.error = None if name in actors else "It was down when the router was restarted."
        self._supervise_all()
        for _ in range(int(_ADOPTION_SECONDS / 0.02)):  # so that requests can go back to the replicas that had them
            if any(each.loaded and not each.up for each in self.supervisors.values()):
                await asyncio.sleep(0.02)

    def _new(self, prefill_only: bool, replica_id: int | None = None) -> Supervisor:
        if replica_id is None:
            replica_id, self._next_id = self._next_id, self._next_id + 1
        supervisor = self.supervisors[replica_id] = Supervisor(self._shared, replica_id, prefill_only)
        return supervisor

    def _new_drafter(self) -> PoolSupervisor:
        return PoolSupervisor(self._shared, self._assign_drafters)

    def _most_dispensable(self) -> Supervisor | None:
        """A decode replica that is down, or else the least busy."""
        replicas = self._shared.dispatcher.replicas
        return min(
            self.decoding, key=lambda each: (each.up, replicas[each.id].work if each.up else 0, -each.id), default=None
        )

    def _grow_by(self, supervisor: Supervisor) -> None:
        """Keep one more decode replica alive. The first brings back the prefill replicas."""
        others = [self._new(True) for _ in range(0 if self.decoding else self._shared.config.prefill_replicas)]
        for each in supervisor, *others:
            self._supervise(each)
        self._resize_pool()

    def _shrink_by(self, supervisor: Supervisor) -> None:
        """Stop a replica. The last that decodes takes the prefill replicas with it."""
        last = self.decoding == [supervisor]
        for each in [each for each in self.supervisors.values() if each is supervisor or (last and each.prefill_only)]:
            self._supervision.pop(each).cancel()
            self.supervisors.pop(each.id).stop()
        self._resize_pool()

    def _resize_pool(self) -> None:
        """Have no more draft actors than replicas that use them."""
        wanted = min(self._pool_size, len(self.decoding))
        while len(self.pool) < wanted:
            self.pool.append(drafter := self._new_drafter())
            self._supervise(drafter)
        while len(self.pool) > wanted:
            drafter = min(self.pool, key=lambda each: len(self.supervisors.keys() & each.replicas))
            self.pool.remove(drafter)
            self._supervision.pop(drafter).cancel()
            drafter.stop()
        self._assign_drafters()

    def _assign_drafters(self) -> None:
        replicas = [each for each in self.supervisors.values() if not each.prefill_only]
        before = {replica: index for index, each in enumerate(self.pool) for replica in each.replicas}
        up = [index for index, each in enumerate(self.pool) if each.loaded]
        assigned = assign_drafters([each.id for each in replicas], up, before)
        for index, drafter in enumerate(self.pool):
            drafter.replicas = [replica for replica, chosen in assigned.items() if chosen == index]
        for supervisor in replicas:
            actor = self.pool[assigned[supervisor.id]].actor if supervisor.id in assigned else None
            if actor != supervisor.drafter:
                supervisor.drafter = actor
                self._tasks.spawn(supervisor.name_drafter())
        self._shared.save()

    def _supervise_all(self) -> None:
        for supervisor in self.supervisors.values():
            self._supervise(supervisor)
        for drafter in self.pool:
            self._supervise(drafter)
        self._assign_drafters()

    def _supervise(self, supervisor: BaseSupervisor) -> None:
        self._supervision[supervisor] = self._tasks.spawn(supervisor.supervise())
