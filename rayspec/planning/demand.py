"""Counts the devices that all replicas need together, and says what to change when the cluster has too few."""

from dataclasses import dataclass

from rayspec.config.settings import Config
from rayspec.errors import ConfigError, ResourceError
from rayspec.models.specs.plan import Models
from rayspec.planning.draft_placement import DraftPlacement
from rayspec.planning.nodes import Node, count_gpus
from rayspec.planning.reward import count_reward_models, has_reward_model
from rayspec.planning.threads import ThreadCounts

# On an embedded cluster, `auto` lets this many workers share a core before it refuses to start.
_MAX_WORKERS_PER_CORE = 2


@dataclass(slots=True, frozen=True)
class WorkerCounts:
    """The numbers of worker actors with which an engine starts, in all of its replicas together."""

    # These workers take the target's kind of device. They are the ranks and, on GPUs, the reward models.
    target: int
    draft: int


def count_workers(config: Config, models: Models, placement: DraftPlacement, device: str) -> WorkerCounts:
    """Count the workers that need a device of their own."""
    num_replicas = config.replicas + config.prefill_replicas
    num_target_workers = num_replicas * config.target.tensor_parallel
    if device == "cuda":
        num_target_workers += count_reward_models(config, models)

    if placement.kind != "dedicated":
        num_drafters = min(placement.pool_size, config.replicas)
    elif models.drafter and models.drafter.proposer.reads_target:
        num_drafters = num_replicas  # A draft head also runs in the prefill replicas.
    else:
        num_drafters = config.replicas
    return WorkerCounts(target=num_target_workers, draft=num_drafters)


def require_gpus(config: Config, models: Models, placement: DraftPlacement, nodes: list[Node]) -> None:
    """Raise an error unless the settings suit GPUs, and the nodes have enough GPUs of the right types."""
    if config.target.threads != "auto" or config.draft.threads != "auto":
        raise ConfigError("target.threads and draft.threads apply to the CPU. Remove them, or set target.device=cpu.")

    workers = count_workers(config, models, placement, "cuda")
    num_needed = workers.target + workers.draft
    num_free = count_gpus(nodes)
    if num_needed > num_free:
        raise _shortfall_error(config, placement, "GPUs", num_needed, num_free)

    _require_gpu_type(nodes, "target", config.target.accelerator_type, workers.target)
    _require_gpu_type(nodes, "draft", config.draft.accelerator_type, workers.draft)


def require_cpus(
    config: Config, models: Models, placement: DraftPlacement, nodes: list[Node], threads: ThreadCounts, embedded: bool
) -> list[str]:
    """Raise an error unless the settings suit the CPU, and the nodes have enough cores. Return any warnings."""
    if config.target.matmul == "cublas":
        raise ConfigError("target.matmul=cublas needs a GPU. Remove it, or set target.device=cuda.")
    if config.target.kernels == "one_tile":
        raise ConfigError("target.kernels=one_tile needs a GPU. Remove it, or set target.device=cuda.")

    workers = count_workers(config, models, placement, "cpu")
    num_needed = workers.target * threads.rank + workers.draft * threads.draft
    num_cores = sum(node.cores for node in nodes)
    if num_needed <= num_cores:
        return []

    has_auto_threads = config.target.threads == "auto" and config.draft.threads == "auto"
    if embedded and has_auto_threads and num_needed <= _MAX_WORKERS_PER_CORE * num_cores:
        return [f"{num_needed} workers share {num_cores} cores, which is slow. Lower replicas or tensor_parallel."]
    raise _shortfall_error(config, placement, "CPUs", num_needed, num_cores)


def _require_gpu_type(nodes: list[Node], section: str, gpu_type: str | None, num_needed: int) -> None:
    num_free = count_gpus(nodes, gpu_type)
    if num_needed <= num_free:
        return

    free_types = sorted({node.gpu_type for node in nodes if node.gpu_type and node.gpus})
    listed_types = ", ".join(free_types) or "none"
    raise ResourceError(
        f"{section}.accelerator_type asks for {num_needed} x {gpu_type}, and the cluster has {num_free} free. "
        f"Add nodes, or name one of its kinds ({listed_types})."
    )


def _shortfall_error(
    config: Config, placement: DraftPlacement, devices: str, num_needed: int, num_free: int
) -> ResourceError:
    """Describe a lack of `devices`, which is `CPUs` or `GPUs`, with each setting that would cure it."""
    actors = f"{config.target.tensor_parallel} target rank(s)"
    if placement.kind == "dedicated":
        actors += " and a dedicated drafter"
    if devices == "GPUs" and has_reward_model(config):
        actors += " and a reward model"
    if config.replicas > 1:
        actors += f", in each of {config.replicas} replicas,"
    if placement.kind == "pool":
        actors += " and the draft pool"

    fixes = ["add nodes"]
    if config.replicas + config.prefill_replicas > 1:
        fixes.append("lower replicas")
    if config.target.tensor_parallel > 1:
        fixes.append("lower target.tensor_parallel")
    if placement.has_own_actor:
        fixes.append("set draft.placement=colocated")
    if devices == "CPUs":
        fixes.append("lower target.threads")
    else:
        fixes.append("set target.device=cpu")

    return ResourceError(
        f"{actors} need {num_needed} {devices}, and the cluster has {num_free} free. To fix it, {', or '.join(fixes)}."
    )
