"""Chooses between CPUs and GPUs, and waits for the devices that a cluster has yet to add."""

import asyncio
import functools
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor

import ray
from ray.util.placement_group import remove_placement_group

from rayspec.cluster.cpu_features import all_nodes_have_bfloat16
from rayspec.cluster.placement_groups import remove_orphaned_groups, reserve
from rayspec.cluster.session import free_nodes
from rayspec.config.settings import Config
from rayspec.errors import ResourceError
from rayspec.models.specs.plan import Models
from rayspec.planning.demand import count_workers
from rayspec.planning.draft_placement import minimal_placement
from rayspec.planning.kv_sizing import local_gpu_problem
from rayspec.planning.nodes import Bundle, Node, device_for, gpu_resources
from rayspec.planning.topology import Topology, plan_topology

logger = logging.getLogger("rayspec")

# Devices that were just released can take this long to show as free. Ray sends no notice, so the waits below poll.
_RELEASE_SECONDS = 10
_PLAN_POLL_SECONDS = 0.25
_RELEASE_POLL_SECONDS = 0.1


def await_topology(config: Config, models: Models, embedded: bool) -> tuple[Topology, str]:
    """Wait until the cluster has the devices for all replicas.

    Returns the plan of each replica, and the reason for the plan's kind of device.
    """
    nodes = usable_nodes(embedded)
    may_autoscale = not embedded and (config.device == "cuda" or _has_autoscaler())
    has_gpus = any(node.gpus >= 1 or node.unusable_gpus for node in nodes)
    hopes_for_gpus = config.device == "auto" and may_autoscale and not has_gpus

    if hopes_for_gpus:
        _request_devices(config, models, "cuda", is_optional=True)
    elif may_autoscale and not _fits(config, models, nodes):
        _request_devices(config, models, device_for(config.device, nodes), is_optional=False)

    deadline = time.monotonic()
    if not embedded:
        deadline += min(_RELEASE_SECONDS, config.timeouts.placement)

    @functools.cache
    def has_bfloat16() -> bool:
        return all_nodes_have_bfloat16(embedded, config.timeouts.job)

    while True:
        nodes = usable_nodes(embedded)
        try:
            topology = plan_topology(config, models, nodes, embedded, has_bfloat16)
        except ResourceError as error:
            if time.monotonic() >= deadline:
                raise _with_gpu_problem(error, config, nodes) from None
            time.sleep(_PLAN_POLL_SECONDS)
        else:
            return topology, _reason_for_device(config, topology, nodes, waited_for_gpus=hopes_for_gpus)


def usable_nodes(embedded: bool) -> list[Node]:
    """Return the free devices of each node, without the GPUs that rayspec cannot use."""
    remove_orphaned_groups()
    nodes = free_nodes()
    if embedded and any(node.gpus for node in nodes):
        problem = local_gpu_problem()
        if problem:
            return [Node(cpus=node.cpus, gpus=0, unusable_gpus=problem) for node in nodes]
    return nodes


def _has_autoscaler() -> bool:
    """Return whether KubeRay or Ray's cluster launcher made the nodes, and so may add more."""
    return any(node["Labels"].get("ray.io/node-group") for node in ray.nodes() if node["Alive"])


def _fits(config: Config, models: Models, nodes: list[Node]) -> bool:
    try:
        plan_topology(config, models, nodes, embedded=False)
    except ResourceError:
        return False
    return True


def _request_devices(config: Config, models: Models, device: str, is_optional: bool) -> None:
    """Ask the autoscaler for devices, with a placement group that is pending until they exist. Then release them.

    If the devices do not come in time, this raises ResourceError unless they are optional.
    """
    workers = count_workers(config, models, minimal_placement(config, models), device)
    target_bundle = _smallest_bundle(device, config.target.threads, config.target.accelerator_type)
    draft_bundle = _smallest_bundle(device, config.draft.threads, config.draft.accelerator_type)
    bundles = [target_bundle] * workers.target + [draft_bundle] * workers.draft

    resource = "GPU" if device == "cuda" else "CPU"
    num_wanted = sum(bundle[resource] for bundle in bundles)
    timeout = config.timeouts.placement
    advice = ""
    if is_optional:
        advice = " Set target.device=cpu to start without them."
    logger.warning("Waiting up to %g s for the cluster to have %d %s(s) free.%s", timeout, num_wanted, resource, advice)

    try:
        # The caller's thread may be running an event loop, so the coroutine gets a thread of its own.
        with ThreadPoolExecutor(1) as executor:
            placement_group = executor.submit(asyncio.run, reserve(bundles, "PACK", timeout)).result()
    except ResourceError:
        if is_optional:
            return
        raise

    remove_placement_group(placement_group)
    _wait_until_free(resource, num_wanted)


def _smallest_bundle(device: str, threads: int | str, gpu_type: str | None) -> Bundle:
    """Return the least that a worker can run on. With `auto` threads, one CPU is enough."""
    bundle: Bundle = {"CPU": 1.0}
    if isinstance(threads, int):
        bundle["CPU"] = threads
    if device == "cuda":
        bundle.update(gpu_resources(gpu_type))
    return bundle


def _wait_until_free(resource: str, num_wanted: float) -> None:
    deadline = time.monotonic() + _RELEASE_SECONDS
    while time.monotonic() < deadline:
        num_free = math.ceil(ray.available_resources().get(resource, 0))
        if num_free >= num_wanted:
            return
        time.sleep(_RELEASE_POLL_SECONDS)


def _gpu_problem(nodes: list[Node]) -> str | None:
    """Return why some node's GPUs cannot be used, or None if no GPU was left out."""
    for node in nodes:
        if node.unusable_gpus:
            return node.unusable_gpus
    return None


def _with_gpu_problem(error: ResourceError, config: Config, nodes: list[Node]) -> ResourceError:
    """Add to a shortfall's message why the GPUs that the user asked for were not counted."""
    problem = _gpu_problem(nodes)
    if problem and config.device == "cuda":
        return ResourceError(f"{error} {problem}.")
    return ResourceError(str(error))


def _reason_for_device(config: Config, topology: Topology, nodes: list[Node], waited_for_gpus: bool) -> str:
    """Return the words that follow "on cpu because" or "on cuda because" in the engine's start line."""
    if config.target.device != "auto":
        return "target.device asks for it"
    if config.device != "auto":
        return "accelerator_type asks for it"
    if topology.target.device == "cuda":
        return "a GPU is free"

    problem = _gpu_problem(nodes)
    if problem:
        return problem
    if waited_for_gpus:
        return f"no GPU came in {config.timeouts.placement:g} s"
    return "no GPU is free"
