"""One replica's workers: the target's ranks in a placement group, and the drafter."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayspec.actors.calls import results
from rayspec.actors.memory import cache_blocks
from rayspec.actors.topology import Topology
from rayspec.actors.worker import Worker
from rayspec.config import Config
from rayspec.errors import ResourceError
from rayspec.protocol import BLOCK_SIZE, DraftJob, Job, Reply, Vocabulary, decode, encode


@dataclass(slots=True, frozen=True)
class Loaded:
    max_model_len: int
    kv_cache_tokens: int
    kernels: str
    warnings: tuple[str, ...]


class WorkerGroup:
    def __init__(self, config: Config, topology: Topology, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._config = config
        self.topology = topology
        self._reservations: list[PlacementGroup] = []
        self.ranks: list[Any] = []
        self.drafter: Any = None
        self.blocks = 0

    async def start(self) -> None:
        topology = self.topology
        strategy = "STRICT_PACK" if topology.one_node else "PACK"
        self.ranks = await self._start([topology.rank_bundle] * topology.target.ranks, strategy)
        if topology.draft:
            (self.drafter,) = (
                await self._start([topology.draft_bundle], "PACK") if topology.draft_bundle else self.ranks[:1]
            )
        if topology.target.device == "cuda":
            seats = await results([each.seat.remote() for each in self.ranks], self._config.timeouts.job, "starting")
            calls = [
                actor.see.remote([gpu for other, gpu in seats if other == node])
                for actor, (node, _) in zip(self.ranks, seats, strict=True)
            ]
            await results(calls, self._config.timeouts.job, "starting")

    async def place(self) -> None:
        """Start the actors and size the cache. Fails before any weights are fetched if they cannot fit."""
        await self.start()
        tenants = [(actor, self.topology.target, rank) for rank, actor in enumerate(self.ranks)]
        tenants += [(self.drafter, self.topology.draft, 0)] if self.topology.draft else []
        calls = [actor.memory.remote(plan.device) for actor, plan, _ in tenants]
        memories = await results(calls, self._config.timeouts.job, "starting the workers")
        self.blocks = cache_blocks(
            self._config, [(m, *tenant[1:]) for m, tenant in zip(memories, tenants, strict=True)]
        )

    async def load(self) -> Loaded:
        topology, timeouts = self.topology, self._config.timeouts
        (rendezvous,) = await results([self.ranks[0].rendezvous.remote(topology.one_node)], timeouts.job, "starting")
        calls = [
            actor.load_target.remote(topology.target, self._vocabulary, self.blocks, rank, rendezvous, timeouts.job)
            for rank, actor in enumerate(self.ranks)
        ]
        if topology.draft:
            calls.append(self.drafter.load_draft.remote(topology.draft, self._vocabulary, self.blocks))
        reports = await results(calls, timeouts.load, "loading the models")
        cache_tokens = self.blocks * BLOCK_SIZE
        warnings = [*topology.warnings, *dict.fromkeys(warning for _, some in reports for warning in some)]
        if cache_tokens < topology.target.max_positions and not self._config.target.kv_cache_tokens:
            warnings.append(f"Free memory limits the context to {cache_tokens} tokens. See target.kv_cache_tokens.")
        return Loaded(min(topology.target.max_positions, cache_tokens), cache_tokens, reports[0][0], tuple(warnings))

    def send(self, job: Job) -> list[Any]:
        payload = encode(job)
        if isinstance(job, DraftJob):
            return [self.drafter.draft.remote(payload)]
        return [actor.verify.remote(payload) for actor in self.ranks]

    async def receive(self, calls: list[Any]) -> Reply:
        reply: Reply = decode((await results(calls, self._config.timeouts.job, "running the model"))[0])
        return reply

    async def check_target(self) -> None:
        await results([actor.pid.remote() for actor in self.ranks], self._config.timeouts.job, "idle")

    def stop(self) -> None:
        """Removing a placement group kills its actors."""
        while self._reservations:
            remove_placement_group(self._reservations.pop())

    async def _start(self, bundles: list[dict[str, float]], strategy: str) -> list[Any]:
        reservation = placement_group(bundles, strategy)
        self._reservations.append(reservation)
        seconds = self._config.timeouts.placement
        try:
            await asyncio.wait_for(reservation.ready(), seconds)
        except TimeoutError:
            free = {name: amount for name, amount in ray.available_resources().items() if name in ("CPU", "GPU")}
            raise ResourceError(
                f"Ray could not reserve {len(bundles)} x {bundles[0]} in {seconds:g} s; {free or 'nothing'} is free. "
                "Free some devices, ask for fewer, or raise timeouts.placement."
            ) from None
        return [
            ray.remote(Worker)
            .options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation, index),
            )
            .remote()
            for index, bundle in enumerate(bundles)
        ]
