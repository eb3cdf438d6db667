"""Moves requests that wait on one replica to another replica that has free rows."""

from collections.abc import Collection

from rayspec.router.replica import Replica
from rayspec.router.request import RoutedRequest

_SETTLE_SECONDS = 0.25  # A request stays on a replica for at least this long before it is moved again.


def rebalance(donor: Replica, replicas: Collection[Replica], now: float) -> list[RoutedRequest]:
    """Choose requests that wait on `donor`, and that another replica could start at once.

    That other replica becomes the preferred replica of the chosen requests.
    """
    recipient = _choose_recipient(donor, replicas)
    if recipient is None:
        return []

    chosen: list[RoutedRequest] = []
    free_tokens = recipient.capacity.tokens
    waiting = sorted(donor.waiting.values(), key=lambda request: (request.source.priority, request.arrival_time))
    for request in waiting:
        if len(chosen) == recipient.capacity.rows:
            break
        has_settled = now - request.since >= _SETTLE_SECONDS
        if has_settled and request.num_tokens < free_tokens:
            request.preferred_replica_id = recipient.id
            free_tokens -= request.num_tokens
            chosen.append(request)
    return chosen


def _choose_recipient(donor: Replica, replicas: Collection[Replica]) -> Replica | None:
    """Return the replica of the donor's kind with the most free rows, among those that expect no other requests."""
    expecting_ids: set[int | None] = set()
    for replica in replicas:
        for request in replica.leaving.values():
            expecting_ids.add(request.preferred_replica_id)

    candidates = []
    for replica in replicas:
        if replica.prefill_only == donor.prefill_only and _has_unused_rows(replica) and replica.id not in expecting_ids:
            candidates.append(replica)
    return max(candidates, key=lambda replica: replica.capacity.rows, default=None)


def _has_unused_rows(replica: Replica) -> bool:
    """Return whether a replica is known to have free rows, and has no use of its own for them."""
    if replica.capacity.rows <= 0 or replica.waiting:
        return False
    return replica.is_up_to_date and not replica.is_isolated
