"""Loads a replica's models into its workers, sizes their caches, and replaces or frees them later."""

from dataclasses import dataclass, field
from typing import Any

from rayspec.actors.replica.pending_load import PendingLoad
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.cluster.calls import results
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.errors import EngineError
from rayspec.models.specs.manifest import TensorManifest
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.fingerprint import FingerprintParts, require_same
from rayspec.planning.kv_sizing import Memory, adapter_room, replica_blocks, require_adapter_room, require_room
from rayspec.planning.model_state import plans_by_role
from rayspec.planning.topology import Topology
from rayspec.protocol import BLOCK_SIZE, Vocabulary, encode

_OTHERS = "the engine's earlier replicas"


@dataclass(slots=True, frozen=True)
class Loaded:
    max_model_len: int
    kv_cache_tokens: int
    kernels: str
    warnings: tuple[str, ...]
    fingerprint_parts: FingerprintParts
    manifests: dict[str, TensorManifest] = field(default_factory=dict)  # of the target and the draft model


class ModelLoader:
    """Drives the `ModelHost` of each of a group's workers. A start is `place`, `load` and `warm_up`, in that order."""

    def __init__(
        self, group: WorkerGroup, config: Config, vocabulary: Vocabulary, store: WeightStore | None = None
    ) -> None:
        self.blocks = 0  # in the target's KV cache
        self.asleep = False
        self._group, self._config, self._vocabulary, self._store = group, config, vocabulary, store
        self._adapters: dict[int, str] = {}  # that the ranks hold
        self._draft_blocks: int | None = None  # that fit on a dedicated drafter's GPU, if its cache may be the smaller
        self._fitting: int | None = None  # the blocks that fit, as measured
        self._loading: tuple[
            FingerprintParts, list[tuple[str, list[str]]]
        ]  # the identity before loading, and each report
        self._adapter_room: dict[str, int] = {}  # the bytes for adapters in each memory, by its name
        self._skips_drafter = False  # while a reload leaves out a dedicated drafter that is down

    @property
    def _own_draft(self) -> ModelPlan | None:
        """The draft model to load. There is none with a pool, whose actors the router loads."""
        return None if self._group.topology.pool or self._skips_drafter else self._group.topology.draft

    async def place(self) -> int:
        """Start the actors and estimate the cache's size. Fails before any weights are fetched if they cannot fit."""
        await self._group.start()
        self.blocks = self._size(await self._memories())
        return self.blocks

    async def load(self, expected: FingerprintParts | None = None) -> int:
        """Load and check the models, unless they differ from `expected`, the identity of the engine's other replicas.

        Returns the blocks that fit. On a GPU they are measured; elsewhere they are `blocks`, and already allocated.
        """
        timeouts = self._config.timeouts
        await self._load_models(expected or {})
        actors = list(dict.fromkeys(actor for actor, _, _ in self._placements()))
        memories = await results([each.measure.remote() for each in actors], timeouts.load, "measuring the memory")
        if memories[0]:
            self._fitting = self._size([memories[actors.index(actor)] for actor, _, _ in self._placements()])
        return self._fitting or self.blocks

    async def warm_up(self, blocks: int, expected: FingerprintParts | None = None) -> Loaded:
        """Allocate the caches, and on a GPU capture every graph. After that the group can serve."""
        group = self._group
        topology, (before, reports), self.blocks = group.topology, self._loading, blocks
        require_room(blocks, self._fitting or blocks)
        roles = [(actor, "target") for actor in group.ranks] + [(group.reward, "reward")] * bool(group.reward)
        roles += [(group.drafter, "drafter")] * bool(self._own_draft)
        await self._allocate(list(dict.fromkeys(actor for actor, _ in roles)))
        fingerprint_parts = await self._identify(
            {role: kernels for role, (kernels, _) in zip(roles, reports, strict=True)}
        )
        require_same(before, fingerprint_parts, "The model that was loaded", "the one that was there before loading")
        require_same(expected or {}, fingerprint_parts, "This replica", _OTHERS)
        if not self._adapter_room:  # Only now are all the caches unused, which `adapter_room` counts on.
            self._adapter_room = adapter_room(self._housed(await self._memories()), blocks, topology.sharing)
        cache_tokens = self.blocks * BLOCK_SIZE
        warnings = [*topology.warnings, *dict.fromkeys(warning for _, some in reports for warning in some)]
        if cache_tokens < topology.target.max_positions and not self._config.target.kv_cache_tokens:
            warnings.append(f"Free memory limits the context to {cache_tokens} tokens. See target.kv_cache_tokens.")
        return Loaded(
            min(topology.target.max_positions, cache_tokens),
            cache_tokens,
            reports[0][0],
            tuple(warnings),
            fingerprint_parts,
        )

    async def reload(
        self, topology: Topology | None, expected: FingerprintParts, skip_drafter: bool
    ) -> FingerprintParts:
        """Replace the models that differ from this topology's, or with none free them all. No step may be running.

        A dedicated drafter that is skipped gets its new model from `replace_drafter`.
        """
        group, timeouts, self._skips_drafter = self._group, self._config.timeouts, skip_drafter
        try:
            same_target = topology and not self.asleep and topology.target == group.topology.target
            group.topology, self.asleep = topology or group.topology, topology is None
            self._adapters = self._adapters if same_target else {}
            plans = plans_by_role(topology) if topology else {}
            actors = dict.fromkeys(actor for actor, _, _ in self._placements())
            await results([each.keep.remote(plans) for each in actors], timeouts.load, "freeing the models")
            if self.asleep:
                return {}
            await self._load_models(expected)
            return (await self.warm_up(self.blocks, expected)).fingerprint_parts
        finally:
            self._skips_drafter = False

    async def check(self, load: PendingLoad, skip_drafter: bool) -> None:
        """Raise if the workers could not load this. Nothing is freed, so the replica can go on after a refusal."""
        group = self._group
        actors = {"target": group.ranks, "drafter": [], "reward": [group.reward]}
        if self._own_draft and not skip_drafter:
            actors["drafter"] = [group.drafter]
        async with group.busy:
            for role, plan in load.plans.items():
                calls = [actor.check_model.remote(self._store, role, plan) for actor in actors[role]]
                await results(calls, self._config.timeouts.load, "checking the weights")
            if load.adapters:
                await self._check_adapters(load)

    async def hold_adapters(self, files: dict[int, str]) -> None:
        """Have the ranks hold these adapters, between two steps."""
        if files != self._adapters:
            await self._fetch(self._group.ranks, [*files.values()])
            calls = [self._group.call(each, "hold_adapters", encode(files)) for each in self._group.ranks]
            await results(calls, self._config.timeouts.job, "loading an adapter")
            self._adapters = files

    async def manifests(self) -> dict[str, TensorManifest]:
        group = self._group
        calls = {"target": group.ranks[0].manifest.remote("target")}
        calls |= {"draft": group.drafter.manifest.remote("drafter")} if self._own_draft else {}
        return dict(zip(calls, await group.ask([*calls.values()]), strict=True))

    async def replace_drafter(self) -> None:
        """Start and load a dedicated drafter in place of one that has failed."""
        async with self._group.busy:
            if self.asleep:
                raise EngineError("The engine is asleep.")
            await self._group.restart_drafter()
            await self._fetch_updates()
            await results(self._load_drafter(), self._config.timeouts.load, "loading the drafter")
            await self._allocate([self._group.drafter])
            await self._group.open_channels([self._group.drafter])

    async def _check_adapters(self, load: PendingLoad) -> None:
        group = self._group
        memories = await group.ask([each.memory.remote(load.target.device) for each in group.ranks])
        require_adapter_room(memories, self._adapter_room, load.added_bytes, load.held_bytes, group.topology.sharing)
        await self._fetch(group.ranks, load.adapters)
        call = group.ranks[0].check_embeddings.remote(self._store, load.target, load.adapters)
        await results([call], self._config.timeouts.load, "checking an adapter")

    async def _load_models(self, expected: FingerprintParts) -> None:
        """Load the models that the workers do not hold yet."""
        group, topology, timeouts = self._group, self._group.topology, self._config.timeouts
        await self._fetch_updates()
        before = await self._identify({})
        require_same(expected, before, "This replica", _OTHERS)
        (rendezvous,) = await group.ask([group.ranks[0].rendezvous.remote(topology.one_node)])
        calls = [
            actor.load_target.remote(
                topology.target, self._vocabulary, self.blocks, rank, rendezvous, topology.one_node, timeouts.job
            )
            for rank, actor in enumerate(group.ranks)
        ]
        if group.reward:
            reward = self._config.reward
            calls.append(
                group.reward.load_reward.remote(topology.reward or reward.function, self.blocks, reward.delimiter)
            )
        self._loading = before, await results(calls + self._load_drafter(), timeouts.load, "loading the models")

    async def _fetch_updates(self) -> None:
        """Bring updated weights to every node, since a head and its target read each other's."""
        plans = filter(None, (self._group.topology.target, self._own_draft))
        actors = [actor for actor, _, _ in self._placements()]
        await self._fetch(actors, [path for plan in plans for path in plan.spec.updates])

    async def _fetch(self, actors: list[Any], paths: list[str]) -> None:
        calls = [each.fetch.remote(self._store, paths) for each in dict.fromkeys(actors) if self._store]
        await results(calls, self._config.timeouts.load, "fetching weights from the head")

    def _placements(self) -> list[tuple[Any, ModelPlan, int]]:
        """Each rank of each model, with its actor."""
        group = self._group
        placements = [(actor, group.topology.target, rank) for rank, actor in enumerate(group.ranks)]
        placements += [(group.drafter, self._own_draft, 0)] if self._own_draft else []
        return placements + ([(group.reward, group.topology.reward, 0)] if group.topology.reward else [])

    def _size(self, memories: list[Memory]) -> int:
        """Count the target's blocks, given the memory of each of the `_placements`."""
        blocks, self._draft_blocks = replica_blocks(self._config, self._group.topology, self._housed(memories))
        return blocks

    async def _memories(self) -> list[Memory]:
        return await self._group.ask([actor.memory.remote(plan.device) for actor, plan, _ in self._placements()])

    def _housed(self, memories: list[Memory]) -> list[tuple[Memory, ModelPlan, int]]:
        """The `_placements`, with each one's memory in place of its actor."""
        return [(memory, plan, rank) for memory, (_, plan, rank) in zip(memories, self._placements(), strict=True)]

    def _blocks_of(self, actor: Any) -> int:
        if actor is self._group.drafter and self._draft_blocks:
            return min(self.blocks, self._draft_blocks)
        return self.blocks

    async def _allocate(self, actors: list[Any]) -> None:
        calls = [each.allocate.remote(self._blocks_of(each), self.blocks) for each in actors]
        await results(calls, self._config.timeouts.load, "warming up")

    async def _identify(self, kernels: dict[tuple[Any, str], str]) -> FingerprintParts:
        """Identify the models that decide tokens. The drafter is one only under a reward. All ranks must agree."""
        group, topology = self._group, self._group.topology
        models = [(actor, "target", topology.target) for actor in group.ranks]
        models += [(group.drafter, "drafter", topology.draft)] if topology.draft and self._config.reward.on else []
        models += [(group.reward, "reward", topology.reward)] if topology.reward else []
        calls = [actor.identify.remote(plan, role, kernels.get((actor, role))) for actor, role, plan in models]
        fingerprint_parts: FingerprintParts = {}
        for found in await results(calls, self._config.timeouts.load, "fetching and identifying the weights"):
            require_same(fingerprint_parts, found, "One rank", "another")
            fingerprint_parts |= found
        return fingerprint_parts

    def _load_drafter(self) -> list[Any]:
        plan, actor = self._own_draft, self._group.drafter
        return [actor.load_draft.remote(plan, self._vocabulary, self._blocks_of(actor))] if plan else []
