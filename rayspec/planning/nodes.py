"""The free devices of a cluster's nodes."""

import math
from dataclasses import dataclass


@dataclass(slots=True, frozen=True)
class Node:
    """The devices of a node that nothing has reserved."""

    cpus: float
    gpus: float  # NVIDIA's
    unusable_gpus: str | None = None  # why its other GPUs are left out
    gpu_type: str | None = None  # as Ray's `accelerator_type` names it

    @property
    def cores(self) -> int:
        """The free whole cores. Actors that reserve only a sliver do not cost one."""
        return math.ceil(self.cpus - 0.5)


def device_for(asked: str, nodes: list[Node]) -> str:
    """`cpu` or `cuda`, given the value of `target.device`."""
    if asked != "auto":
        return asked
    return "cuda" if any(node.gpus >= 1 for node in nodes) else "cpu"


def count_gpus(nodes: list[Node], kind: str | None = None) -> int:
    return sum(math.floor(node.gpus) for node in nodes if kind in (None, node.gpu_type))


def gpu_resources(kind: str | None) -> dict[str, float]:
    """What a placement group's bundle needs for one GPU, of any kind or of this one."""
    return {"GPU": 1} | ({f"accelerator_type:{kind}": 0.001} if kind else {})
