"""Starts a replica: reads the models, reserves devices, downloads and loads."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
from rich.console import Console

from rayspec.actors.calls import result
from rayspec.actors.cluster import Cluster, free_nodes
from rayspec.actors.coordinator import Coordinator, Loaded
from rayspec.actors.topology import Models, Topology, plan_topology
from rayspec.config import Config
from rayspec.errors import RayspecError, ResourceError
from rayspec.models.hub import weight_files
from rayspec.prompts import PromptEncoder

logger = logging.getLogger("rayspec")


@dataclass(slots=True, frozen=True)
class Launched:
    coordinator: Any
    encoder: PromptEncoder
    loaded: Loaded


def launch(config: Config, address: str | None, progress: bool, undo: contextlib.ExitStack) -> Launched:
    """Everything that is started is put on `undo`."""
    with _stage(f"Reading {config.target_model}", progress):
        from rayspec.pairing import read_pair  # transformers takes seconds to import

        pair = read_pair(config)
    with _stage("Starting the workers", progress):
        cluster = Cluster.acquire(address)
        undo.callback(cluster.release)
        topology = _await_topology(config, pair.models, cluster)
        coordinator = (
            ray.remote(Coordinator)
            .options(num_cpus=0)
            .remote(config, topology, pair.tokenizer.backend_tokenizer.to_str())
        )
        undo.callback(_stop, coordinator)
        result(coordinator.place.remote(), 2 * config.timeouts.placement + config.timeouts.job, "starting the workers")
    if cluster.embedded:  # on a real cluster each node fetches for itself, and the driver needs no weights
        for spec in filter(None, (pair.models.target, pair.models.draft)):
            weight_files(spec.source, spec.revision, progress=progress)
    with _stage("Loading the weights", progress):
        loaded: Loaded = result(coordinator.load.remote(), config.timeouts.load + config.timeouts.job, "loading")
    for warning in loaded.warnings:
        logger.warning(warning)
    if progress:
        drafter = f"drafter {config.draft_model}" if config.draft_model != "none" else "no drafter"
        where = f"{topology.target.device}, {loaded.kernels} kernels, a cache of {loaded.kv_cache_tokens} tokens"
        print(f"Ready: {config.target_model} with {drafter} ({where})", file=sys.stderr)
    encoder = PromptEncoder(pair.tokenizer, pair.models.vocab_size, pair.end_tokens, loaded.max_model_len)
    return Launched(coordinator, encoder, loaded)


def _await_topology(config: Config, models: Models, cluster: Cluster) -> Topology:
    """Devices that another engine has just given up take a moment to show as free."""
    deadline = time.monotonic() + (0 if cluster.embedded else min(5, config.timeouts.placement))
    while True:
        try:
            return plan_topology(config, models, free_nodes(), cluster.embedded)
        except ResourceError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.25)


def _stop(coordinator: Any) -> None:
    if ray.is_initialized():
        with contextlib.suppress(RayspecError):
            result(coordinator.close.remote(), 10, "closing")
        ray.kill(coordinator)


@contextlib.contextmanager
def _stage(name: str, shown: bool) -> Iterator[None]:
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
    if console.is_terminal:
        with console.status(name):
            yield
    else:
        console.print(f"{name}...", soft_wrap=True)
        yield
