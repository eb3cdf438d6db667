"""Checks that the weights fit, and sizes the KV cache and its swap space from the memory that is left."""

import bisect
import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from rayspec.config.settings import Config
from rayspec.errors import ResourceError
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.reward import drafter_decides_tokens
from rayspec.planning.roofline import min_tokens_to_swap
from rayspec.planning.topology import Topology
from rayspec.protocol import BLOCK_SIZE, PassCost, blocks_for
from rayspec.scheduler.limits import Limits

# This much memory is set aside for activations, logits, a tensor that is being loaded, CUDA graphs and NCCL.
# On a GPU, it is only the estimate that is used before the download. A measurement replaces it.
_WORKING_BYTES = {"cpu": 512 << 20, "cuda": 3 << 30}

# The KV cache takes this share of the memory that the weights leave. Host memory also has other users.
_CACHE_SHARE = {"cpu": 0.4, "cuda": 0.85}

# Adapters leave this much memory free, or half of what the KV cache leaves if that is less.
_ADAPTER_MARGIN_BYTES = 512 << 20

# With `swap_space=auto`, each rank takes at most this many bytes, and at most this share of the host's free memory.
_MAX_AUTO_SWAP_BYTES = 4 << 30
_MAX_AUTO_SWAP_SHARE = 0.25


@dataclass(slots=True, frozen=True)
class Memory:
    """The free memory that a worker reports: that of its GPU, or of its host."""

    name: str  # Workers that draw on the same memory report the same name.
    free_bytes: int
    measured: bool = False  # If true, `free_bytes` is what the weights and the peak of a warm-up left.


# One rank of one model, as the memory that the rank lives in, the model's plan and the rank's number.
RankPlacement = tuple[Memory, ModelPlan, int]


@dataclass(slots=True)
class _MemoryBudget:
    """One replica's share of one memory, and the ranks that keep their weights and KV caches in that share."""

    name: str
    free_bytes: int
    # The weights and the working memory still need this much. It is 0 if the memory was measured after loading.
    reserved_bytes: int
    plans_and_ranks: list[tuple[ModelPlan, int]] = field(default_factory=list)

    @property
    def available_bytes(self) -> int:
        return self.free_bytes - self.reserved_bytes

    def cache_bytes(self, num_blocks: int) -> int:
        """Return the size of all the ranks' KV caches, if each has this many blocks."""
        return sum(plan.cache_bytes(num_blocks, rank) for plan, rank in self.plans_and_ranks)

    def blocks_that_fit(self, num_bytes: float, max_blocks: int) -> int:
        """Return the most blocks, up to `max_blocks`, for which all the ranks' KV caches fit in `num_bytes`."""
        return bisect.bisect(range(1, max_blocks + 1), num_bytes, key=self.cache_bytes)


def replica_blocks(config: Config, topology: Topology, placements: list[RankPlacement]) -> tuple[int, int | None]:
    """Return the target's number of KV blocks, and the drafter's number if the drafter may have fewer.

    `placements` lists the target's ranks first, and then the drafter.
    """
    if not _drafter_sizes_own_cache(config, topology):
        return cache_blocks(config, placements, topology.sharing), None

    num_ranks = topology.target.ranks
    num_target_blocks = cache_blocks(config, placements[:num_ranks])
    draft_memory, draft_plan, _ = placements[num_ranks]
    num_draft_blocks = pool_blocks(config, draft_memory, draft_plan, actors=config.most_decoders)
    return num_target_blocks, num_draft_blocks


def cache_blocks(config: Config, placements: list[RankPlacement], sharing: int = 1) -> int:
    """Return the number of KV blocks that each model of a replica gets.

    `placements` lists each rank of each model, the target's first. `sharing` replicas divide each memory among them.
    """
    first_memory, target, _ = placements[0]
    requested_tokens = config.target.kv_cache_tokens
    min_tokens = requested_tokens or config.target.max_model_len or BLOCK_SIZE

    num_blocks = _max_useful_blocks(config, target)
    for budget in _memory_budgets(placements, sharing):
        if budget.available_bytes < budget.cache_bytes(1):
            raise ResourceError(
                f"{target.spec.source} does not fit: {_describe_full_memory(budget, first_memory.measured)}. "
                "Use a smaller model, or more devices with target.tensor_parallel."
            )
        _require_room_for_tokens(config, budget, min_tokens)
        cache_share_bytes = budget.available_bytes * _CACHE_SHARE[target.device]
        num_blocks = budget.blocks_that_fit(cache_share_bytes, max_blocks=num_blocks)

    if requested_tokens:
        return blocks_for(requested_tokens)
    return max(num_blocks, blocks_for(min_tokens))


def pool_blocks(config: Config, memory: Memory, plan: ModelPlan, actors: int, sharing: int = 1) -> int:
    """Return the KV blocks of each of `actors` draft actors: as many as fit, up to what its replicas can use."""
    (budget,) = _memory_budgets([(memory, plan, 0)], sharing)
    cache_share_bytes = budget.available_bytes * _CACHE_SHARE[plan.device]
    block_bytes = plan.kv_block_bytes(0)
    if cache_share_bytes < block_bytes:
        raise ResourceError(
            f"{plan.spec.source} does not fit: {_describe_full_memory(budget, memory.measured)}. "
            "Use a smaller draft model, or a larger device."
        )
    num_fitting_blocks = int(cache_share_bytes / block_bytes)

    num_replicas_served = math.ceil(config.most_decoders / actors)
    tokens_per_replica = config.target.kv_cache_tokens or config.scheduler.max_running * plan.max_positions
    return min(num_replicas_served * blocks_for(tokens_per_replica), num_fitting_blocks)


def require_room(blocks: int, fitting: int) -> None:
    """Refuse a later replica that must allocate the engine's `blocks`, but would itself have chosen `fitting`.

    The replica may use up to half of the margin that a cache of `fitting` blocks would leave free.
    """
    max_blocks = fitting * (1 + 1 / _CACHE_SHARE["cuda"]) / 2
    if blocks > max_blocks:
        raise ResourceError(
            f"This replica's GPUs have room for a KV cache of {fitting * BLOCK_SIZE} tokens, and the engine's others "
            f"have {blocks * BLOCK_SIZE}. End the other programs on them, or lower target.kv_cache_tokens."
        )


def adapter_room(placements: list[RankPlacement], blocks: int, sharing: int) -> dict[str, int]:
    """Return the bytes that a replica's adapters may take in each memory, by the memory's name.

    The memories must be measured right after the KV caches are allocated. `sharing` replicas divide each memory.
    """
    spare_bytes = {memory.name: memory.free_bytes // sharing for memory, _, _ in placements}
    for memory, plan, rank in placements:
        if plan.device == "cpu":
            # The host counts a cache as free memory until the cache fills.
            spare_bytes[memory.name] -= plan.cache_bytes(blocks, rank)

    room = {}
    for name, num_bytes in spare_bytes.items():
        margin = min(_ADAPTER_MARGIN_BYTES, num_bytes // 2)
        room[name] = max(0, num_bytes - margin)
    return room


def require_adapter_room(ranks: list[Memory], room: dict[str, int], added: int, held: int, sharing: int) -> None:
    """Refuse an adapter that would take `added` bytes on each rank, beside the `held` bytes of the other adapters."""
    ranks_per_memory = Counter(memory.name for memory in ranks)
    for memory in ranks:
        num_ranks = ranks_per_memory[memory.name]
        needed_bytes = num_ranks * added
        available_bytes = min(room[memory.name] - num_ranks * held, memory.free_bytes // sharing)
        if needed_bytes > available_bytes:
            raise ResourceError(
                f"The adapter needs up to {needed_bytes / 1e6:.1f} MB, and {memory.name} has "
                f"{max(0, available_bytes) / 1e6:.1f} MB left beside the KV cache. "
                "Remove another adapter, or start with a lower target.kv_cache_tokens."
            )


def with_swap(limits: Limits, config: Config, cost: PassCost, token_bytes: int, free_bytes: float) -> Limits:
    """Add swap space, the host memory for paused requests' KV, to a replica's limits.

    `token_bytes` is one token's KV on one rank, and `free_bytes` is one rank's share of the host's free memory.
    """
    block_bytes = BLOCK_SIZE * token_bytes
    requested_gib = config.scheduler.swap_space
    if requested_gib == "auto":
        num_cache_blocks = limits.blocks + limits.hybrid_blocks * limits.state_blocks
        swap_bytes = min(_MAX_AUTO_SWAP_BYTES, num_cache_blocks * block_bytes, _MAX_AUTO_SWAP_SHARE * free_bytes)
    else:
        swap_bytes = requested_gib * 2**30
        if swap_bytes > free_bytes:
            raise ResourceError(
                f"scheduler.swap_space is {requested_gib:g} GiB, and the host has {free_bytes / 2**30:.1f} free for "
                "each rank. Lower it."
            )

    return dataclasses.replace(
        limits,
        swap_blocks=int(swap_bytes // block_bytes),
        least_swap=min_tokens_to_swap(cost, token_bytes),
        block_bytes=block_bytes * config.target.tensor_parallel,
    )


def _drafter_sizes_own_cache(config: Config, topology: Topology) -> bool:
    """Return whether the drafter's KV cache may be smaller than the target's.

    A drafter on its own GPU does not limit the target, unless it uses the target's block ids or decides tokens.
    """
    has_own_gpu = topology.placement == "dedicated" and topology.target.device == "cuda"
    if not has_own_gpu or topology.proposer is None:
        return False
    return not topology.proposer.reads_target and not drafter_decides_tokens(config)


def _max_useful_blocks(config: Config, target: ModelPlan) -> int:
    """Return the number of blocks beyond which a larger cache would not be used."""
    num_blocks = config.scheduler.max_running * blocks_for(target.max_positions)
    hybrid_cache = target.hybrid_cache
    if hybrid_cache:
        # The number of window blocks or state slots grows with the number of full-attention blocks.
        num_blocks = max(num_blocks, math.ceil(hybrid_cache.most / hybrid_cache.per_block))
    return num_blocks


def _memory_budgets(placements: list[RankPlacement], sharing: int) -> list[_MemoryBudget]:
    """Group ranks by the memory that they live in. The first placement says whether the memories were measured."""
    first_memory, first_plan, _ = placements[0]
    is_measured = first_memory.measured
    working_bytes = 0 if is_measured else _WORKING_BYTES[first_plan.device]

    budgets: dict[str, _MemoryBudget] = {}
    for memory, plan, rank in placements:
        free_bytes = memory.free_bytes // sharing
        if memory.name not in budgets:
            budgets[memory.name] = _MemoryBudget(memory.name, free_bytes, reserved_bytes=working_bytes)

        budget = budgets[memory.name]
        budget.free_bytes = min(budget.free_bytes, free_bytes)
        budget.plans_and_ranks.append((plan, rank))
        if not is_measured:
            budget.reserved_bytes += plan.weight_bytes()
    return list(budgets.values())


def _require_room_for_tokens(config: Config, budget: _MemoryBudget, num_tokens: int) -> None:
    num_blocks = blocks_for(num_tokens)
    needed_bytes = budget.cache_bytes(num_blocks)
    if needed_bytes <= budget.available_bytes:
        return

    setting = "kv_cache_tokens" if config.target.kv_cache_tokens else "max_model_len"
    num_fitting_tokens = BLOCK_SIZE * budget.blocks_that_fit(budget.available_bytes, max_blocks=num_blocks)
    raise ResourceError(
        f"A KV cache of {num_tokens} tokens needs {_format_gb(needed_bytes)}, and the weights leave "
        f"{_format_gb(budget.available_bytes)} on {budget.name}. "
        f"Lower target.{setting} to {num_fitting_tokens} or less."
    )


def _describe_full_memory(budget: _MemoryBudget, is_measured: bool) -> str:
    if is_measured:
        return (
            f"{budget.name} has no room for a KV cache beside the weights and the largest step, "
            "which scheduler.prompt_chunk sets"
        )
    return (
        f"{budget.name} needs {_format_gb(budget.reserved_bytes)} for the weights and has "
        f"{_format_gb(budget.free_bytes)} free"
    )


def _format_gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB"


def free_host_bytes() -> int:
    """Return the free memory of this host, or of this container if the container has a lower limit."""
    host_free_bytes = psutil.virtual_memory().available
    cgroup = Path("/sys/fs/cgroup")
    try:
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        limit_bytes = int((cgroup / "memory.max").read_text())
        # The container's page cache gives way when memory is needed, so only anonymous memory counts as used.
        used_bytes = int(usage["anon"])
    except (OSError, ValueError, KeyError):
        # The process is in no cgroup with a limit.
        return host_free_bytes
    return min(host_free_bytes, limit_bytes - used_bytes)


def local_gpu_problem() -> str | None:
    """Return why torch in this process cannot use a GPU that Ray has counted, or None if torch can."""
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if not torch.cuda.is_available():
        return f"torch needs an NVIDIA GPU with a driver for CUDA {torch.version.cuda}, and finds none"
    return None
