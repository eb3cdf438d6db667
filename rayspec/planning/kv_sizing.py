"""Checks that the weights fit, and sizes the KV cache and its swap space from what is left."""

import bisect
import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from rayspec.config.settings import Config
from rayspec.errors import ResourceError
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.roofline import least_swap
from rayspec.planning.topology import Topology
from rayspec.protocol import BLOCK_SIZE, PassCost, blocks_for
from rayspec.scheduler.limits import Limits

# Activations, logits, a tensor on its way in, graphs and NCCL. On a GPU this is only the estimate before the download.
_WORKING_BYTES = {"cpu": 512 << 20, "cuda": 3 << 30}
_CACHE_SHARE = {"cpu": 0.4, "cuda": 0.85}  # of what the weights leave; host memory has other users
_FULL = "has no room for a KV cache beside the weights and the largest step, which scheduler.prompt_chunk sets"
_ADAPTER_MARGIN = 512 << 20  # Adapters leave this much free, or half of what the cache leaves if that is less.
_SWAP_BYTES = 4 << 30  # for each rank
_SWAP_SHARE = 0.25  # of the host's free memory


@dataclass(slots=True, frozen=True)
class Memory:
    name: str  # equal for workers that draw on the same memory
    free_bytes: int
    measured: bool = False  # the weights and the peak of a warm-up have been taken off


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    try:  # a container's limit; its page cache gives way, so only anonymous memory counts as used
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return free


def local_gpu_problem() -> str | None:
    """Why torch in this process cannot use a GPU that Ray has counted."""
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if not torch.cuda.is_available():
        return f"torch needs an NVIDIA GPU with a driver for CUDA {torch.version.cuda}, and finds none"
    return None


def cache_blocks(config: Config, placements: list[tuple[Memory, ModelPlan, int]], sharing: int = 1) -> int:
    """Return how many KV blocks each model gets, given where each rank of each model lives, the target's first.

    `sharing` replicas divide that memory among them.
    """
    target = placements[0][1]
    measured = placements[0][0].measured
    working = 0 if measured else _WORKING_BYTES[target.device]
    shared = defaultdict(list)
    for memory, plan, rank in placements:
        unloaded = 0 if measured else plan.weight_bytes()
        shared[memory.name].append((memory.free_bytes // sharing, unloaded, (plan, rank)))

    asked = config.target.kv_cache_tokens
    least = asked or config.target.max_model_len or BLOCK_SIZE
    blocks = config.scheduler.max_running * blocks_for(target.max_positions)
    if hybrid_cache := target.hybrid_cache:  # the pages grow with the blocks
        blocks = max(blocks, math.ceil(hybrid_cache.most / hybrid_cache.per_block))
    for name, residents in shared.items():
        frees, weights, caches = zip(*residents, strict=True)
        left, size = min(frees) - sum(weights) - working, functools.partial(_cache_bytes, caches)
        if left < size(1):
            needs = f"needs {_gb(sum(weights) + working)} for the weights and has {_gb(min(frees))} free"
            raise ResourceError(
                f"{target.spec.source} does not fit: {name} {_FULL if measured else needs}. "
                "Use a smaller model, or more devices with target.tensor_parallel."
            )
        if left < size(blocks_for(least)):
            key, fitting = "kv_cache_tokens" if asked else "max_model_len", _fitting(size, left, blocks_for(least))
            raise ResourceError(
                f"A KV cache of {least} tokens needs {_gb(size(blocks_for(least)))}, and the weights leave {_gb(left)} "
                f"on {name}. Lower target.{key} to {fitting * BLOCK_SIZE} or less."
            )
        blocks = _fitting(size, left * _CACHE_SHARE[target.device], blocks)
    return blocks_for(asked) if asked else max(blocks, blocks_for(least))


def _cache_bytes(caches: Sequence[tuple[ModelPlan, int]], blocks: int) -> int:
    return sum(plan.cache_bytes(blocks, rank) for plan, rank in caches)


def _fitting(size: Callable[[int], int], room: float, most: int) -> int:
    """The most blocks, up to `most`, whose caches fit in `room` bytes."""
    return bisect.bisect(range(1, most + 1), room, key=size)


def pool_blocks(config: Config, memory: Memory, plan: ModelPlan, actors: int, sharing: int = 1) -> int:
    """Return how many KV blocks each of several draft actors gets: as many as fit, up to what its replicas can use."""
    served, per_token = -(-config.most_decoders // actors), plan.kv_bytes_per_token(0)
    needed = 0 if memory.measured else plan.weight_bytes() + _WORKING_BYTES[plan.device]
    left = (memory.free_bytes // sharing - needed) * _CACHE_SHARE[plan.device]
    if left < BLOCK_SIZE * per_token:
        needs = f"needs {_gb(needed)} for the weights and has {_gb(memory.free_bytes // sharing)} free"
        raise ResourceError(
            f"{plan.spec.source} does not fit: {memory.name} {_FULL if memory.measured else needs}. "
            "Use a smaller draft model, or a larger device."
        )
    tokens = config.target.kv_cache_tokens or config.scheduler.max_running * plan.max_positions
    return min(served * blocks_for(tokens), int(left / per_token) // BLOCK_SIZE)


def replica_blocks(
    config: Config, topology: Topology, placements: list[tuple[Memory, ModelPlan, int]]
) -> tuple[int, int | None]:
    """Return the blocks of a replica's target, and those that fit on its drafter's GPU if it may have fewer.

    A drafter on a GPU of its own does not limit the target, unless it uses the target's block ids or decides tokens.
    """
    proposer, ranks = topology.proposer, topology.target.ranks
    on_own_gpu = topology.placement == "dedicated" and topology.target.device == "cuda"
    if not (on_own_gpu and proposer) or proposer.reads_target or config.reward.on:
        return cache_blocks(config, placements, topology.sharing), None
    memory, plan, _ = placements[ranks]
    return cache_blocks(config, placements[:ranks]), pool_blocks(config, memory, plan, config.most_decoders)


def require_room(blocks: int, fitting: int) -> None:
    """Refuse a later replica whose cache of `blocks` would take more than half the margin that `fitting` leaves."""
    if blocks > fitting * (1 + 1 / _CACHE_SHARE["cuda"]) / 2:
        raise ResourceError(
            f"This replica's GPUs have room for a KV cache of {fitting * BLOCK_SIZE} tokens, and the engine's others "
            f"have {blocks * BLOCK_SIZE}. End the other programs on them, or lower target.kv_cache_tokens."
        )


def adapter_room(placements: list[tuple[Memory, ModelPlan, int]], blocks: int, sharing: int) -> dict[str, int]:
    """Return the bytes that a replica's adapters may take in each memory, by its name.

    The memories are as they were measured right after the caches were allocated. `sharing` replicas divide them.
    """
    spare = {memory.name: memory.free_bytes // sharing for memory, _, _ in placements}
    for memory, plan, rank in placements:
        if plan.device == "cpu":  # The host counts a cache as free memory until the cache fills.
            spare[memory.name] -= plan.cache_bytes(blocks, rank)
    return {name: max(0, size - min(_ADAPTER_MARGIN, size // 2)) for name, size in spare.items()}


def require_adapter_room(ranks: list[Memory], room: dict[str, int], added: int, held: int, sharing: int) -> None:
    """Refuse an adapter that would take `added` bytes on each rank, beside the `held` bytes of the other adapters."""
    residents = Counter(memory.name for memory in ranks)
    for memory in ranks:
        count = residents[memory.name]
        left = min(room[memory.name] - count * held, memory.free_bytes // sharing)
        if count * added > left:
            raise ResourceError(
                f"The adapter needs up to {count * added / 1e6:.1f} MB, and {memory.name} has {max(0, left) / 1e6:.1f} "
                "MB left beside the KV cache. Remove another adapter, or start with a lower target.kv_cache_tokens."
            )


def with_swap(limits: Limits, config: Config, cost: PassCost, token_bytes: int, free_bytes: float) -> Limits:
    """Add the host memory for paused requests' KV to a replica's limits. Both sizes are those of one rank."""
    asked, block_bytes = config.scheduler.swap_space, BLOCK_SIZE * token_bytes
    if asked == "auto":
        size = min(
            _SWAP_BYTES,
            (limits.blocks + limits.hybrid_blocks * limits.state_blocks) * block_bytes,
            _SWAP_SHARE * free_bytes,
        )
    elif (size := asked * 2**30) > free_bytes:
        raise ResourceError(
            f"scheduler.swap_space is {asked:g} GiB, and the host has {free_bytes / 2**30:.1f} free for each rank. "
            "Lower it."
        )
    return dataclasses.replace(
        limits,
        swap_blocks=int(size // block_bytes),
        least_swap=least_swap(cost, token_bytes),
        block_bytes=block_bytes * config.target.tensor_parallel,
    )


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
