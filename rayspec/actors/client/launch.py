"""Starts an engine: reads the models, reserves devices, downloads and loads."""

import contextlib
import dataclasses
import logging
import os
import sys
import uuid
from collections.abc import Iterator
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

_PAIRING = "rayspec.frontend.pairing"


@dataclass(slots=True, frozen=True)
class Loading:
    """An engine whose weights are being loaded. It can be pickled, so that another process can wait for it too."""

    actor: Any
    call: Any  # of the actor's `load`
    config: Config
    topology: Topology
    tokenizer: Any
    vocabulary: Vocabulary
    vocab_size: int
    sampling_defaults: dict[str, float]
    front_end: tuple[object, ...]  # what decides tokens besides the replicas, for the fingerprint
    store: WeightStore

    def loaded(self) -> Loaded:
        return result(self.call, self.config.timeouts.load + self.config.timeouts.job, "loading")

    def handle(self) -> EngineHandle:
        """Wait for the weights, and return the engine."""
        config, loaded, target = self.config, self.loaded(), self.topology.target
        guidance, date = config.reward.guidance(), config.target.template_date
        return EngineHandle(
            self.actor,
            PromptEncoder(self.tokenizer, self.vocab_size, self.vocabulary, loaded.max_model_len, guidance, date),
            config.target_model,
            self.sampling_defaults,
            config.scheduler.max_running * (config.most_replicas - config.prefill_replicas),
            self.topology,
            config.timeouts,
            fingerprint_of(loaded.fingerprint_parts, *self.front_end),
            f"model={config.target_model} dtype={target.spec.dtype} device={target.device} "
            f"context={loaded.max_model_len} kv_cache_tokens={loaded.kv_cache_tokens} drafter={config.draft_model}",
            self.store,
            loaded.manifests,
        )


class Launch:
    """The start of an `owner` actor and its workers, in three stages between which the caller can do other work.

    The constructor starts the workers, `begin_loading` starts them loading, and `finish` waits for them. The last two
    can be called again. What is to end with this program is put on `undo`.
    """

    def __init__(
        self,
        config: Config,
        address: str | None,
        progress: bool,
        undo: contextlib.ExitStack,
        *,
        name: str | None = None,
        owner: type = Router,
        planned: tuple[Topology, str] | None = None,
    ) -> None:
        """`planned` is what `await_topology` has given, if the devices have been chosen already."""
        if config.trace:
            require_replaceable(Path(config.trace), TRACE_FORMAT)
        self._config, self._progress, self._undo, self._name = config, progress, undo, name
        self._has_router = owner is Router
        self._loading: Loading | None = None
        self._handle: EngineHandle | None = None
        with _stage(f"Reading {config.target_model}", progress):
            if _PAIRING not in sys.modules:  # importing transformers takes as long as starting Ray
                with import_in_background(_PAIRING):
                    undo.callback(Cluster.acquire(address).release)
            from rayspec.frontend.pairing import read_pair

            self._pair = read_pair(config)
        with _stage("Starting the workers", progress):
            cluster = Cluster.acquire(address)
            undo.callback(cluster.release)
            self.embedded = cluster.embedded
            options = {} if name is None else named_engines.claim(name, cluster.embedded)
            self._topology, self._device_reason = planned or await_topology(config, self._pair.models, cluster.embedded)
            arguments: tuple[Any, ...] = config, self._topology, self._pair.vocabulary
            self._store = WeightStore(cluster.folder / f"weights-{uuid.uuid4().hex}", config.timeouts.job)
            self._front_end = _front_end_identity(config, self._pair)
            if self._has_router:
                key = deposit(config, self._topology, self._pair.vocabulary, self._store, self._front_end)
                options, arguments = options | ROUTER_OPTIONS, (key,)
            self.actor: Any = ray.remote(owner).options(num_cpus=0, **options).remote(*arguments)
            self._ownership = undo.enter_context(contextlib.ExitStack())
            self._ownership.callback(stop, self.actor)
            self._placing = self.actor.place.remote()

    def begin_loading(self) -> Loading:
        """Wait for the workers and for any download, and tell the workers to load the weights."""
        config, topology, pair = self._config, self._topology, self._pair
        if not self._loading:
            with _stage("Starting the workers", self._progress, again=True):
                result(self._placing, 2 * config.timeouts.placement + config.timeouts.job, "starting the workers")
            if self.embedded:  # on a real cluster each node fetches for itself, and the driver needs no weights
                for plan in filter(None, (topology.target, topology.draft, topology.reward)):
                    files_of(plan.spec, progress=self._progress)
            self._loading = Loading(
                self.actor,
                self.actor.load.remote(),
                config,
                topology,
                pair.tokenizer,
                pair.vocabulary,
                pair.models.vocab_size,
                pair.sampling_defaults,
                self._front_end,
                self._store,
            )
        return self._loading

    def finish(self) -> EngineHandle:
        """Wait for the weights, and return the engine."""
        config, loading = self._config, self.begin_loading()
        if self._handle:
            return self._handle
        with _stage("Loading the weights", self._progress):
            loaded, handle = loading.loaded(), loading.handle()
            for name, source in config.lora.items():
                Controls(handle).add_adapter(name, source)
        for warning in loaded.warnings:
            logger.warning(warning)
        ready = _ready_line(config, self._topology, loaded, self._device_reason)
        if partner := self._pair.suggestion:
            kind = "has a draft head of its own" if partner == "mtp" else "has a known drafter"
            ready += f"\nThis model {kind}. To use it, add --draft {partner}, or set draft.model."
        if self._progress:
            print(ready, file=sys.stderr)
        else:
            logger.info(ready)
        self._handle = handle
        if self._has_router:
            self._undo.callback(follow(self.actor, from_start=True).close)
        if config.trace:
            result(self.actor.timelines.remote(), config.timeouts.job, "starting the trace")
            self._undo.callback(_save_trace, self.actor, Path(config.trace))
        if self._name is not None:
            named_engines.publish(self.actor, dataclasses.replace(self._handle, actor=None), config.timeouts.job)
            self._ownership.pop_all()
        return self._handle

    def stop(self) -> None:
        """Stop the engine now. Closing `undo` later does not stop it a second time."""
        self._ownership.close()


def launch(
    config: Config, address: str | None, progress: bool, undo: contextlib.ExitStack, **options: Any
) -> EngineHandle:
    """Start an engine and wait until it is ready. The arguments are those of `Launch`."""
    return Launch(config, address, progress, undo, **options).finish()


def attach(name: str, address: str | None, seconds: float, undo: contextlib.ExitStack) -> EngineHandle:
    """Find a named engine."""
    cluster = Cluster.acquire(address or (None if ray.is_initialized() or os.environ.get("RAY_ADDRESS") else "auto"))
    undo.callback(cluster.release)
    actor, handle = named_engines.look_up(name, seconds)
    undo.callback(follow(actor, from_start=False).close)
    return dataclasses.replace(handle, actor=actor)


def _ready_line(config: Config, topology: Topology, loaded: Loaded, device_reason: str) -> str:
    def named(model: str, plan: ModelPlan | None) -> str:
        return f"{model} (run through transformers)" if plan and plan.spec.fallback else model

    drafter = f"drafter {named(config.draft_model, topology.draft)}" if config.draft_model != "none" else "no drafter"
    return (
        f"Ready: {named(config.target_model, topology.target)} with {drafter}, on {topology.target.device} because "
        f"{device_reason} ({loaded.kernels} kernels, a cache of {loaded.kv_cache_tokens} tokens)"
    )


def _front_end_identity(config: Config, pair: "Pair") -> tuple[object, ...]:
    reward = config.reward.model_dump(exclude={"model", "function"}) if config.reward.on else None
    function = config.reward.function
    if callable(function):
        function = f"{function.__module__}:{getattr(function, '__qualname__', type(function).__qualname__)}"
    text = pair.vocabulary.tokenizer, pair.tokenizer.chat_template, pair.tokenizer.special_tokens_map
    date = [str(config.target.template_date)] if config.target.template_date else []
    return text, pair.vocabulary.end_tokens, pair.sampling_defaults, reward, function, *date


def _save_trace(actor: Any, path: Path) -> None:
    try:
        write_trace(path, by_replica(result(actor.timelines.remote(), 60, "reading the trace")))
    except RayspecError as error:
        logger.warning("No trace was written: %s", error, exc_info=True)


def stop(actor: Any) -> None:
    if ray.is_initialized():
        with logging_failure("The engine did not close by itself, so it is killed."):
            result(actor.close.remote(), 10, "closing")
        ray.kill(actor)
        sweep()


@contextlib.contextmanager
def _stage(name: str, shown: bool, again: bool = False) -> Iterator[None]:
    """Show a spinner on a terminal. Elsewhere print a line, unless the stage has been shown before."""
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
    if console.is_terminal:
        with console.status(name):
            yield
    else:
        if not again:
            console.print(f"{name}...", soft_wrap=True)
        yield
