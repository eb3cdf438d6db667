"""Starts a replica: reads the models, reserves devices, downloads and loads."""

import contextlib
import dataclasses
import logging
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from rich.console import Console

from rayspec import names
from rayspec.actors.calls import result
from rayspec.actors.cluster import Cluster, free_nodes
from rayspec.actors.group import Loaded
from rayspec.actors.reservations import sweep
from rayspec.actors.router import ROUTER_OPTIONS, Router, deposit
from rayspec.actors.topology import Models, Topology, plan_topology
from rayspec.config import Config, TimeoutsConfig
from rayspec.errors import ConfigError, RayspecError, ResourceError
from rayspec.files import require_replaceable
from rayspec.models.hub import weight_files
from rayspec.prompts import PromptEncoder
from rayspec.trace import TRACE_FORMAT, write_trace

logger = logging.getLogger("rayspec")


@dataclass(slots=True, frozen=True)
class Launched:
    """All that a process needs to use an engine. It can be pickled."""

    actor: Any
    encoder: PromptEncoder
    model: str
    sampling_defaults: dict[str, float]
    capacity: int  # the requests that can run at once
    topology: Topology
    timeouts: TimeoutsConfig


def launch(
    config: Config,
    address: str | None,
    progress: bool,
    undo: contextlib.ExitStack,
    *,
    name: str | None = None,
    owner: type = Router,
) -> Launched:
    """Start an `owner` actor and its workers. What is to end with this program is put on `undo`."""
    if config.trace and name is not None:
        raise ConfigError(
            "A trace is written when its engine closes, and a named engine stays open. Remove one of them."
        )
    if config.trace:
        require_replaceable(Path(config.trace), TRACE_FORMAT)
    with _stage(f"Reading {config.target_model}", progress):
        from rayspec.pairing import read_pair  # transformers takes seconds to import

        pair = read_pair(config)
    with _stage("Starting the workers", progress):
        cluster = Cluster.acquire(address)
        undo.callback(cluster.release)
        options = {} if name is None else names.claim(name, cluster.embedded)
        topology = _await_topology(config, pair.models, cluster)
        arguments: tuple[Any, ...] = config, topology, pair.vocabulary
        if owner is Router:
            options, arguments = options | ROUTER_OPTIONS, (deposit(*arguments),)
        actor = ray.remote(owner).options(num_cpus=0, **options).remote(*arguments)
        ownership = undo.enter_context(contextlib.ExitStack())
        ownership.callback(stop, actor)
        result(actor.place.remote(), 2 * config.timeouts.placement + config.timeouts.job, "starting the workers")
    if cluster.embedded:  # on a real cluster each node fetches for itself, and the driver needs no weights
        for spec in filter(None, (pair.models.target, pair.models.draft, pair.models.reward)):
            weight_files(spec.source, spec.revision, progress=progress)
    with _stage("Loading the weights", progress):
        loaded: Loaded = result(actor.load.remote(), config.timeouts.load + config.timeouts.job, "loading")
    for warning in loaded.warnings:
        logger.warning(warning)
    if progress:
        drafter = f"drafter {config.draft_model}" if config.draft_model != "none" else "no drafter"
        where = f"{topology.target.device}, {loaded.kernels} kernels, a cache of {loaded.kv_cache_tokens} tokens"
        print(f"Ready: {config.target_model} with {drafter} ({where})", file=sys.stderr)
    encoder = PromptEncoder(
        pair.tokenizer, pair.models.vocab_size, pair.vocabulary, loaded.max_model_len, config.reward.guidance()
    )
    launched = Launched(
        actor,
        encoder,
        config.target_model,
        pair.sampling_defaults,
        config.scheduler.max_running * (config.most_replicas - config.prefill_replicas),
        topology,
        config.timeouts,
    )
    if config.trace:
        result(actor.timelines.remote(), config.timeouts.job, "starting the trace")
        undo.callback(_save_trace, actor, Path(config.trace))
    if name is not None:
        names.publish(actor, dataclasses.replace(launched, actor=None), config.timeouts.job)
        ownership.pop_all()
    return launched


def attach(name: str, address: str | None, seconds: float, undo: contextlib.ExitStack) -> Launched:
    """Find a named engine."""
    cluster = Cluster.acquire(address or (None if ray.is_initialized() or os.environ.get("RAY_ADDRESS") else "auto"))
    undo.callback(cluster.release)
    actor, launched = names.look_up(name, seconds)
    return dataclasses.replace(launched, actor=actor)


def _await_topology(config: Config, models: Models, cluster: Cluster) -> Topology:
    """Devices that another engine has just given up take a moment to show as free."""
    deadline = time.monotonic() + (0 if cluster.embedded else min(10, config.timeouts.placement))
    while True:
        sweep()
        try:
            return plan_topology(config, models, free_nodes(), cluster.embedded)
        except ResourceError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.25)


def _save_trace(actor: Any, path: Path) -> None:
    try:
        timelines = result(actor.timelines.remote(), 60, "reading the trace")
        write_trace(path, {f"replica {number}": timeline for number, timeline in timelines.items()})
    except RayspecError as error:
        logger.warning("No trace was written: %s", error)


def stop(actor: Any) -> None:
    if ray.is_initialized():
        with contextlib.suppress(RayspecError):
            result(actor.close.remote(), 10, "closing")
        ray.kill(actor)
        sweep()


@contextlib.contextmanager
def _stage(name: str, shown: bool) -> Iterator[None]:
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
    if console.is_terminal:
        with console.status(name):
            yield
    else:
        console.print(f"{name}...", soft_wrap=True)
        yield
