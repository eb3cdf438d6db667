"""Divides a node's cores among its replicas, and a replica's cores among its ranks and its drafter."""

import math
from dataclasses import dataclass

from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.planning.draft_pool import replicas_served_on_node
from rayspec.planning.nodes import Node

_MAX_AUTO_RANK_THREADS = 64
_MAX_AUTO_DRAFT_THREADS = 16
_DRAFT_CORE_DIVISOR = 4  # A drafter with its own actor gets one core in this many.


@dataclass(slots=True, frozen=True)
class ThreadCounts:
    """The number of threads of each target rank, and of the drafter. A worker on a GPU has one thread."""

    rank: int = 1
    draft: int = 1


def replicas_per_node(config: Config, nodes: list[Node]) -> int:
    """Return how many replicas the largest node has, once the engine has scaled up as far as it may."""
    cores = [node.cores for node in nodes]
    total_cores = max(1, sum(cores))
    return max(1, math.ceil(config.most_replicas * max(cores) / total_cores))


def has_cores_for_drafter(config: Config, nodes: list[Node]) -> bool:
    """Return whether each replica has cores for a drafter that the target would not use.

    A core is worth more to the target than to the drafter.
    """
    rank_threads = config.target.threads
    if rank_threads == "auto":
        rank_threads = _MAX_AUTO_RANK_THREADS
    target_cores = config.target.tensor_parallel * rank_threads

    draft_cores = config.draft.threads
    if draft_cores == "auto":
        draft_cores = max(1, target_cores // _DRAFT_CORE_DIVISOR)

    return _cores_per_replica(config, nodes) >= target_cores + draft_cores


def threads_with_colocated_drafter(config: Config, nodes: list[Node]) -> ThreadCounts:
    """Choose the thread counts where the drafter runs on the target's cores, or where there is no draft model."""
    rank_threads = _rank_threads(config, _cores_per_replica(config, nodes))
    draft_threads = config.draft.threads
    if draft_threads == "auto":
        return ThreadCounts(rank=rank_threads, draft=rank_threads)

    target_threads = config.target.tensor_parallel * rank_threads
    if draft_threads > target_threads:
        raise ConfigError(
            f"draft.threads is {draft_threads}, but a colocated drafter has only the target's {target_threads}. "
            "Lower it, or set draft.placement=dedicated."
        )
    return ThreadCounts(rank=rank_threads, draft=draft_threads)


def threads_with_separate_drafter(config: Config, nodes: list[Node], pool_size: int = 0) -> ThreadCounts:
    """Choose the thread counts where the drafter has its own actor, to which each replica gives up some cores."""
    num_cores = _cores_per_replica(config, nodes)
    num_replicas_served = 1
    if pool_size:
        num_replicas_served = replicas_served_on_node(config, pool_size, replicas_per_node(config, nodes))

    draft_threads = config.draft.threads
    if draft_threads == "auto":
        if config.target.threads == "auto":
            spare_cores = num_cores // _DRAFT_CORE_DIVISOR
        else:
            spare_cores = num_cores - config.target.tensor_parallel * config.target.threads
        draft_threads = max(1, min(num_replicas_served * spare_cores, _MAX_AUTO_DRAFT_THREADS))

    if config.target.threads != "auto":
        return ThreadCounts(rank=config.target.threads, draft=draft_threads)
    cores_given_up = math.ceil(draft_threads / num_replicas_served)
    return ThreadCounts(rank=_rank_threads(config, num_cores - cores_given_up), draft=draft_threads)


def _cores_per_replica(config: Config, nodes: list[Node]) -> int:
    """Return a replica's share of the largest node's cores, which is what `auto` divides up."""
    return max(node.cores for node in nodes) // replicas_per_node(config, nodes)


def _rank_threads(config: Config, num_target_cores: int) -> int:
    if config.target.threads != "auto":
        return config.target.threads
    cores_per_rank = num_target_cores // config.target.tensor_parallel
    return max(1, min(cores_per_rank, _MAX_AUTO_RANK_THREADS))
