"""Which CPUs each rank is pinned to."""

import os

import pytest

from rayspec.actors.worker import numa

NODES = [set(range(first, first + 4)) for first in range(0, 16, 4)]


@pytest.mark.parametrize(
    ("ranks", "threads", "nodes", "expected"),
    [
        (2, 4, NODES[:2], NODES[:2]),
        (2, 8, NODES, [set(range(8)), set(range(8, 16))]),
        (4, 2, NODES[:2], [NODES[0], NODES[0], NODES[1], NODES[1]]),
        (2, 4, [NODES[0], set(), NODES[2]], [NODES[0], NODES[2]]),
        (1, 4, NODES, [None]),
        (2, 2, NODES[:1], [None] * 2),
        (3, 2, NODES[:2], [None] * 3),
        (2, 3, [NODES[0], {4, 5}], [None] * 2),
    ],
)
def test_nodes_are_dealt_evenly_or_not_at_all(ranks, threads, nodes, expected):
    assert [numa.cpus_for(rank, ranks, threads, nodes) for rank in range(ranks)] == expected


def test_a_rank_gets_only_cpus_that_the_process_may_use(tmp_path, monkeypatch):
    for name in "node0/cpu0", "node0/cpu1", "node0/cpulist", "node1/cpu10", "node1/cpu11", "node1/cpumap":
        (tmp_path / name).mkdir(parents=True)
    pinned = []
    monkeypatch.setattr(numa, "_NODES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 11})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: pinned.append(cpus))
    numa.pin_rank(1, 2, 1)
    assert pinned == [{11}]
