"""Routing policies. Each policy chooses among the replicas that can take a request.

A policy is a function that is given `routing.prompt_weight`, and returns the function that chooses.
"""

import itertools
from collections.abc import Callable

from rayspec.router.replica import Replica
from rayspec.router.request import RoutedRequest

Choose = Callable[[RoutedRequest, list[Replica]], Replica]


def predicted(prompt_weight: float) -> Choose:
    """Choose the replica with the least predicted work, counting the uncached prompt (OUTLETS, arXiv 2609.01068)."""

    def choose(request: RoutedRequest, replicas: list[Replica]) -> Replica:
        return min(replicas, key=lambda replica: replica.work + prompt_weight * replica.num_uncached(request))

    return choose


def least_loaded(prompt_weight: float) -> Choose:
    """Choose the replica with the fewest requests."""

    def choose(request: RoutedRequest, replicas: list[Replica]) -> Replica:
        return min(replicas, key=lambda replica: len(replica.requests))

    return choose


def round_robin(prompt_weight: float) -> Choose:
    """Choose the replica that was chosen longest ago."""
    turns = itertools.count(1)
    last_turns: dict[int, int] = {}  # The keys are replica ids.

    def choose(request: RoutedRequest, replicas: list[Replica]) -> Replica:
        chosen = min(replicas, key=lambda replica: last_turns.get(replica.id, 0))
        last_turns[chosen.id] = next(turns)
        return chosen

    return choose


ROUTING_POLICIES: dict[str, Callable[[float], Choose]] = {
    "predicted": predicted,
    "least_loaded": least_loaded,
    "round_robin": round_robin,
}
