"""Starts an engine: reads the models, reserves devices, downloads and loads. Also finds and stops an engine."""

import contextlib
import dataclasses
import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from rich.console import Console

from rayspec.actors.client import named_engines
from rayspec.actors.client.controls import Controls
from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.trace import TRACE_FORMAT, by_replica, write_trace
from rayspec.actors.replica.model_loader import Loaded
from rayspec.actors.router.actor import ROUTER_OPTIONS, Router, deposit
from rayspec.cluster.calls import logging_failure, result
from rayspec.cluster.devices import await_topology
from rayspec.cluster.imports import import_in_background
from rayspec.cluster.logs import follow
from rayspec.cluster.placement_groups import sweep
from rayspec.cluster.session import Cluster
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.errors import RayspecError
from rayspec.files.access import require_replaceable
from rayspec.frontend.prompts import PromptEncoder
from rayspec.models.hub.digests import fingerprint_of
from rayspec.models.hub.preflight import files_of
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.topology import Topology
from rayspec.protocol import Vocabulary

if TYPE_CHECKING:
    from rayspec.frontend.pairing import Pair

logger = logging.getLogger("rayspec")

_PAIRING_MODULE = "rayspec.frontend.pairing"
_CLOSE_SECONDS = 10
_READ_TRACE_SECONDS = 60


@dataclass(slots=True, frozen=True)
class _EnginePlan:
    """All that is decided about an engine before its first actor starts."""

    config: Config
    pair: "Pair"
    topology: Topology
    device_reason: str
    store: WeightStore
    front_end_parts: tuple[object, ...]  # The parts of the fingerprint that do not come from the replicas.


def launch(
    config: Config,
    address: str | None,
    progress: bool,
    undo: contextlib.ExitStack,
    *,
    name: str | None = None,
    owner: type = Router,
    planned: tuple[Topology, str] | None = None,
    while_workers_start: Callable[[Vocabulary], None] | None = None,
) -> EngineHandle:
    """Start an engine, and wait until it is ready. Closing `undo` stops the engine, unless it has a `name`.

    `owner` is the class of the actor that owns the workers. `planned` is the result of `await_topology`, if the devices
    have been chosen already. `while_workers_start` is work of the caller's, to be done while this process is idle.
    """
    if config.trace:
        require_replaceable(Path(config.trace), TRACE_FORMAT)

    with _showing_progress(f"Reading {config.target_model}", progress):
        pair = _read_models(config, address, undo)

    with _showing_progress("Starting the workers", progress):
        cluster = Cluster.acquire(address)
        undo.callback(cluster.release)

        actor_options = {}
        if name is not None:
            actor_options = named_engines.claim(name, cluster.embedded)
        plan = _plan_engine(config, pair, cluster, planned)
        actor = _create_owner(owner, actor_options, plan)
        ownership = undo.enter_context(contextlib.ExitStack())
        ownership.callback(stop, actor)

        placing = actor.place.remote()
        if while_workers_start:
            while_workers_start(pair.vocabulary)
        result(placing, 2 * config.timeouts.placement + config.timeouts.job, "starting the workers")

    if cluster.embedded:  # On any other cluster, each node downloads for itself.
        _download_weights(plan.topology, progress)

    with _showing_progress("Loading the weights", progress):
        loaded: Loaded = result(actor.load.remote(), config.timeouts.load + config.timeouts.job, "loading")
        handle = _handle_of(actor, plan, loaded)
        for adapter_name, source in config.lora.items():
            Controls(handle).add_adapter(adapter_name, source)
    _report_ready(plan, loaded, progress)

    if owner is Router:
        log_relay = follow(actor, from_start=True)
        undo.callback(log_relay.close)
    if config.trace:
        result(actor.timelines.remote(), config.timeouts.job, "starting the trace")
        undo.callback(_save_trace, actor, Path(config.trace))
    if name is not None:
        named_engines.publish(actor, dataclasses.replace(handle, actor=None), config.timeouts.job)
        ownership.pop_all()
    return handle


def attach(name: str, address: str | None, seconds: float, undo: contextlib.ExitStack) -> EngineHandle:
    """Find a named engine, and wait up to `seconds` while it loads. Closing `undo` leaves the engine running."""
    knows_cluster = address or ray.is_initialized() or os.environ.get("RAY_ADDRESS")
    if not knows_cluster:
        address = "auto"  # A new embedded Ray would have no engine.
    cluster = Cluster.acquire(address)
    undo.callback(cluster.release)

    actor, handle = named_engines.look_up(name, seconds)
    log_relay = follow(actor, from_start=False)
    undo.callback(log_relay.close)
    return dataclasses.replace(handle, actor=actor)


def stop(actor: Any) -> None:
    """Stop the engine that this actor owns, and free its devices."""
    if not ray.is_initialized():
        return
    with logging_failure("The engine did not close by itself, so it is killed."):
        result(actor.close.remote(), _CLOSE_SECONDS, "closing")
    ray.kill(actor)
    sweep()


def _read_models(config: Config, address: str | None, undo: contextlib.ExitStack) -> "Pair":
    """Read the models' configs and the tokenizer. If transformers has yet to be imported, Ray starts meanwhile."""
    if _PAIRING_MODULE not in sys.modules:
        with import_in_background(_PAIRING_MODULE):
            cluster = Cluster.acquire(address)
            undo.callback(cluster.release)

    from rayspec.frontend.pairing import read_pair

    return read_pair(config)


def _plan_engine(config: Config, pair: "Pair", cluster: Cluster, planned: tuple[Topology, str] | None) -> _EnginePlan:
    if planned is None:
        planned = await_topology(config, pair.models, cluster.embedded)
    topology, device_reason = planned

    store_folder = cluster.folder / f"weights-{uuid.uuid4().hex}"
    return _EnginePlan(
        config=config,
        pair=pair,
        topology=topology,
        device_reason=device_reason,
        store=WeightStore(store_folder, config.timeouts.job),
        front_end_parts=_front_end_parts(config, pair),
    )


def _front_end_parts(config: Config, pair: "Pair") -> tuple[object, ...]:
    """List what decides the tokens outside the replicas. The values and their order go into the fingerprint."""
    tokenizer = (pair.vocabulary.tokenizer, pair.tokenizer.chat_template, pair.tokenizer.special_tokens_map)

    reward_settings = None
    if config.reward.on:
        reward_settings = config.reward.model_dump(exclude={"model", "function"})

    reward_function = config.reward.function
    if callable(reward_function):
        function_name = getattr(reward_function, "__qualname__", type(reward_function).__qualname__)
        reward_function = f"{reward_function.__module__}:{function_name}"

    parts: list[object] = [
        tokenizer,
        pair.vocabulary.end_tokens,
        pair.sampling_defaults,
        reward_settings,
        reward_function,
    ]
    if config.target.template_date:
        parts.append(str(config.target.template_date))
    return tuple(parts)


def _create_owner(owner: type, actor_options: dict[str, Any], plan: _EnginePlan) -> Any:
    """Create the actor that starts and owns the workers."""
    actor_class = ray.remote(owner)
    vocabulary = plan.pair.vocabulary
    if owner is not Router:
        return actor_class.options(num_cpus=0, **actor_options).remote(plan.config, plan.topology, vocabulary)

    arguments_key = deposit(plan.config, plan.topology, vocabulary, plan.store, plan.front_end_parts)
    return actor_class.options(num_cpus=0, **actor_options, **ROUTER_OPTIONS).remote(arguments_key)


def _download_weights(topology: Topology, progress: bool) -> None:
    for model in topology.target, topology.draft, topology.reward:
        if model:
            files_of(model.spec, progress=progress)


def _handle_of(actor: Any, plan: _EnginePlan, loaded: Loaded) -> EngineHandle:
    config = plan.config
    pair = plan.pair
    target = plan.topology.target

    encoder = PromptEncoder(
        tokenizer=pair.tokenizer,
        vocab_size=pair.models.vocab_size,
        vocabulary=pair.vocabulary,
        max_model_len=loaded.max_model_len,
        guidance=config.reward.guidance(),
        date=config.target.template_date,
    )
    most_decode_replicas = config.most_replicas - config.prefill_replicas
    summary = (
        f"model={config.target_model} dtype={target.spec.dtype} device={target.device} "
        f"context={loaded.max_model_len} kv_cache_tokens={loaded.kv_cache_tokens} drafter={config.draft_model}"
    )
    return EngineHandle(
        actor=actor,
        encoder=encoder,
        model=config.target_model,
        sampling_defaults=pair.sampling_defaults,
        capacity=config.scheduler.max_running * most_decode_replicas,
        topology=plan.topology,
        timeouts=config.timeouts,
        fingerprint=fingerprint_of(loaded.fingerprint_parts, *plan.front_end_parts),
        summary=summary,
        store=plan.store,
        manifests=loaded.manifests,
    )


def _report_ready(plan: _EnginePlan, loaded: Loaded, progress: bool) -> None:
    """Give the warnings of the loading, and say what is running."""
    for warning in loaded.warnings:
        logger.warning(warning)

    config = plan.config
    topology = plan.topology
    target = _model_label(config.target_model, topology.target)
    drafter = "no drafter"
    if config.draft_model != "none":
        drafter = f"drafter {_model_label(config.draft_model, topology.draft)}"
    text = (
        f"Ready: {target} with {drafter}, on {topology.target.device} because {plan.device_reason} "
        f"({loaded.kernels} kernels, a cache of {loaded.kv_cache_tokens} tokens)"
    )

    suggestion = plan.pair.suggestion
    if suggestion:
        finding = "has a known drafter"
        if suggestion == "mtp":
            finding = "has a draft head of its own"
        text += f"\nThis model {finding}. To use it, add --draft {suggestion}, or set draft.model."

    if progress:
        print(text, file=sys.stderr)
    else:
        logger.info(text)


def _model_label(model: str, plan: ModelPlan | None) -> str:
    if plan and plan.spec.fallback:
        return f"{model} (run through transformers)"
    return model


def _save_trace(actor: Any, path: Path) -> None:
    try:
        timelines = result(actor.timelines.remote(), _READ_TRACE_SECONDS, "reading the trace")
        write_trace(path, by_replica(timelines))
    except RayspecError as error:
        logger.warning("No trace was written: %s", error, exc_info=True)


@contextlib.contextmanager
def _showing_progress(activity: str, shown: bool) -> Iterator[None]:
    """Show a spinner while the block runs. If standard error is no terminal, print one line instead."""
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
    if console.is_terminal:
        with console.status(activity):
            yield
    else:
        console.print(f"{activity}...", soft_wrap=True)
        yield
