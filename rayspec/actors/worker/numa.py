"""Keeps each CPU rank on NUMA nodes of its own, so that its weights lie in the memory nearest to its cores."""

import os
from pathlib import Path

_NODES = Path("/sys/devices/system/node")


def pin_rank(rank: int, ranks: int, threads: int) -> None:
    """Pin this thread, and so those that it starts. Linux places memory near the thread that first writes it."""
    nodes = [{int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} for node in sorted(_NODES.glob("node[0-9]*"))]
    if len(nodes) > 1 and (cpus := cpus_for(rank, ranks, threads, [node & os.sched_getaffinity(0) for node in nodes])):
        os.sched_setaffinity(0, cpus)


def cpus_for(rank: int, ranks: int, threads: int, nodes: list[set[int]]) -> set[int] | None:
    """Deal the nodes' CPUs evenly to the ranks. None if that cannot be done with a CPU for every thread."""
    nodes = [node for node in nodes if node]
    if min(ranks, len(nodes)) < 2 or max(ranks, len(nodes)) % min(ranks, len(nodes)):
        return None
    each, sharing = max(1, len(nodes) // ranks), max(1, ranks // len(nodes))
    groups = [set().union(*nodes[first : first + each]) for first in range(0, len(nodes), each)]
    return groups[rank // sharing] if min(map(len, groups)) >= sharing * threads else None
