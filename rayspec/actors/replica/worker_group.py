"""One replica's workers: the target's ranks in a placement group, the drafter and a reward."""

import asyncio
from collections import Counter
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rayspec.actors.worker.actor import CHANNEL_METHODS, WorkerActor
from rayspec.cluster.calls import results
from rayspec.cluster.placement_groups import in_bundle, reserve
from rayspec.cluster.step_socket import Channel
from rayspec.config.settings import Config
from rayspec.planning.topology import Topology
from rayspec.protocol import decode, encode


class WorkerGroup:
    """Starts and stops the actors, and carries calls to them. A `ModelLoader` gives them their models."""

    def __init__(
        self, config: Config, topology: Topology, reservation: PlacementGroup | None = None, replica: int = 0
    ) -> None:
        """The ranks go in `reservation`. Without one, the group makes its own."""
        self.topology = topology
        self.replica = replica
        self.ranks: list[Any] = []
        self.drafter: Any = None
        self.reward: Any = None
        self.busy = asyncio.Lock()  # held while workers load, and while they are pinged
        self._config = config
        self._channels: dict[Any, Channel] = {}  # by worker
        self._reservations: dict[str, PlacementGroup] = {"target": reservation} if reservation else {}
        self._client = ""  # its name at the pool's actor

    @property
    def holders(self) -> list[Any]:
        """The workers that keep something in the target's blocks."""
        proposer, dedicated = self.topology.proposer, self.topology.draft_bundle
        return self.ranks + [self.drafter] * bool(dedicated and proposer and proposer.reads_target)

    async def start(self) -> None:
        topology = self.topology
        self.ranks = await self._start("target", [topology.rank_bundle] * topology.target.ranks, topology.strategy)
        if topology.target.device == "cuda":
            locations = await self.ask([each.location.remote() for each in self.ranks])
            order, visible = in_gpu_order(locations)
            self.ranks = [self.ranks[index] for index in order]
            await self.ask([actor.see.remote(gpus) for actor, gpus in zip(self.ranks, visible, strict=True)])
        if topology.draft and not topology.pool:  # the router starts the pool's actors
            await self._start_drafter()
        if topology.reward and topology.reward.device == "cuda":
            (self.reward,) = await self._start("reward", [topology.rank_bundle], "PACK")
        elif self._config.reward.has_actor:
            self.reward = _worker(self._reservations["target"], 0, {"CPU": 0})

    async def restart_drafter(self) -> None:
        """Start an empty actor in place of a dedicated drafter."""
        self._channels.pop(self.drafter, None)
        if old := self._reservations.pop("drafter", None):
            remove_placement_group(old)
        await self._start_drafter()

    async def attach_drafter(self, actor: Any) -> None:
        """Draft on this actor of the pool, which then holds nothing of this replica's."""
        if old := self._channels.pop(self.drafter, None):
            old.close()
        stall, self.drafter = self._config.timeouts.stall, actor
        (self._client,) = await results([actor.attach.remote(self.replica)], stall, "drafting")
        await self.open_channels([actor])

    async def free_host_bytes(self) -> int:
        """The free host memory for each rank."""
        memories = await self.ask([each.memory.remote("cpu") for each in self.ranks])
        ranks = max(Counter(each.name for each in memories).values()) * self.topology.sharing
        return min(each.free_bytes for each in memories) // ranks

    async def open_channels(self, workers: list[Any]) -> None:
        """Connect to the workers on this node."""
        for worker in dict.fromkeys(filter(None, workers)):
            (path,) = await self.ask([worker.open_channel.remote()])
            if path and (channel := await Channel.connect(path)):
                self._channels[worker] = channel

    async def ask(self, calls: list[Any]) -> list[Any]:
        """Await the short calls that set the workers up."""
        return await results(calls, self._config.timeouts.job, "starting the workers")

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

    async def _start_drafter(self) -> None:
        bundle = self.topology.draft_bundle
        (self.drafter,) = await self._start("drafter", [bundle], "PACK") if bundle else self.ranks[:1]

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
