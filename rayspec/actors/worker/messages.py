"""What a coordinator and a worker tell each other while the worker loads its models."""

from dataclasses import dataclass, field


@dataclass(slots=True, frozen=True)
class WorkerLocation:
    """The node and the GPU that Ray has given a worker. The GPU's id is empty for a worker without one."""

    node_id: str
    gpu_id: str


@dataclass(slots=True, frozen=True)
class Rendezvous:
    """Where the ranks of a target meet to form their process group."""

    address: str
    is_one_node: bool
    # A rank waits this long for the others, at the meeting and in each collective.
    timeout_seconds: float


@dataclass(slots=True, frozen=True)
class LoadReport:
    """The name of the kernels that a loaded model runs on, and the warnings for its user."""

    kernels: str = ""
    warnings: list[str] = field(default_factory=list)
