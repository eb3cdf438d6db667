"""Decides which actor of the draft pool serves which replica."""

from collections import Counter
from collections.abc import Collection, Mapping


def assign_drafters(replicas: Collection[int], drafters: Collection[int], before: Mapping[int, int]) -> dict[int, int]:
    """Spread the replicas evenly over the draft actors that are up.

    A replica that moves has its requests prefilled again by the new actor, so as few move as can.
    """
    if not drafters:
        return {}
    assigned = {replica: before[replica] for replica in replicas if before.get(replica) in drafters}
    loads = Counter(dict.fromkeys(sorted(drafters), 0))
    loads.update(assigned.values())
    for replica in sorted(replicas, key=lambda each: each in assigned):
        lightest = min(loads, key=loads.__getitem__)
        if replica not in assigned or loads[assigned[replica]] > loads[lightest] + 1:
            loads.subtract([assigned[replica]] if replica in assigned else [])
            assigned[replica] = lightest
            loads[lightest] += 1
    return assigned
