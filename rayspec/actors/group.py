"""One replica's workers: the target's ranks in a placement group, the drafter and a reward."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rayspec.actors.calls import ping, results
from rayspec.actors.channel import Channel
from rayspec.actors.identity import Identity, require_same
from rayspec.actors.memory import Memory, replica_blocks, require_room
from rayspec.actors.reservations import in_bundle, reserve
from rayspec.actors.topology import Topology
from rayspec.actors.weight_store import WeightStore
from rayspec.actors.worker import CHANNEL_METHODS, WorkerActor
from rayspec.config.settings import Config
from rayspec.errors import EngineError
from rayspec.models.outline import Outline
from rayspec.models.plan import ModelPlan
from rayspec.protocol import BLOCK_SIZE, Vocabulary, decode, encode

_OTHERS = "the engine's earlier replicas"


@dataclass(slots=True, frozen=True)
class Loaded:
    max_model_len: int
    kv_cache_tokens: int
    kernels: str
    warnings: tuple[str, ...]
    identity: Identity
    outlines: dict[str, Outline] = field(default_factory=dict)  # of the target and the draft model


class WorkerGroup:
    def __init__(
        self,
        config: Config,
        topology: Topology,
        vocabulary: Vocabulary,
        reservation: PlacementGroup | None = None,
        replica: int = 0,
        store: WeightStore | None = None,
    ) -> None:
        """The ranks go in `reservation`. Without one, the group makes its own."""
        self.topology = topology
        self.ranks: list[Any] = []
        self.drafter: Any = None
        self.reward: Any = None
        self.blocks = 0
        self.asleep = False
        self.busy = asyncio.Lock()  # held while workers load, and while they are asked whether they live
        self._config, self._store = config, store
        self._adapters: dict[int, str] = {}  # that the ranks hold
        self._vocabulary = vocabulary
        self._channels: dict[Any, Channel] = {}  # by worker
        self._reservations: dict[str, PlacementGroup] = {"target": reservation} if reservation else {}
        self.replica = replica
        self._draft_blocks: int | None = None  # that fit on a dedicated drafter's GPU, if its cache may be the smaller
        self._fitting: int | None = None  # the blocks that fit, as measured
        self._loading: tuple[Identity, list[tuple[str, list[str]]]]  # the identity before loading, and each report
        self._drafts = True  # false while a reload leaves out a dedicated drafter that is dead
        self._client = ""  # its name at the pool's actor

    @property
    def holders(self) -> list[Any]:
        """The workers that keep something in the target's blocks."""
        proposer, dedicated = self.topology.proposer, self.topology.draft_bundle
        return self.ranks + [self.drafter] * bool(dedicated and proposer and proposer.reads_target)

    @property
    def _own_draft(self) -> ModelPlan | None:
        """The router starts the pool's."""
        return None if self.topology.pool or not self._drafts else self.topology.draft

    async def start(self) -> None:
        topology = self.topology
        self.ranks = await self._start("target", [topology.rank_bundle] * topology.target.ranks, topology.strategy)
        if topology.target.device == "cuda":
            locations = await self._ask([each.location.remote() for each in self.ranks])
            order, visible = in_gpu_order(locations)
            self.ranks = [self.ranks[index] for index in order]
            await self._ask([actor.see.remote(gpus) for actor, gpus in zip(self.ranks, visible, strict=True)])
        if self._own_draft:
            await self._start_drafter()
        if topology.reward and topology.reward.device == "cuda":
            (self.reward,) = await self._start("reward", [topology.rank_bundle], "PACK")
        elif self._config.reward.has_actor:
            self.reward = _worker(self._reservations["target"], 0, {"CPU": 0})

    async def place(self) -> int:
        """Start the actors and estimate the cache's size. Fails before any weights are fetched if they cannot fit."""
        await self.start()
        self.blocks = self._size(
            await self._ask([actor.memory.remote(plan.device) for actor, plan, _ in self._placements()])
        )
        return self.blocks

    async def load(self, expected: Identity | None = None) -> int:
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

    async def warm_up(self, blocks: int, expected: Identity | None = None) -> Loaded:
        """Allocate the caches, and on a GPU capture every graph. After that the group can serve."""
        topology, (before, reports), self.blocks = self.topology, self._loading, blocks
        require_room(blocks, self._fitting or blocks)
        roles = [(actor, "target") for actor in self.ranks] + [(self.reward, "reward")] * bool(self.reward)
        roles += [(self.drafter, "drafter")] * bool(self._own_draft)
        found = await self._allocate(list(dict.fromkeys(actor for actor, _ in roles))) + [some for _, some in reports]
        identity = await self._identify({role: kernels for role, (kernels, _) in zip(roles, reports, strict=True)})
        require_same(before, identity, "The model that was loaded", "the one that was there before loading")
        require_same(expected or {}, identity, "This replica", _OTHERS)
        cache_tokens = self.blocks * BLOCK_SIZE
        warnings = [*topology.warnings, *dict.fromkeys(warning for some in found for warning in some)]
        if cache_tokens < topology.target.max_positions and not self._config.target.kv_cache_tokens:
            warnings.append(f"Free memory limits the context to {cache_tokens} tokens. See target.kv_cache_tokens.")
        return Loaded(
            min(topology.target.max_positions, cache_tokens), cache_tokens, reports[0][0], tuple(warnings), identity
        )

    async def reload(self, topology: Topology | None, expected: Identity, drafter_failed: bool) -> Identity:
        """Free the models that differ from these, or all, and load those into the same workers. No step may run."""
        timeouts, dedicated = self._config.timeouts, self.topology.placement == "dedicated"
        self._drafts = not (dedicated and drafter_failed and await ping([self.drafter], timeouts.stall))
        try:
            same_target = topology and not self.asleep and topology.target == self.topology.target
            self.topology, self.asleep = topology or self.topology, topology is None
            self._adapters = self._adapters if same_target else {}
            plans = topology and {"target": topology.target, "drafter": topology.draft, "reward": topology.reward}
            actors = dict.fromkeys(actor for actor, _, _ in self._placements())
            await results([each.keep.remote(plans or {}) for each in actors], timeouts.load, "freeing the models")
            if self.asleep:
                return {}
            await self._load_models(expected)
            return (await self.warm_up(self.blocks, expected)).identity
        finally:
            self._drafts = True

    async def hold_adapters(self, files: dict[int, str]) -> None:
        """Have the ranks hold these adapters, between two steps."""
        if files != self._adapters:
            await self._fetch(self.ranks, [*files.values()])
            calls = [self.call(each, "hold_adapters", encode(files)) for each in self.ranks]
            await results(calls, self._config.timeouts.job, "loading an adapter")
            self._adapters = files

    async def outlines(self) -> dict[str, Outline]:
        calls = {"target": self.ranks[0].outline.remote("target")}
        calls |= {"draft": self.drafter.outline.remote("drafter")} if self._own_draft else {}
        return dict(zip(calls, await self._ask([*calls.values()]), strict=True))

    async def replace_drafter(self) -> None:
        """Start and load a dedicated drafter in place of one that has failed."""
        async with self.busy:
            if self.asleep:
                raise EngineError("The engine is asleep.")
            self._channels.pop(self.drafter, None)
            if old := self._reservations.pop("drafter", None):
                remove_placement_group(old)
            await self._start_drafter()
            await self._fetch_updates()
            await results(self._load_drafter(), self._config.timeouts.load, "loading the drafter")
            await self._allocate([self.drafter])
            await self.open_channels([self.drafter])

    async def attach_drafter(self, actor: Any) -> None:
        """Draft on this actor of the pool, which then holds nothing of this replica's."""
        if old := self._channels.pop(self.drafter, None):
            old.close()
        stall, self.drafter = self._config.timeouts.stall, actor
        (self._client,) = await results([actor.attach.remote(self.replica)], stall, "drafting")
        await self.open_channels([actor])

    async def free_host_bytes(self) -> int:
        """The free host memory for each rank."""
        memories = await self._ask([each.memory.remote("cpu") for each in self.ranks])
        ranks = max(Counter(each.name for each in memories).values()) * self.topology.sharing
        return min(each.free_bytes for each in memories) // ranks

    async def open_channels(self, workers: list[Any]) -> None:
        """Connect to the workers on this node."""
        for worker in dict.fromkeys(filter(None, workers)):
            (path,) = await self._ask([worker.open_channel.remote()])
            if path and (channel := await Channel.connect(path)):
                self._channels[worker] = channel

    def send(self, role: str, message: object) -> list[Any]:
        """Send a `PendingStep`'s message, and return the calls. The first gives the output."""
        if role == "drafter":
            return [self.call(self.drafter, "draft", encode([self._client, message] if self._client else message))]
        if role == "reward":
            return [self.reward.score.remote(encode(message))]
        first, *others = self.ranks
        return [self.call(first, "step", encode(message)), *(self.call(each, "follow", b"") for each in others)]

    def call(self, worker: Any, method: str, payload: bytes) -> Any:
        """Call one of a worker's `CHANNEL_METHODS`. It runs those in the order of their calls."""
        channel = self._channels.get(worker)
        return (
            channel.call(CHANNEL_METHODS.index(method), payload) if channel else getattr(worker, method).remote(payload)
        )

    async def receive(self, role: str, calls: list[Any], seconds: float | None = None) -> Any:
        doing = "scoring a step" if role == "reward" else "running the model"
        output = decode((await results(calls, seconds or self._config.timeouts.job, doing))[0])
        if role == "target" and output.hidden_states:
            self.call(self.drafter, "store", encode(output.hidden_states))  # ahead of any step that needs them
        return output

    def stop(self) -> None:
        """End the workers. Removing a placement group kills its actors."""
        while self._reservations:
            remove_placement_group(self._reservations.popitem()[1])

    async def _load_models(self, expected: Identity) -> None:
        """Load the models that the workers do not hold yet."""
        topology, timeouts = self.topology, self._config.timeouts
        await self._fetch_updates()
        before = await self._identify({})
        require_same(expected, before, "This replica", _OTHERS)
        (rendezvous,) = await self._ask([self.ranks[0].rendezvous.remote(topology.one_node)])
        calls = [
            actor.load_target.remote(
                topology.target, self._vocabulary, self.blocks, rank, rendezvous, topology.one_node, timeouts.job
            )
            for rank, actor in enumerate(self.ranks)
        ]
        if self.reward:
            reward = self._config.reward
            calls.append(
                self.reward.load_reward.remote(topology.reward or reward.function, self.blocks, reward.delimiter)
            )
        self._loading = before, await results(calls + self._load_drafter(), timeouts.load, "loading the models")

    async def _fetch_updates(self) -> None:
        """Bring updated weights to every node, since a head and its target read each other's."""
        plans = filter(None, (self.topology.target, self._own_draft))
        actors = [*self.ranks, *[self.drafter] * bool(self._own_draft)]
        await self._fetch(actors, [path for plan in plans for path in plan.spec.updates])

    async def _fetch(self, actors: list[Any], paths: list[str]) -> None:
        calls = [each.fetch.remote(self._store, paths) for each in dict.fromkeys(actors) if paths]
        await results(calls, self._config.timeouts.load, "fetching weights from the head")

    def _placements(self) -> list[tuple[Any, ModelPlan, int]]:
        """Each rank of each model, with its actor."""
        placements = [(actor, self.topology.target, rank) for rank, actor in enumerate(self.ranks)]
        placements += [(self.drafter, self._own_draft, 0)] if self._own_draft else []
        return placements + ([(self.reward, self.topology.reward, 0)] if self.topology.reward else [])

    def _size(self, memories: list[Memory]) -> int:
        """Count the target's blocks, given the memory of each of the `_placements`."""
        housed = [(memory, *each[1:]) for memory, each in zip(memories, self._placements(), strict=True)]
        blocks, self._draft_blocks = replica_blocks(self._config, self.topology, housed)
        return blocks

    def _blocks_of(self, actor: Any) -> int:
        return min(self.blocks, self._draft_blocks) if actor is self.drafter and self._draft_blocks else self.blocks

    async def _allocate(self, actors: list[Any]) -> list[list[str]]:
        calls = [each.allocate.remote(self._blocks_of(each), self.blocks) for each in actors]
        return await results(calls, self._config.timeouts.load, "warming up")

    async def _identify(self, kernels: dict[tuple[Any, str], str]) -> Identity:
        """Identify each model that decides tokens, as a drafter does only under a reward. All ranks must agree."""
        topology = self.topology
        models = [(actor, "target", topology.target) for actor in self.ranks]
        models += [(self.drafter, "drafter", topology.draft)] if topology.draft and self._config.reward.on else []
        models += [(self.reward, "reward", topology.reward)] if topology.reward else []
        calls = [actor.identify.remote(plan, role, kernels.get((actor, role))) for actor, role, plan in models]
        identity: Identity = {}
        for found in await results(calls, self._config.timeouts.load, "fetching and identifying the weights"):
            require_same(identity, found, "One rank", "another")
            identity |= found
        return identity

    async def _ask(self, calls: list[Any]) -> list[Any]:
        return await results(calls, self._config.timeouts.job, "starting the workers")

    async def _start_drafter(self) -> None:
        bundle = self.topology.draft_bundle
        (self.drafter,) = await self._start("drafter", [bundle], "PACK") if bundle else self.ranks[:1]

    def _load_drafter(self) -> list[Any]:
        plan = self._own_draft
        return [self.drafter.load_draft.remote(plan, self._vocabulary, self._blocks_of(self.drafter))] if plan else []

    async def _start(self, role: str, bundles: list[dict[str, float]], strategy: str) -> list[Any]:
        if role not in self._reservations:
            self._reservations[role] = await reserve(bundles, strategy, self._config.timeouts.placement)
        return [_worker(self._reservations[role], index, bundle) for index, bundle in enumerate(bundles)]


def in_gpu_order(locations: list[tuple[str, str]]) -> tuple[list[int], list[list[str]]]:
    """Order actors by their nodes and GPUs, as NCCL expects of ranks. Also returns, in that order, each node's GPUs.

    The first actor's node stays first, as the coordinator is there.
    """
    nodes = [node for node, _ in locations]
    ordered = sorted(locations, key=lambda each: (nodes.index(each[0]), len(each[1]), each[1]))
    visible = [[gpu for other, gpu in ordered if other == node] for node, _ in ordered]
    return [locations.index(each) for each in ordered], visible


def _worker(reservation: PlacementGroup, index: int, bundle: dict[str, float]) -> Any:
    return ray.remote(WorkerActor).options(**in_bundle(reservation, index, bundle)).remote()
