"""One replica's workers: the target's ranks in a placement group, the drafter and a reward."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rayspec.actors.worker.actor import CHANNEL_METHODS, ChannelMethod, WorkerActor
from rayspec.actors.worker.messages import WorkerLocation
from rayspec.actors.worker.pool_actor import PoolActor
from rayspec.cluster.calls import Handle, Result, await_result, await_results, remote
from rayspec.cluster.placement_groups import Bundle, in_bundle, reserve
from rayspec.cluster.step_socket import Channel
from rayspec.config.settings import Config
from rayspec.errors import RayspecError
from rayspec.planning.topology import Topology
from rayspec.protocol import decode, encode

logger = logging.getLogger("rayspec")

WorkerHandle = Handle[WorkerActor]


class WorkerGroup:
    """Starts and stops a replica's workers, and carries steps to them. A `ModelLoader` gives them their models."""

    def __init__(
        self, config: Config, topology: Topology, reservation: PlacementGroup | None = None, replica_id: int = 0
    ) -> None:
        """The ranks go in `reservation`. Without one, the group makes its own."""
        self.topology = topology
        self.replica_id = replica_id
        self.ranks: list[WorkerHandle] = []
        # A colocated drafter is the first rank. Without a draft model, there is no drafter.
        self.drafter: WorkerHandle | None = None
        self.reward: WorkerHandle | None = None
        # Loading takes this lock, and so does a ping, because a worker that is loading answers late.
        self.loading_lock = asyncio.Lock()

        self._config = config
        self._channels: dict[WorkerHandle, Channel] = {}
        self._reservations: dict[str, PlacementGroup] = {}
        if reservation:
            self._reservations["target"] = reservation
        # The pool's actor knows this replica by this id.
        self._pool_client_id: str | None = None

    @property
    def kv_workers(self) -> list[WorkerHandle]:
        """The workers that keep something in the target's KV blocks: the ranks, and then a dedicated draft head."""
        workers = list(self.ranks)
        proposer = self.topology.proposer
        if self.drafter and self.topology.draft_bundle and proposer and proposer.reads_target:
            workers.append(self.drafter)
        return workers

    # Starting and stopping

    async def start(self) -> None:
        """Start the workers, which have no models yet."""
        topology = self.topology
        rank_bundles = [topology.rank_bundle] * topology.target.ranks
        self.ranks = await self._start_workers("target", rank_bundles, topology.strategy)
        if topology.target.device == "cuda":
            await self._order_ranks_by_gpu()

        # The router starts the actors of a pool.
        if topology.draft and not topology.pool:
            await self._start_drafter()

        if topology.reward and topology.reward.device == "cuda":
            (self.reward,) = await self._start_workers("reward", [topology.rank_bundle], "PACK")
        elif self._config.reward.has_actor:
            self.reward = _start_worker(self._reservations["target"], 0, {"CPU": 0})

    async def restart_drafter(self) -> None:
        """Start an empty actor in place of a dedicated drafter."""
        self._close_drafter_channel()
        reservation = self._reservations.pop("drafter", None)
        if reservation:
            remove_placement_group(reservation)
        await self._start_drafter()

    async def attach_to_pool(self, actor: Handle[PoolActor]) -> None:
        """Draft on this actor of the pool. The actor forgets anything that it had of this replica."""
        self._close_drafter_channel()
        self.drafter = actor
        call = remote(actor, PoolActor.attach, self.replica_id)
        self._pool_client_id = await await_result(call, self._config.timeouts.stall, "drafting")
        await self.open_channels([actor])

    async def open_channels(self, workers: Iterable[WorkerHandle | None]) -> None:
        """Connect by socket to those of these workers that are on this node."""
        for worker in workers:
            if worker is None or worker in self._channels:
                continue
            (path,) = await self.await_setup([remote(worker, WorkerActor.open_channel)])
            if path is None:
                continue
            channel = await Channel.connect(path)
            if channel:
                self._channels[worker] = channel

    def stop(self) -> None:
        """End the workers. Removing a placement group kills its actors."""
        while self._reservations:
            # The target's group goes last, because the coordinator that runs this code lives in it.
            _, reservation = self._reservations.popitem()
            remove_placement_group(reservation)

    # Asking the workers

    async def await_setup(self, calls: Sequence[Awaitable[Result]]) -> list[Result]:
        """Await the short calls that set the workers up."""
        return await await_results(calls, self._config.timeouts.job, "starting the workers")

    async def free_host_bytes(self) -> int:
        """Return the free host memory that each rank can count on."""
        memories = await self.await_setup([remote(rank, WorkerActor.memory, "cpu") for rank in self.ranks])
        ranks_by_node = Counter(memory.name for memory in memories)
        most_ranks_on_a_node = max(ranks_by_node.values()) * self.topology.sharing
        return min(memory.free_bytes for memory in memories) // most_ranks_on_a_node

    async def ping(self, workers: list[WorkerHandle]) -> str | None:
        """Return why one of these idle workers does not answer, or None if all of them do."""
        async with self.loading_lock:
            calls = [remote(worker, WorkerActor.pid) for worker in workers]
            try:
                await await_results(calls, self._config.timeouts.stall, "idle")
            except RayspecError as error:
                logger.info("An idle actor did not answer.", exc_info=True)
                return str(error)
        return None

    # Steps

    def send(self, role: str, message: object) -> list[Awaitable[bytes]]:
        """Send a step to the workers of a role, and return the calls. The first call gives the step's output."""
        if role == "target":
            calls = [self.call_in_order(self.ranks[0], WorkerActor.step, encode(message))]
            for rank in self.ranks[1:]:
                calls.append(self.call_in_order(rank, WorkerActor.follow, b""))
            return calls

        if role == "drafter":
            assert self.drafter
            if self._pool_client_id:
                message = [self._pool_client_id, message]
            return [self.call_in_order(self.drafter, WorkerActor.draft, encode(message))]

        assert self.reward
        return [remote(self.reward, WorkerActor.score, encode(message))]

    async def receive(self, role: str, calls: list[Awaitable[bytes]], seconds: float | None = None) -> Any:
        """Wait for the calls that `send` returned, and return the step's output."""
        doing = "scoring a step" if role == "reward" else "running the model"
        answers = await await_results(calls, seconds or self._config.timeouts.job, doing)
        output = decode(answers[0])
        if role == "target" and output.hidden_states:
            # A dedicated draft head must get the hidden states ahead of any step that needs them.
            assert self.drafter
            self.call_in_order(self.drafter, WorkerActor.store_hidden_states, encode(output.hidden_states))
        return output

    def call_in_order(self, worker: WorkerHandle, method: ChannelMethod, payload: bytes) -> Awaitable[bytes]:
        """Call one of a worker's `CHANNEL_METHODS`. The worker runs those in the order of their calls."""
        channel = self._channels.get(worker)
        if channel:
            return channel.call(CHANNEL_METHODS.index(method), payload)
        return remote(worker, method, payload)

    async def _order_ranks_by_gpu(self) -> None:
        """Number the ranks in the order of their GPUs, and let each rank see the other GPUs of its node."""
        locations = await self.await_setup([remote(rank, WorkerActor.location) for rank in self.ranks])
        rank_at = dict(zip(locations, self.ranks, strict=True))
        locations = in_gpu_order(locations)
        self.ranks = [rank_at[location] for location in locations]

        calls = []
        for location in locations:
            gpu_ids = [peer.gpu_id for peer in locations if peer.node_id == location.node_id]
            calls.append(remote(rank_at[location], WorkerActor.set_visible_gpus, gpu_ids))
        await self.await_setup(calls)

    async def _start_drafter(self) -> None:
        bundle = self.topology.draft_bundle
        if bundle:
            (self.drafter,) = await self._start_workers("drafter", [bundle], "PACK")
        else:
            self.drafter = self.ranks[0]

    async def _start_workers(self, role: str, bundles: list[Bundle], strategy: str) -> list[WorkerHandle]:
        if role not in self._reservations:
            self._reservations[role] = await reserve(bundles, strategy, self._config.timeouts.placement)
        reservation = self._reservations[role]
        return [_start_worker(reservation, index, bundle) for index, bundle in enumerate(bundles)]

    def _close_drafter_channel(self) -> None:
        if self.drafter in self._channels:
            self._channels.pop(self.drafter).close()


def in_gpu_order(locations: list[WorkerLocation]) -> list[WorkerLocation]:
    """Sort workers by their nodes and then by their GPUs, as NCCL expects of ranks.

    The first worker's node stays first, because the coordinator is there.
    """
    node_ids = [location.node_id for location in locations]

    def sort_key(location: WorkerLocation) -> tuple[int, int, str]:
        # A GPU's id is text, so its length must come first for "2" to sort before "10".
        return node_ids.index(location.node_id), len(location.gpu_id), location.gpu_id

    return sorted(locations, key=sort_key)


def _start_worker(reservation: PlacementGroup, index: int, resources: Bundle) -> WorkerHandle:
    options = in_bundle(reservation, index, resources)
    return ray.remote(WorkerActor).options(**options).remote()
