"""Loads a replica's models into its workers, sizes their caches, and replaces or frees them later."""

from collections.abc import Iterable
from dataclasses import dataclass

from rayspec.actors.replica.messages import Loaded
from rayspec.actors.replica.pending_load import PendingLoad
from rayspec.actors.replica.worker_group import WorkerGroup, WorkerHandle
from rayspec.actors.worker.actor import WorkerActor
from rayspec.actors.worker.messages import LoadReport, Rendezvous
from rayspec.cluster.calls import Call, await_result, await_results, remote
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.errors import EngineError
from rayspec.models.specs.manifest import TensorManifest
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.fingerprint import FingerprintParts, require_same
from rayspec.planning.kv_sizing import Memory, adapter_room, replica_blocks, require_adapter_room, require_room
from rayspec.planning.model_state import plans_by_role
from rayspec.planning.reward import drafter_decides_tokens
from rayspec.planning.topology import Topology
from rayspec.protocol import BLOCK_SIZE, Vocabulary, encode

_OTHER_REPLICAS = "the engine's earlier replicas"


@dataclass(slots=True, frozen=True)
class _Shard:
    """One rank of one model, and the worker that runs it."""

    role: str
    plan: ModelPlan
    rank: int
    worker: WorkerHandle


class ModelLoader:
    """Drives the `ModelHost` of each worker in a group.

    Once the group has started its workers, call `estimate_blocks`, `load` and `warm_up`, in that order.
    """

    def __init__(
        self, group: WorkerGroup, config: Config, vocabulary: Vocabulary, store: WeightStore | None = None
    ) -> None:
        # This is the size of the target's KV cache.
        self.num_blocks = 0

        self._group = group
        self._config = config
        self._timeouts = config.timeouts
        self._vocabulary = vocabulary
        self._store = store
        self._is_asleep = False
        # This is true while a reload leaves out a dedicated drafter that is down.
        self._skips_drafter = False

        # This many of the target's blocks fit, if that has been measured, as it is on a GPU.
        self._num_measured_blocks: int | None = None
        # This many blocks fit on a dedicated drafter's GPU, if its cache may be smaller than the target's.
        self._num_draft_blocks: int | None = None

        # Loading leaves these for `warm_up`. There is a report for each shard.
        self._parts_before_loading: FingerprintParts = {}
        self._load_reports: list[LoadReport] = []

        # These are the files of the loaded adapters, by the adapters' numbers.
        self._adapters: dict[int, str] = {}
        # These are the bytes that adapters may take in each memory, by the memory's name.
        self._adapter_room: dict[str, int] = {}

    @property
    def loaded_topology(self) -> Topology | None:
        """The models that the workers have loaded. There are none while the engine sleeps."""
        if self._is_asleep:
            return None
        return self._group.topology

    # Starting

    async def estimate_blocks(self) -> int:
        """Estimate the size of the KV cache. This fails before any weights are fetched if they cannot fit."""
        self.num_blocks = self._count_blocks(await self._free_memories())
        return self.num_blocks

    async def load(self, expected: FingerprintParts | None = None) -> int:
        """Load the models, unless they differ from `expected`, which the engine's other replicas have.

        Returns the blocks that fit. On a GPU they are measured. Elsewhere they are `num_blocks`, and are allocated.
        """
        await self._load_models(expected or {})

        shards = self._shards()
        workers = _workers_of(shards)
        calls = [remote(worker, WorkerActor.measure) for worker in workers]
        measured = await await_results(calls, self._timeouts.load, "measuring the memory")
        memory_of = {worker: memory for worker, memory in zip(workers, measured, strict=True) if memory}
        if not memory_of:
            return self.num_blocks
        self._num_measured_blocks = self._count_blocks([memory_of[shard.worker] for shard in shards])
        return self._num_measured_blocks

    async def warm_up(self, num_blocks: int, expected: FingerprintParts | None = None) -> Loaded:
        """Allocate the KV caches, and on a GPU capture every graph. After that the group can serve."""
        topology = self._group.topology
        self.num_blocks = num_blocks
        require_room(num_blocks, self._num_measured_blocks or num_blocks)
        await self._allocate(_workers_of(self._shards()))

        fingerprint_parts = await self._identify(self._load_reports)
        require_same(
            self._parts_before_loading,
            fingerprint_parts,
            "The model that was loaded",
            "the one that was there before loading",
        )
        require_same(expected or {}, fingerprint_parts, "This replica", _OTHER_REPLICAS)

        if not self._adapter_room:
            # `adapter_room` counts on all the caches being unused, which is true only after the first load.
            shard_memories = self._with_shards(await self._free_memories())
            self._adapter_room = adapter_room(shard_memories, num_blocks, topology.sharing)

        cache_tokens = num_blocks * BLOCK_SIZE
        return Loaded(
            max_model_len=min(topology.target.max_positions, cache_tokens),
            kv_cache_tokens=cache_tokens,
            kernels=self._load_reports[0].kernels,
            warnings=self._warnings(cache_tokens),
            fingerprint_parts=fingerprint_parts,
        )

    async def manifests(self) -> dict[str, TensorManifest]:
        """List the tensors of the target, and of the draft model if this replica loads one."""
        group = self._group
        calls = {"target": remote(group.ranks[0], WorkerActor.manifest, "target")}
        drafter = self._draft_shard()
        if drafter:
            calls["draft"] = remote(drafter.worker, WorkerActor.manifest, "drafter")
        manifests = await group.await_setup(list(calls.values()))
        return dict(zip(calls, manifests, strict=True))

    # Changing

    async def check(self, load: PendingLoad, skip_drafter: bool) -> None:
        """Raise if the workers could not load this. Nothing is freed, so the replica can go on after a refusal."""
        assert self._store
        async with self._group.loading_lock:
            for role, plan in load.plans.items():
                if role == "drafter" and skip_drafter:
                    continue
                workers = [shard.worker for shard in self._shards() if shard.role == role]
                calls = [remote(worker, WorkerActor.check_model, self._store, role, plan) for worker in workers]
                await await_results(calls, self._timeouts.load, "checking the weights")
            if load.new_adapters:
                await self._check_adapters(load, self._store)

    async def reload(
        self, topology: Topology | None, expected: FingerprintParts, skip_drafter: bool
    ) -> FingerprintParts:
        """Replace the models that differ from this topology's, or with None free them all. No step may be running.

        A dedicated drafter that is skipped gets its new model from `replace_drafter`.
        """
        previous = self.loaded_topology
        if topology is None or previous is None or topology.target != previous.target:
            self._adapters = {}  # The adapters are freed with the target.

        plans = {}
        self._is_asleep = topology is None
        if topology:
            self._group.topology = topology
            plans = plans_by_role(topology)

        self._skips_drafter = skip_drafter
        try:
            calls = [remote(worker, WorkerActor.keep, plans) for worker in _workers_of(self._shards())]
            await await_results(calls, self._timeouts.load, "freeing the models")
            if self._is_asleep:
                return {}
            await self._load_models(expected)
            loaded = await self.warm_up(self.num_blocks, expected)
            return loaded.fingerprint_parts
        finally:
            self._skips_drafter = False

    async def load_adapters(self, files: dict[int, str]) -> None:
        """Have the ranks load these adapters and free all others, between two steps."""
        if files == self._adapters:
            return
        group = self._group
        await self._fetch(group.ranks, list(files.values()))
        calls = [group.call_in_order(rank, WorkerActor.load_adapters, encode(files)) for rank in group.ranks]
        await await_results(calls, self._timeouts.job, "loading an adapter")
        self._adapters = files

    async def replace_drafter(self) -> None:
        """Start and load a dedicated drafter in place of one that has failed."""
        async with self._group.loading_lock:
            if self._is_asleep:
                raise EngineError("The engine is asleep.")
            await self._group.restart_drafter()
            await self._fetch_updates()

            drafter = self._draft_shard()
            assert drafter
            await await_result(self._load_drafter(drafter), self._timeouts.load, "loading the drafter")
            await self._allocate([drafter.worker])
            await self._group.open_channels([drafter.worker])

    def _shards(self) -> list[_Shard]:
        """Return each rank of each model that this replica loads."""
        group = self._group
        topology = group.topology
        shards = [_Shard("target", topology.target, rank, worker) for rank, worker in enumerate(group.ranks)]
        drafter = self._draft_shard()
        if drafter:
            shards.append(drafter)
        if topology.reward and group.reward:
            shards.append(_Shard("reward", topology.reward, 0, group.reward))
        return shards

    def _draft_shard(self) -> _Shard | None:
        """Return the draft model to load. There is none with a pool, whose actors the router loads."""
        topology = self._group.topology
        if topology.draft is None or topology.pool or self._skips_drafter:
            return None
        assert self._group.drafter
        return _Shard("drafter", topology.draft, 0, self._group.drafter)

    async def _load_models(self, expected: FingerprintParts) -> None:
        """Load the models that the workers do not have yet."""
        group = self._group
        await self._fetch_updates()
        self._parts_before_loading = await self._identify(reports=None)
        require_same(expected, self._parts_before_loading, "This replica", _OTHER_REPLICAS)

        is_one_node = group.topology.one_node
        (address,) = await group.await_setup([remote(group.ranks[0], WorkerActor.rendezvous_address, is_one_node)])
        rendezvous = Rendezvous(address, is_one_node, self._timeouts.job)

        shards = self._shards()
        calls = [self._load_shard(shard, rendezvous) for shard in shards]
        if group.reward and self._config.reward.function:
            calls.append(remote(group.reward, WorkerActor.load_reward_function, self._config.reward.function))
        reports = await await_results(calls, self._timeouts.load, "loading the models")
        self._load_reports = reports[: len(shards)]

    def _load_shard(self, shard: _Shard, rendezvous: Rendezvous) -> Call[LoadReport]:
        if shard.role == "drafter":
            return self._load_drafter(shard)
        if shard.role == "reward":
            delimiter = self._config.reward.delimiter
            return remote(shard.worker, WorkerActor.load_reward_model, shard.plan, self.num_blocks, delimiter)
        return remote(
            shard.worker, WorkerActor.load_target, shard.plan, self._vocabulary, self.num_blocks, shard.rank, rendezvous
        )

    def _load_drafter(self, shard: _Shard) -> Call[LoadReport]:
        num_blocks = self._blocks_of(shard.worker)
        return remote(shard.worker, WorkerActor.load_draft, shard.plan, self._vocabulary, num_blocks)

    async def _allocate(self, workers: list[WorkerHandle]) -> None:
        calls = []
        for worker in workers:
            num_blocks = self._blocks_of(worker)
            calls.append(remote(worker, WorkerActor.allocate, num_blocks=num_blocks, num_slots=self.num_blocks))
        await await_results(calls, self._timeouts.load, "warming up")

    async def _identify(self, reports: list[LoadReport] | None) -> FingerprintParts:
        """Identify the files of the models that decide tokens, and given the shards' `reports`, their arithmetic too.

        All ranks must agree. The drafter decides tokens only under a reward.
        """
        calls = []
        for index, shard in enumerate(self._shards()):
            if shard.role == "drafter" and not drafter_decides_tokens(self._config):
                continue
            kernels = reports[index].kernels if reports else None
            calls.append(remote(shard.worker, WorkerActor.identify, shard.plan, shard.role, kernels))

        fingerprint_parts: FingerprintParts = {}
        for parts in await await_results(calls, self._timeouts.load, "fetching and identifying the weights"):
            require_same(fingerprint_parts, parts, "One rank", "another")
            fingerprint_parts |= parts
        return fingerprint_parts

    def _warnings(self, cache_tokens: int) -> tuple[str, ...]:
        topology = self._group.topology
        warnings = list(topology.warnings)
        for report in self._load_reports:
            warnings += report.warnings
        if cache_tokens < topology.target.max_positions and not self._config.target.kv_cache_tokens:
            warnings.append(f"Free memory limits the context to {cache_tokens} tokens. See target.kv_cache_tokens.")
        return tuple(dict.fromkeys(warnings))

    async def _check_adapters(self, load: PendingLoad, store: WeightStore) -> None:
        group = self._group
        memories = await group.await_setup(
            [remote(rank, WorkerActor.memory, load.target.device) for rank in group.ranks]
        )
        require_adapter_room(
            memories, self._adapter_room, load.new_adapter_bytes, load.loaded_adapter_bytes, group.topology.sharing
        )
        await self._fetch(group.ranks, load.new_adapters)
        call = remote(group.ranks[0], WorkerActor.check_embeddings, store, load.target, load.new_adapters)
        await await_result(call, self._timeouts.load, "checking an adapter")

    async def _fetch_updates(self) -> None:
        """Bring all updated weights to every node, since a draft head and its target read each other's."""
        shards = self._shards()
        paths: list[str] = []
        for shard in shards:
            if shard.rank == 0:
                paths += shard.plan.spec.updates
        await self._fetch(_workers_of(shards), paths)

    async def _fetch(self, workers: list[WorkerHandle], paths: list[str]) -> None:
        if self._store:
            calls = [remote(worker, WorkerActor.fetch, self._store, paths) for worker in workers]
            await await_results(calls, self._timeouts.load, "fetching weights from the head")

    async def _free_memories(self) -> list[Memory]:
        """Return the free memory of each shard's device."""
        calls = [remote(shard.worker, WorkerActor.memory, shard.plan.device) for shard in self._shards()]
        return await self._group.await_setup(calls)

    def _count_blocks(self, memories: list[Memory]) -> int:
        """Count the target's blocks that fit, given each shard's memory. Also size a dedicated drafter's cache."""
        shard_memories = self._with_shards(memories)
        num_blocks, self._num_draft_blocks = replica_blocks(self._config, self._group.topology, shard_memories)
        return num_blocks

    def _with_shards(self, memories: list[Memory]) -> list[tuple[Memory, ModelPlan, int]]:
        """Pair each shard's memory with the shard's model and rank."""
        return [(memory, shard.plan, shard.rank) for memory, shard in zip(memories, self._shards(), strict=True)]

    def _blocks_of(self, worker: WorkerHandle) -> int:
        if worker is self._group.drafter and self._num_draft_blocks:
            return min(self.num_blocks, self._num_draft_blocks)
        return self.num_blocks


def _workers_of(shards: Iterable[_Shard]) -> list[WorkerHandle]:
    """Return the shards' workers, each once. The first rank also runs a colocated drafter."""
    return list(dict.fromkeys(shard.worker for shard in shards))
