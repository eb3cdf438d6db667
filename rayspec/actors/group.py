"""One replica's workers: the target's ranks in a placement group, the drafter and a reward."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rayspec.actors.calls import results
from rayspec.actors.channel import Channel
from rayspec.actors.identity import Identity, require_same
from rayspec.actors.memory import cache_blocks
from rayspec.actors.reservations import in_bundle, reserve
from rayspec.actors.topology import Topology
from rayspec.actors.worker import CHANNEL_METHODS, WorkerActor
from rayspec.config.settings import Config
from rayspec.protocol import BLOCK_SIZE, Vocabulary, decode, encode


@dataclass(slots=True, frozen=True)
class Loaded:
    max_model_len: int
    kv_cache_tokens: int
    kernels: str
    warnings: tuple[str, ...]
    identity: Identity


class WorkerGroup:
    def __init__(
        self,
        config: Config,
        topology: Topology,
        vocabulary: Vocabulary,
        reservation: PlacementGroup | None = None,
        replica: int = 0,
    ) -> None:
        """The ranks go in `reservation`. Without one, the group makes its own."""
        self.topology = topology
        self.ranks: list[Any] = []
        self.drafter: Any = None
        self.reward: Any = None
        self.blocks = 0
        self._config = config
        self._vocabulary = vocabulary
        self._channels: dict[Any, Channel] = {}  # by worker
        self._reservations: dict[str, PlacementGroup] = {"target": reservation} if reservation else {}
        self._replica = replica
        self._own_draft = None if topology.pool else topology.draft  # the router starts the pool's
        self._client = ""  # its name at the pool's actor

    @property
    def holders(self) -> list[Any]:
        """The workers that keep something in the target's blocks."""
        proposer, dedicated = self.topology.proposer, self.topology.draft_bundle
        return self.ranks + [self.drafter] * bool(dedicated and proposer and proposer.reads_target)

    async def start(self) -> None:
        topology = self.topology
        self.ranks = await self._start("target", [topology.rank_bundle] * topology.target.ranks, topology.strategy)
        if self._own_draft:
            await self._start_drafter()
        if topology.reward and topology.reward.device == "cuda":
            (self.reward,) = await self._start("reward", [topology.rank_bundle], "PACK")
        elif self._config.reward.has_actor:
            self.reward = _worker(self._reservations["target"], 0, {"CPU": 0})
        if topology.target.device == "cuda":
            locations = await self._ask([each.location.remote() for each in self.ranks])
            visible = [[gpu for other, gpu in locations if other == node] for node, _ in locations]
            await self._ask([actor.see.remote(gpus) for actor, gpus in zip(self.ranks, visible, strict=True)])

    async def place(self) -> int:
        """Start the actors and size the cache. Fails before any weights are fetched if they cannot fit."""
        await self.start()
        placements = [(actor, self.topology.target, rank) for rank, actor in enumerate(self.ranks)]
        placements += [(self.drafter, self._own_draft, 0)] if self._own_draft else []
        placements += [(self.reward, self.topology.reward, 0)] if self.topology.reward else []
        memories = await self._ask([actor.memory.remote(plan.device) for actor, plan, _ in placements])
        housed = [(memory, *placement[1:]) for memory, placement in zip(memories, placements, strict=True)]
        self.blocks = cache_blocks(self._config, housed, self.topology.sharing)
        return self.blocks

    async def load(self, expected: Identity | None = None) -> Loaded:
        """Load the weights, unless they differ from `expected`, the identity of the engine's other replicas."""
        topology, timeouts, others = self.topology, self._config.timeouts, "the engine's earlier replicas"
        before = await self._identify({})
        require_same(expected or {}, before, "This replica", others)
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
        reports = await results(calls + self._load_drafter(), timeouts.load, "loading the models")
        roles = [(actor, "target") for actor in self.ranks] + [(self.reward, "reward")] * bool(self.reward)
        roles += [(self.drafter, "drafter")] * bool(self._own_draft)
        identity = await self._identify({role: kernels for role, (kernels, _) in zip(roles, reports, strict=True)})
        require_same(before, identity, "The model that was loaded", "the one that was there before loading")
        require_same(expected or {}, identity, "This replica", others)
        cache_tokens = self.blocks * BLOCK_SIZE
        warnings = [*topology.warnings, *dict.fromkeys(warning for _, some in reports for warning in some)]
        if cache_tokens < topology.target.max_positions and not self._config.target.kv_cache_tokens:
            warnings.append(f"Free memory limits the context to {cache_tokens} tokens. See target.kv_cache_tokens.")
        return Loaded(
            min(topology.target.max_positions, cache_tokens), cache_tokens, reports[0][0], tuple(warnings), identity
        )

    async def replace_drafter(self) -> None:
        """Start and load a dedicated drafter in place of one that has failed."""
        self._channels.pop(self.drafter, None)
        if old := self._reservations.pop("drafter", None):
            remove_placement_group(old)
        await self._start_drafter()
        await results(self._load_drafter(), self._config.timeouts.load, "loading the drafter")
        await self.open_channels([self.drafter])

    async def attach_drafter(self, actor: Any) -> None:
        """Draft on this actor of the pool, which then holds nothing of this replica's."""
        if old := self._channels.pop(self.drafter, None):
            old.close()
        stall, self.drafter = self._config.timeouts.stall, actor
        (self._client,) = await results([actor.attach.remote(self._replica)], stall, "drafting")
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
        return [self.drafter.load_draft.remote(plan, self._vocabulary, self.blocks)] if plan else []

    async def _start(self, role: str, bundles: list[dict[str, float]], strategy: str) -> list[Any]:
        if role not in self._reservations:
            self._reservations[role] = await reserve(bundles, strategy, self._config.timeouts.placement)
        return [_worker(self._reservations[role], index, bundle) for index, bundle in enumerate(bundles)]


def _worker(reservation: PlacementGroup, index: int, bundle: dict[str, float]) -> Any:
    return ray.remote(WorkerActor).options(**in_bundle(reservation, index, bundle)).remote()
