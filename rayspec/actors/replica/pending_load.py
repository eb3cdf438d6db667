"""What a change of an engine would have its workers load. They check it before they free anything."""

import os
from dataclasses import dataclass

from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.model_state import ModelState, plans_by_role

_STORED_BYTES = 4  # An adapter's file holds float32, and the workers hold the model's dtype.


@dataclass(slots=True, frozen=True)
class PendingLoad:
    plans: dict[str, ModelPlan]  # The models that would be loaded, by their roles.
    target: ModelPlan
    adapters: list[str]  # The files of the adapters that would be added.
    added_bytes: int  # The most memory that those adapters would take on one rank.
    held_bytes: int  # The most memory that the other adapters take on one rank.

    @classmethod
    def between(cls, before: ModelState, wanted: ModelState) -> "PendingLoad":
        """Compare two states. Call it on the head, which has the adapters' files."""
        plans = plans_by_role(wanted.topology)
        wakes = before.asleep and not wanted.asleep
        if not wakes:
            earlier = plans_by_role(before.topology)
            plans = {role: plan for role, plan in plans.items() if plan != earlier[role]}
        target = wanted.topology.target
        held = list(before.adapters.values())
        added = [path for path in wanted.adapters.values() if path not in held]
        return cls(plans, target, added, added_bytes=_memory_of(added, target), held_bytes=_memory_of(held, target))


def _memory_of(adapters: list[str], target: ModelPlan) -> int:
    return sum(map(os.path.getsize, adapters)) * target.spec.element_bytes // _STORED_BYTES
