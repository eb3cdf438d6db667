"""Ties the life of a Ray Serve application's engine to the application, and not to the replica that handles HTTP.

Ray Serve replaces a replica that fails. The engine has updated weights, adapters and perhaps a pause, so the engine
must stay. It is therefore a named engine, which the first replica starts and later replicas find. Ray Serve has no
hook for the deletion of an application, so a small actor, the keeper, watches for that.

In this module, a replica is always one of Ray Serve's, and never one of the engine's copies of the models.
"""

import contextlib
import enum
import logging
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve

from rayspec.actors.client import named_engines
from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.launch import attach, launch, stop
from rayspec.cluster.calls import logging_failure, result
from rayspec.cluster.ray_internals import ON_HEAD, actor_is_dead, serve_controller_id
from rayspec.config.settings import Config
from rayspec.errors import EngineError
from rayspec.files.log_output import log_to_stderr
from rayspec.serve.options import DRAIN_SECONDS

logger = logging.getLogger("rayspec")

_NAMESPACE = "rayspec-keepers"
_CHECK_SECONDS = 1.0
_CALL_SECONDS = 60


@dataclass(slots=True, frozen=True)
class OwnEngine:
    """The engine that an application starts for itself."""

    config: Config
    build_id: str  # Each call of `build_app` has a new id, so a new deployment gets a new engine.


class Action(enum.Enum):
    """What a replica is to do about its engine."""

    START = enum.auto()
    ATTACH = enum.auto()
    WAIT = enum.auto()


def open_own_engine(engine: OwnEngine, undo: contextlib.ExitStack) -> EngineHandle:
    """Find the engine of this replica's application, or start that engine."""
    application = serve.get_replica_context().app_name
    engine_name = f"{_name_prefix(application)}/{engine.build_id}"

    # The replica may have to wait for an earlier engine to drain, and then for another replica to start this engine.
    timeouts = engine.config.timeouts
    seconds = DRAIN_SECONDS + timeouts.load + timeouts.job
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        action = _ask_keeper(engine_name)
        if action is Action.START:
            return launch(engine.config, address=None, progress=True, undo=undo, name=engine_name)
        if action is Action.ATTACH:
            return attach(engine_name, address=None, seconds=timeouts.job, undo=undo)
        time.sleep(_CHECK_SECONDS)
    raise EngineError(f"The engine that another replica is starting was not ready in {seconds:g} s. See Ray's logs.")


def release_own_engines() -> None:
    """Free the engines that earlier deployments of this replica's application started, once they have drained."""
    application = serve.get_replica_context().app_name
    if _engine_names_of(application):
        call = _own_keeper().supersede_all.remote()
        result(call, _CALL_SECONDS, "freeing the application's earlier engine")


class EngineKeeper:
    """Says which replica starts an application's engine, and stops the engines that the application no longer needs."""

    def __init__(self, application: str, deployment: str) -> None:
        log_to_stderr("info")
        self._application = application
        self._deployment = deployment
        self._controller_id = serve_controller_id()
        self._replica_ids_by_engine: defaultdict[str, set[str]] = defaultdict(set)  # A replica's id is its actor id.
        self._starter_id: str | None = None  # The replica that was last told to start an engine.
        self._superseded_engines: set[str] = set()  # The engines of the application's earlier deployments.
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="rayspec-keeper", daemon=True).start()

    def join(self, engine_name: str, replica_id: str) -> Action:
        """Note that a replica wants the engine of this name, and tell the replica what to do."""
        with self._lock:
            self._replica_ids_by_engine[engine_name].add(replica_id)
            existing_engines = _engine_names_of(self._application)
            self._superseded_engines = existing_engines - {engine_name}
            self._stop_unused_superseded_engines()

            engine_exists = engine_name in existing_engines
            if engine_exists and named_engines.is_ready(engine_name, _CALL_SECONDS):
                return Action.ATTACH
            if self._starter_id != replica_id and self._starter_id in self._living_replicas_of(engine_name):
                return Action.WAIT
            if self._superseded_engines and self._has_draining_replica():
                return Action.WAIT  # The earlier engine keeps the devices until its requests have finished.

            if engine_exists:  # The replica that was loading the engine has died.
                self._stop_engine(engine_name)
            self._starter_id = replica_id
            return Action.START

    def supersede_all(self) -> None:
        """Have each of the application's engines stopped once its last replica has gone."""
        with self._lock:
            self._superseded_engines = _engine_names_of(self._application)

    def _watch(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            try:
                with self._lock:
                    self._stop_unused_superseded_engines()
                    if self._is_application_gone():
                        self._stop_everything()
            except Exception:
                logger.exception("The application %r could not be checked, so its engine stays.", self._application)

    def _is_application_gone(self) -> bool:
        if any(self._living_replicas_of(engine_name) for engine_name in self._replica_ids_by_engine):
            return False
        return self._count_replicas_by_state() is None

    def _stop_everything(self) -> None:
        """Stop the application's engines, and then this keeper."""
        for engine_name in _engine_names_of(self._application):
            self._stop_engine(engine_name)
        ray.kill(ray.get_runtime_context().current_actor)
        time.sleep(_CALL_SECONDS)  # The lock stays held, so that no replica joins a keeper that is about to end.

    def _stop_unused_superseded_engines(self) -> None:
        for engine_name in list(self._superseded_engines):
            if not self._living_replicas_of(engine_name):
                self._stop_engine(engine_name)

    def _stop_engine(self, engine_name: str) -> None:
        logger.info("Stopping the engine %r.", engine_name)
        self._superseded_engines.discard(engine_name)
        stop(named_engines.actor_of(engine_name))

    def _living_replicas_of(self, engine_name: str) -> set[str]:
        """Forget an engine's dead replicas, and return the ids of the others."""
        known_ids = self._replica_ids_by_engine[engine_name]
        living_ids = {replica_id for replica_id in known_ids if not actor_is_dead(replica_id)}
        self._replica_ids_by_engine[engine_name] = living_ids
        return living_ids

    def _has_draining_replica(self) -> bool:
        counts = self._count_replicas_by_state()
        return counts is not None and counts.get("STOPPING", 0) > 0

    def _count_replicas_by_state(self) -> dict[str, int] | None:
        """Count the deployment's replicas by their state. Returns None if the deployment has been deleted."""
        if self._controller_id is None or actor_is_dead(self._controller_id):
            return None
        application = serve.status().applications.get(self._application)
        if application is None or self._deployment not in application.deployments:
            return None
        return application.deployments[self._deployment].replica_states


def _ask_keeper(engine_name: str) -> Action:
    replica_id = ray.get_runtime_context().get_actor_id()
    with logging_failure("The keeper of the engine did not answer, and will be asked again."):
        call = _own_keeper().join.remote(engine_name, replica_id)
        return result(call, _CALL_SECONDS, "finding the engine")
    return Action.WAIT


def _own_keeper() -> Any:
    """Find or start the keeper of this replica's application."""
    context = serve.get_replica_context()
    keeper_class = ray.remote(EngineKeeper).options(
        name=context.app_name,
        namespace=_NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        resources=ON_HEAD,
        max_restarts=-1,
    )
    return keeper_class.remote(context.app_name, context.deployment)


def _name_prefix(application: str) -> str:
    """An application's engine is named with this prefix, a slash and the engine's `build_id`."""
    return f"serve/{application}"


def _engine_names_of(application: str) -> set[str]:
    names = set()
    for name in named_engines.names():
        prefix, _, _build_id = name.rpartition("/")
        if prefix == _name_prefix(application):
            names.add(name)
    return names
