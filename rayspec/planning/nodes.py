"""The free devices of a cluster's nodes."""

import math
from dataclasses import dataclass

# Ray gives a node one unit of its accelerator type. A bundle takes a sliver, so that all of the node's GPUs have some.
_ACCELERATOR_TYPE_SHARE = 0.001

# The resources that one actor reserves in a placement group, such as {"CPU": 1, "GPU": 1}.
Bundle = dict[str, float]


@dataclass(slots=True, frozen=True)
class Node:
    """The devices of a node that nothing has reserved."""

    cpus: float
    gpus: float  # Only NVIDIA's GPUs are counted.
    unusable_gpus: str | None = None  # This says why the node's other GPUs are not counted.
    gpu_type: str | None = None  # This is the name that Ray's `accelerator_type` uses.

    @property
    def cores(self) -> int:
        """The number of free whole cores. An actor that reserves only a sliver of a CPU does not cost a core."""
        return math.ceil(self.cpus - 0.5)


def device_for(asked: str, nodes: list[Node]) -> str:
    """Resolve the value of `target.device` to `cpu` or `cuda`."""
    if asked != "auto":
        return asked
    if any(node.gpus >= 1 for node in nodes):
        return "cuda"
    return "cpu"


def count_gpus(nodes: list[Node], gpu_type: str | None = None) -> int:
    """Count the free whole GPUs of one type, or of all types if `gpu_type` is None."""
    return sum(math.floor(node.gpus) for node in nodes if gpu_type is None or node.gpu_type == gpu_type)


def gpu_resources(gpu_type: str | None) -> Bundle:
    """Return the resources that reserve one GPU of this type, or of any type if `gpu_type` is None."""
    resources: Bundle = {"GPU": 1}
    if gpu_type:
        resources[f"accelerator_type:{gpu_type}"] = _ACCELERATOR_TYPE_SHARE
    return resources
