"""Chooses between CPUs and GPUs, and waits for the devices that a cluster has yet to add."""

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor

import ray
from ray.util.placement_group import remove_placement_group

from rayspec.cluster.placement_groups import reserve, sweep
from rayspec.cluster.session import free_nodes
from rayspec.config.settings import Config
from rayspec.errors import ResourceError
from rayspec.models.specs.plan import Models
from rayspec.planning.kv_sizing import local_gpu_problem
from rayspec.planning.nodes import Node, device_for, gpu_resources
from rayspec.planning.topology import Topology, asked_placement, count_workers, plan_topology, reward_workers

logger = logging.getLogger("rayspec")

_RELEASE_SECONDS = 10  # devices that were just given up take a moment to show as free


def await_topology(config: Config, models: Models, embedded: bool) -> tuple[Topology, str]:
    """The plan for each replica, and why it uses the kind of device that it does."""
    asked, nodes = config.device, usable_nodes(embedded)
    may_grow = not embedded and (asked == "cuda" or _is_managed())
    expects_gpus = asked == "auto" and may_grow and not any(node.gpus >= 1 or node.unusable_gpus for node in nodes)
    if may_grow and (expects_gpus or not _fits(config, models, nodes)):
        on_gpus = expects_gpus or device_for(asked, nodes) == "cuda"
        _request_devices(config, models, on_gpus, optional=expects_gpus)
    deadline = time.monotonic() + (0 if embedded else min(_RELEASE_SECONDS, config.timeouts.placement))
    while True:
        nodes = usable_nodes(embedded)
        try:
            topology = plan_topology(config, models, nodes, embedded)
            return topology, _reason(config, topology, nodes, expects_gpus)
        except ResourceError as error:
            if time.monotonic() >= deadline:
                unusable = next((f" {node.unusable_gpus}." for node in nodes if node.unusable_gpus), "")
                raise ResourceError(f"{error}{unusable if asked == 'cuda' else ''}") from None
        time.sleep(0.25)


def usable_nodes(embedded: bool) -> list[Node]:
    """The free devices of each node, without the GPUs that rayspec cannot use."""
    sweep()
    nodes = free_nodes()
    if embedded and any(node.gpus for node in nodes) and (problem := local_gpu_problem()):
        return [Node(node.cpus, 0, problem) for node in nodes]
    return nodes


def _is_managed() -> bool:
    """True if KubeRay or Ray's launcher made the nodes, and so may add more."""
    return any(node["Labels"].get("ray.io/node-group") for node in ray.nodes() if node["Alive"])


def _fits(config: Config, models: Models, nodes: list[Node]) -> bool:
    try:
        plan_topology(config, models, nodes, embedded=False)
    except ResourceError:
        return False
    return True


def _request_devices(config: Config, models: Models, on_gpus: bool, optional: bool) -> None:
    """Ask the autoscaler, by a placement group that is pending until the devices are there. Then free them again."""
    ranks, drafters = count_workers(config, models, *asked_placement(config, models))
    sections = [config.target] * (ranks + on_gpus * reward_workers(config, models)) + [config.draft] * drafters
    bundles = [
        {"CPU": 1.0 if each.threads == "auto" else each.threads}
        | (gpu_resources(each.accelerator_type) if on_gpus else {})
        for each in sections
    ]
    kind, seconds = "GPU" if on_gpus else "CPU", config.timeouts.placement
    wanted = sum(each[kind] for each in bundles)
    advice = " Set target.device=cpu to start without them." * optional
    logger.warning("Waiting up to %g s for the cluster to have %d %s(s) free.%s", seconds, wanted, kind, advice)
    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may have an event loop running
            remove_placement_group(thread.submit(asyncio.run, reserve(bundles, "PACK", seconds)).result())
    except ResourceError:
        if not optional:
            raise
        return
    deadline = time.monotonic() + _RELEASE_SECONDS
    while math.ceil(ray.available_resources().get(kind, 0)) < wanted and time.monotonic() < deadline:
        time.sleep(0.1)


def _reason(config: Config, topology: Topology, nodes: list[Node], waited: bool) -> str:
    if config.device != "auto":
        return "accelerator_type asks for it" if config.target.device == "auto" else "target.device asks for it"
    if topology.target.device == "cuda":
        return "a GPU is free"
    if problem := next((node.unusable_gpus for node in nodes if node.unusable_gpus), None):
        return problem
    return f"no GPU came in {config.timeouts.placement:g} s" if waited else "no GPU is free"
