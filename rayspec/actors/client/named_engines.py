"""Named engines, which outlive the program that starts them."""

import dataclasses
import pickle
from typing import Any

import ray

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.router.actor import Router
from rayspec.actors.router.messages import Publication
from rayspec.actors.router.persistence import NAMESPACE
from rayspec.cluster.calls import Handle, remote, result
from rayspec.errors import ConfigError, EngineError
from rayspec.protocol.version import __version__


def claim(name: str, embedded: bool) -> dict[str, Any]:
    """Check that a new engine can have this name, and return the actor options that give it the name."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f"An engine's name must be a non-empty string (got {name!r}).")
    if embedded:
        raise ConfigError(
            "A named engine outlives its program, and an embedded Ray does not. "
            "Start a cluster and give its address, or leave the name out."
        )
    if name in names():
        raise ConfigError(f"An engine named {name!r} is running. Use Engine.connect, or choose another name.")
    return {"name": name, "namespace": NAMESPACE, "lifetime": "detached"}


def publish(handle: EngineHandle, seconds: float) -> None:
    """Let other programs connect to this engine."""
    # The actor's handle is left out, because each program gets its own handle from Ray, by the engine's name.
    without_actor = dataclasses.replace(handle, actor=Handle())
    publication = Publication(__version__, pickle.dumps(without_actor))
    result(remote(handle.actor, Router.publish, publication), seconds, "taking its name")


def actor_of(name: str) -> Handle[Router]:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        running = names()
        hint = "Check the address."
        if running:
            hint = f"Running: {', '.join(running)}."
        raise EngineError(f"No engine is named {name!r} on this cluster. {hint} Engine(name=...) starts one.") from None


def is_ready(name: str, seconds: float) -> bool:
    """Return whether the named engine has finished its start."""
    return result(remote(actor_of(name), Router.is_published), seconds, "answering")


def look_up(name: str, seconds: float) -> EngineHandle:
    """Return the named engine's handle. If the engine is still loading, wait up to `seconds` for it."""
    actor = actor_of(name)
    publication = result(remote(actor, Router.publication), seconds, "loading")
    version = publication.rayspec_version
    if version != __version__:
        raise EngineError(f"The engine {name!r} runs rayspec {version}, and this is {__version__}. Install the same.")
    handle: EngineHandle = pickle.loads(publication.engine_handle)
    return dataclasses.replace(handle, actor=actor)


def names() -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)
