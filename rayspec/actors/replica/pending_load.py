"""What a change of an engine would have its workers load. The workers check it before they free anything."""

import os
from dataclasses import dataclass

from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.model_state import ModelState, plans_by_role

# An adapter's file holds float32, and the workers convert that to the model's dtype.
_STORED_ELEMENT_BYTES = 4


@dataclass(slots=True, frozen=True)
class PendingLoad:
    # These are the models that would be loaded, by their roles.
    plans: dict[str, ModelPlan]
    target: ModelPlan
    # These are the files of the adapters that would be added.
    new_adapters: list[str]
    # These are the most bytes that the new adapters would take on one rank, and that the loaded adapters take.
    new_adapter_bytes: int
    loaded_adapter_bytes: int

    @classmethod
    def between(cls, before: ModelState, wanted: ModelState) -> "PendingLoad":
        """Compare two states. Call this on the head node, which has the adapters' files."""
        plans = plans_by_role(wanted.topology)
        is_waking = before.asleep and not wanted.asleep
        if not is_waking:
            loaded_plans = plans_by_role(before.topology)
            plans = {role: plan for role, plan in plans.items() if plan != loaded_plans[role]}

        target = wanted.topology.target
        loaded_adapters = list(before.adapters.values())
        new_adapters = [path for path in wanted.adapters.values() if path not in loaded_adapters]
        return cls(
            plans=plans,
            target=target,
            new_adapters=new_adapters,
            new_adapter_bytes=_memory_of(new_adapters, target),
            loaded_adapter_bytes=_memory_of(loaded_adapters, target),
        )


def _memory_of(adapters: list[str], target: ModelPlan) -> int:
    file_bytes = sum(os.path.getsize(path) for path in adapters)
    return file_bytes * target.spec.element_bytes // _STORED_ELEMENT_BYTES
