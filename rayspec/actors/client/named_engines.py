"""Named engines, which outlive the program that starts them."""

import pickle
from typing import Any

import ray

from rayspec.actors.router.actor import NAMESPACE
from rayspec.cluster.calls import result
from rayspec.errors import ConfigError, EngineError
from rayspec.protocol.version import __version__


def claim(name: str, embedded: bool) -> dict[str, Any]:
    """The actor options that give an engine this name."""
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


def publish(actor: Any, handle: object, seconds: float) -> None:
    result(actor.publish.remote(__version__, pickle.dumps(handle)), seconds, "taking its name")


def actor_of(name: str) -> Any:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        others = f"Running: {', '.join(names())}." if names() else "Check the address."
        raise EngineError(
            f"No engine is named {name!r} on this cluster. {others} Engine(name=...) starts one."
        ) from None


def is_ready(name: str, seconds: float) -> bool:
    """Whether the named engine has finished its start."""
    return result(actor_of(name).is_published.remote(), seconds, "answering")


def look_up(name: str, seconds: float) -> tuple[Any, Any]:
    """The named engine's actor and what it published. Waits for one that is still loading."""
    actor = actor_of(name)
    version, published = result(actor.published.remote(), seconds, "loading")
    if version != __version__:
        raise EngineError(f"The engine {name!r} runs rayspec {version}, and this is {__version__}. Install the same.")
    return actor, pickle.loads(published)


def names() -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)
