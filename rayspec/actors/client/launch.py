"""Starts an engine: reads the models, reserves devices, downloads and loads. Also finds and stops an engine."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import ray

from rayspec.actors.client import named_engines
from rayspec.actors.client.controls import Controls
from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.engine_plan import EnginePlan, plan_engine
from rayspec.actors.client.start_messages import report_ready, showing_progress
from rayspec.actors.client.trace import TRACE_FORMAT, by_replica, write_trace
from rayspec.actors.replica.messages import Loaded
from rayspec.actors.replica.sequences import TargetActor
from rayspec.actors.router.actor import ROUTER_OPTIONS, Router
from rayspec.actors.router.persistence import RouterSetup, deposit
from rayspec.cluster.calls import Call, Handle, logging_failure, remote, result
from rayspec.cluster.imports import import_in_background
from rayspec.cluster.logs import follow
from rayspec.cluster.placement_groups import remove_orphaned_groups
from rayspec.cluster.session import Cluster
from rayspec.config.settings import Config, TimeoutsConfig
from rayspec.errors import RayspecError
from rayspec.files.access import require_replaceable
from rayspec.frontend.prompts import PromptEncoder
from rayspec.models.hub.preflight import files_of
from rayspec.planning.topology import Topology
from rayspec.protocol import Vocabulary

if TYPE_CHECKING:
    from rayspec.frontend.pairing import Pair

logger = logging.getLogger("rayspec")

_PAIRING_MODULE = "rayspec.frontend.pairing"
_CLOSE_SECONDS = 10
_READ_TRACE_SECONDS = 60


class WorkerOwner(Protocol):
    """The actor that starts and owns the workers. That is the router, or the target actor of `ModelActors`."""

    async def place(self) -> None: ...

    async def load(self) -> Loaded: ...

    async def close(self) -> None: ...


def launch(
    config: Config,
    address: str | None,
    progress: bool,
    undo: contextlib.ExitStack,
    *,
    name: str | None = None,
    planned: tuple[Topology, str] | None = None,
    while_workers_start: Callable[[Vocabulary], None] | None = None,
) -> EngineHandle:
    """Start an engine, and wait until it is ready. Closing `undo` stops the engine, unless it has a `name`.

    `planned` is the result of `await_topology`, if the devices have been chosen already. `while_workers_start` is work
    of the caller's, to be done while this process is idle.
    """
    if config.trace:
        require_replaceable(Path(config.trace), TRACE_FORMAT)
    pair = _read_models(config, address, progress, undo)

    with showing_progress("Starting the workers", progress):
        cluster = _acquire_cluster(address, undo)
        actor_options = dict(ROUTER_OPTIONS)
        if name is not None:
            actor_options |= named_engines.claim(name, cluster.embedded)
        plan = plan_engine(config, pair, cluster, planned)

        setup = RouterSetup(config, plan.topology, pair.vocabulary, plan.store, plan.front_end_parts)
        router: Handle[Router] = ray.remote(Router).options(num_cpus=0, **actor_options).remote(deposit(setup))
        ownership = undo.enter_context(contextlib.ExitStack())
        ownership.callback(stop, router)

        placing = remote(router, Router.place)
        if while_workers_start:
            while_workers_start(pair.vocabulary)
        _await_workers(placing, config.timeouts)

    loaded = _load_weights(router, plan, cluster, progress)
    handle = plan.engine_handle(router, loaded)
    for adapter_name, source in config.lora.items():
        Controls(handle).add_adapter(adapter_name, source)
    report_ready(plan, loaded, progress)

    log_relay = follow(router, from_start=True)
    undo.callback(log_relay.close)
    if config.trace:
        result(remote(router, Router.timelines), config.timeouts.job, "starting the trace")
        undo.callback(_save_trace, router, Path(config.trace))
    if name is not None:
        named_engines.publish(handle, config.timeouts.job)
        ownership.pop_all()
    return handle


def launch_target_actor(
    config: Config, address: str | None, progress: bool, undo: contextlib.ExitStack
) -> tuple[Handle[TargetActor], PromptEncoder]:
    """Start the workers with no router or scheduler, for `ModelActors`. Closing `undo` stops them."""
    pair = _read_models(config, address, progress, undo)

    with showing_progress("Starting the workers", progress):
        cluster = _acquire_cluster(address, undo)
        plan = plan_engine(config, pair, cluster)
        actor_class = ray.remote(TargetActor).options(num_cpus=0)
        actor: Handle[TargetActor] = actor_class.remote(config, plan.topology, pair.vocabulary)
        undo.callback(stop, actor)
        _await_workers(remote(actor, TargetActor.place), config.timeouts)

    loaded = _load_weights(actor, plan, cluster, progress)
    report_ready(plan, loaded, progress)
    return actor, plan.encoder(loaded)


def attach(name: str, address: str | None, seconds: float, undo: contextlib.ExitStack) -> EngineHandle:
    """Find a named engine, and wait up to `seconds` while it loads. Closing `undo` leaves the engine running."""
    knows_cluster = address or ray.is_initialized() or os.environ.get("RAY_ADDRESS")
    if not knows_cluster:
        address = "auto"  # A new embedded Ray would have no engine.
    _acquire_cluster(address, undo)

    handle = named_engines.look_up(name, seconds)
    log_relay = follow(handle.actor, from_start=False)
    undo.callback(log_relay.close)
    return handle


def stop(owner: Handle[WorkerOwner]) -> None:
    """Stop the workers that this actor owns, and free their devices."""
    if not ray.is_initialized():
        return
    with logging_failure("The engine did not close by itself, so it is killed."):
        result(remote(owner, WorkerOwner.close), _CLOSE_SECONDS, "closing")
    ray.kill(owner)
    remove_orphaned_groups()


def _acquire_cluster(address: str | None, undo: contextlib.ExitStack) -> Cluster:
    cluster = Cluster.acquire(address)
    undo.callback(cluster.release)
    return cluster


def _read_models(config: Config, address: str | None, progress: bool, undo: contextlib.ExitStack) -> "Pair":
    """Read the models' configs and the tokenizer. If transformers has yet to be imported, Ray starts meanwhile."""
    with showing_progress(f"Reading {config.target_model}", progress):
        if _PAIRING_MODULE not in sys.modules:
            with import_in_background(_PAIRING_MODULE):
                _acquire_cluster(address, undo)

        from rayspec.frontend.pairing import read_pair

        return read_pair(config)


def _await_workers(placing: Call[None], timeouts: TimeoutsConfig) -> None:
    result(placing, 2 * timeouts.placement + timeouts.job, "starting the workers")


def _load_weights(owner: Handle[WorkerOwner], plan: EnginePlan, cluster: Cluster, progress: bool) -> Loaded:
    # This process shows the download's progress. On any cluster but the embedded one, each node downloads for itself.
    if cluster.embedded:
        topology = plan.topology
        for model in topology.target, topology.draft, topology.reward:
            if model:
                files_of(model.spec, progress=progress)

    timeouts = plan.config.timeouts
    with showing_progress("Loading the weights", progress):
        return result(remote(owner, WorkerOwner.load), timeouts.load + timeouts.job, "loading")


def _save_trace(router: Handle[Router], path: Path) -> None:
    try:
        timelines = result(remote(router, Router.timelines), _READ_TRACE_SECONDS, "reading the trace")
        write_trace(path, by_replica(timelines))
    except RayspecError as error:
        logger.warning("No trace was written: %s", error, exc_info=True)
