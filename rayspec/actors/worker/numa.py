"""Keeps each CPU rank on NUMA nodes of its own, so that its weights lie in the memory nearest to its cores."""

import os
from pathlib import Path

_NODES = Path("/sys/devices/system/node")


def pin_rank(rank: int, num_ranks: int, num_threads: int) -> None:
    """Pin this thread, and so the threads that it starts. Linux places memory near the thread that first writes it."""
    nodes = [_cpus_of(folder) for folder in sorted(_NODES.glob("node[0-9]*"))]
    if len(nodes) < 2:
        return
    allowed = os.sched_getaffinity(0)
    cpus = cpus_for(rank, num_ranks, num_threads, [node & allowed for node in nodes])
    if cpus:
        os.sched_setaffinity(0, cpus)


def cpus_for(rank: int, num_ranks: int, num_threads: int, nodes: list[set[int]]) -> set[int] | None:
    """Deal the nodes' CPUs evenly to the ranks, and return one rank's share.

    Returns None if the nodes cannot be dealt evenly with a CPU for every thread.
    """
    nodes = [node for node in nodes if node]
    num_nodes = len(nodes)
    if num_ranks < 2 or num_nodes < 2:
        return None
    if num_ranks % num_nodes and num_nodes % num_ranks:
        return None

    nodes_per_share = max(1, num_nodes // num_ranks)
    ranks_per_share = max(1, num_ranks // num_nodes)
    shares: list[set[int]] = []
    for first in range(0, num_nodes, nodes_per_share):
        shares.append(set().union(*nodes[first : first + nodes_per_share]))

    if any(len(share) < ranks_per_share * num_threads for share in shares):
        return None
    return shares[rank // ranks_per_share]


def _cpus_of(node_folder: Path) -> set[int]:
    return {int(cpu.name.removeprefix("cpu")) for cpu in node_folder.glob("cpu[0-9]*")}
