"""Ties the life of an application's engine to the application, and not to the replica that handles HTTP.

Ray Serve replaces a replica that fails. The engine holds updated weights, adapters and a pause, so it must stay. It is
therefore a named engine, which the first replica starts and later ones find. Serve has no hook for the deletion of an
application, so a small actor watches for that.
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


class Turn(enum.Enum):
    """What a replica is to do about its engine."""

    START = enum.auto()
    ATTACH = enum.auto()
    WAIT = enum.auto()


def open_own_engine(engine: OwnEngine, undo: contextlib.ExitStack) -> EngineHandle:
    """Find the engine of this replica's application, or start it."""
    context = serve.get_replica_context()
    name = _prefix_of(context.app_name) + engine.build_id
    replica = ray.get_runtime_context().get_actor_id()
    timeouts = engine.config.timeouts
    seconds = DRAIN_SECONDS + timeouts.load + timeouts.job
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        turn = Turn.WAIT
        with logging_failure("The keeper of the engine did not answer, and will be asked again."):
            keeper = _keeper_of(context.app_name, context.deployment)
            turn = result(keeper.join.remote(name, replica), _CALL_SECONDS, "finding the engine")
        if turn is Turn.START:
            return launch(engine.config, None, True, undo, name=name)
        if turn is Turn.ATTACH:
            return attach(name, None, timeouts.job, undo)
        time.sleep(_CHECK_SECONDS)
    raise EngineError(f"The engine that another replica is starting was not ready in {seconds:g} s. See Ray's logs.")


def release_own_engines() -> None:
    """Free the engines that earlier deployments of this replica's application started, once they have drained."""
    context = serve.get_replica_context()
    if _engines_of(context.app_name):
        keeper = _keeper_of(context.app_name, context.deployment)
        result(keeper.supersede_all.remote(), _CALL_SECONDS, "freeing the application's earlier engine")


class EngineKeeper:
    """Says which replica starts an application's engine, and stops the engines that the application no longer needs."""

    def __init__(self, application: str, deployment: str) -> None:
        log_to_stderr("info")
        self._application = application
        self._deployment = deployment
        self._controller = serve_controller_id()
        self._replicas: defaultdict[str, set[str]] = defaultdict(set)  # The actor ids of each engine's HTTP replicas.
        self._starter: str | None = None  # The replica that was last told to start an engine.
        self._superseded: set[str] = set()  # The engines of the application's earlier deployments.
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="rayspec-keeper", daemon=True).start()

    def join(self, engine: str, replica: str) -> Turn:
        """Note that a replica wants the engine of this name, and tell it what to do."""
        with self._lock:
            self._replicas[engine].add(replica)
            engines = _engines_of(self._application)
            self._superseded = engines - {engine}
            self._stop_superseded()
            if engine in engines and named_engines.is_ready(engine, _CALL_SECONDS):
                return Turn.ATTACH
            if self._starter != replica and self._starter in self._living_replicas(engine):
                return Turn.WAIT
            if self._superseded and (self._replica_states() or {}).get("STOPPING"):
                return Turn.WAIT  # The earlier engine still has the devices, until its requests have finished.
            if engine in engines:  # The replica that was loading it has died.
                self._stop(engine)
            self._starter = replica
            return Turn.START

    def supersede_all(self) -> None:
        with self._lock:
            self._superseded = _engines_of(self._application)

    def _watch(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            try:
                with self._lock:
                    self._check()
            except Exception:
                logger.exception("The application %r could not be checked, so its engine stays.", self._application)

    def _check(self) -> None:
        self._stop_superseded()
        if any(self._living_replicas(engine) for engine in self._replicas):
            return
        if self._replica_states() is None:
            for engine in _engines_of(self._application):
                self._stop(engine)
            ray.kill(ray.get_runtime_context().current_actor)
            time.sleep(_CALL_SECONDS)  # The lock stays held, so that no replica joins a keeper that is about to end.

    def _stop_superseded(self) -> None:
        for engine in list(self._superseded):
            if not self._living_replicas(engine):
                self._stop(engine)

    def _stop(self, engine: str) -> None:
        logger.info("Stopping the engine %r.", engine)
        self._superseded.discard(engine)
        stop(named_engines.actor_of(engine))

    def _living_replicas(self, engine: str) -> set[str]:
        self._replicas[engine] = {each for each in self._replicas[engine] if not actor_is_dead(each)}
        return self._replicas[engine]

    def _replica_states(self) -> dict[str, int] | None:
        """Count the deployment's replicas by their state. Returns None if the deployment has been deleted."""
        if self._controller is None or actor_is_dead(self._controller):
            return None
        application = serve.status().applications.get(self._application)
        if application is None or self._deployment not in application.deployments:
            return None
        return application.deployments[self._deployment].replica_states


def _keeper_of(application: str, deployment: str) -> Any:
    keeper = ray.remote(EngineKeeper).options(
        name=application,
        namespace=_NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        resources=ON_HEAD,
        max_restarts=-1,
    )
    return keeper.remote(application, deployment)


def _prefix_of(application: str) -> str:
    return f"serve/{application}/"


def _engines_of(application: str) -> set[str]:
    prefix = _prefix_of(application)
    return {name for name in named_engines.names() if name.rpartition("/")[0] + "/" == prefix}
