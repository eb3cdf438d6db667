"""Decides which actor of the draft pool serves which replica. Nothing else in this package knows of the pool."""

from collections.abc import Collection, Mapping


def assign_drafters(replicas: Collection[int], drafters: Collection[int], before: Mapping[int, int]) -> dict[int, int]:
    """Spread the replicas evenly over the draft actors that are up, and return each replica's actor.

    The new actor of a replica that moves must prefill the replica's requests again, so as few replicas move as can.
    """
    if not drafters:
        return {}

    assigned = {replica: before[replica] for replica in replicas if before.get(replica) in drafters}
    loads = dict.fromkeys(sorted(drafters), 0)
    for drafter in assigned.values():
        loads[drafter] += 1

    # The replicas without an actor go first, because placing them may be enough to even out the loads.
    unassigned = [replica for replica in replicas if replica not in assigned]
    for replica in [*unassigned, *assigned]:
        least_loaded = min(loads, key=loads.__getitem__)
        if replica in assigned:
            present = assigned[replica]
            if loads[present] <= loads[least_loaded] + 1:
                continue
            loads[present] -= 1

        assigned[replica] = least_loaded
        loads[least_loaded] += 1
    return assigned
