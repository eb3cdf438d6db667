"""Every use of Ray that has no public form.

To support a new version of Ray, check each function here against it, and raise the bound in pyproject.toml.
"""

import contextlib
import logging
import subprocess
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray
from ray._private import node, ray_constants, services, state, worker
from ray.experimental import internal_kv

logger = logging.getLogger("rayspec")

CHECKED_VERSION = "2.61"
ON_HEAD = {"node:__internal_head__": 0.001}  # A task or an actor that asks for these resources runs on the head node.

# These methods of a Ray node start the autoscaler, the log relay, the dashboard's head and Ray's own reaper.
_OPTIONAL_PROCESS_STARTERS = ("start_monitor", "start_log_monitor", "start_api_server", "start_reaper_process")
_SERVE_CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"
_SERVE_NAMESPACE = "serve"

_rays_print_to_stdstream = worker.print_to_stdstream


def warn_of_other_version() -> None:
    """Warn if this Ray is not the checked version. A job that uploads rayspec runs on whichever Ray the cluster has."""
    if not ray.__version__.startswith(f"{CHECKED_VERSION}."):
        logger.warning(
            "rayspec uses private parts of Ray %s, and this is Ray %s. If it fails, install 'ray[serve]==%s.*'.",
            CHECKED_VERSION,
            ray.__version__,
            CHECKED_VERSION,
        )


def free_resources_by_node() -> list[dict[str, float]]:
    return list(state.available_resources_per_node().values())


def actor_id(actor: Any) -> str:
    return actor._actor_id.hex()


def actor_is_dead(actor_id: str) -> bool:
    """Return whether an actor has ended for good. Ray's public state API would need the dashboard."""
    return state.actors(actor_id).get("State", "DEAD") == "DEAD"


def serve_controller_id() -> str | None:
    """Return the actor id of Ray Serve's controller, or None if Ray Serve is not running."""
    named_actors = ray.util.list_named_actors(all_namespaces=True)
    if {"name": _SERVE_CONTROLLER_NAME, "namespace": _SERVE_NAMESPACE} not in named_actors:
        return None
    return actor_id(ray.get_actor(_SERVE_CONTROLLER_NAME, _SERVE_NAMESPACE))


def store_put(namespace: str, key: str, value: bytes) -> None:
    """Write to Ray's store. The head node keeps the store, so a value outlives the program or actor that wrote it."""
    internal_kv._internal_kv_put(key, value, namespace=namespace)


def store_get(namespace: str, key: str) -> bytes:
    """Read from Ray's store. The result is empty if there is no such key."""
    return internal_kv._internal_kv_get(key, namespace=namespace) or b""


def store_delete(namespace: str, key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=namespace)


def set_cluster_mode(enabled: bool) -> bool:
    """Set Ray's cluster mode, and return the earlier mode. Outside cluster mode, Ray stays on loopback.

    Ray has an environment variable for the mode, but reads that variable only when Ray is imported.
    """
    was_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = enabled
    return was_enabled


@contextlib.contextmanager
def starting_only_core_processes(popen: Callable[..., "subprocess.Popen[bytes]"]) -> Iterator[None]:
    """Make `ray.init` start only the GCS and the raylet, and start those two through `popen`.

    An embedded cluster uses none of the other processes, and they would take half of its start.
    """
    with contextlib.ExitStack() as replacements:
        for method_name in _OPTIONAL_PROCESS_STARTERS:
            replacements.enter_context(_replacing(node.Node, method_name, _start_nothing))
        replacements.enter_context(_replacing(services, "ConsolePopen", popen))
        yield


def send_notices_to_stderr() -> None:
    """Keep Ray's notices, such as that of a worker's death, out of the program's results on standard output."""

    def print_notice(data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") == "raylet":
            data = data | {"is_err": True}
        _rays_print_to_stdstream(data, ignore_prefix)

    worker.print_to_stdstream = print_notice


def forget_token() -> None:
    """Make Ray read its auth token again. Ray caches the token for the process, but each cluster has its own."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


class ProxyConnection:
    """A client's connection to Ray Serve's proxy, as seen from the replica that answers the client's request."""

    def __init__(self, scope: Mapping[str, Any], receive: Any) -> None:
        self._receive = receive
        self._client_address = scope["client"]
        self._headers = scope["headers"]

    @staticmethod
    def carries(receive: object) -> bool:
        """Return whether the request with this ASGI `receive` came through the proxy."""
        return hasattr(receive, "_receive_asgi_messages")

    async def is_blocked(self) -> bool:
        """Return whether the proxy has to wait for the client to read before it can write more."""
        paused = await self._apply(lambda connection: connection.flow.write_paused)
        return any(paused)

    async def abort(self) -> None:
        """Close the connection, and drop what the client has not read."""
        await self._apply(lambda connection: connection.transport.abort())

    async def _apply(self, action: Callable[[Any], Any]) -> list[Any]:
        """Call `action` in the proxy, on uvicorn's object for this connection. The list is empty if that has closed.

        Only local functions are sent to the proxy, because the proxy may not be able to import rayspec.
        """
        client_address = self._client_address
        headers = self._headers

        def is_ours(connection: Any) -> bool:
            if connection.client == client_address:
                return True
            # Behind a reverse proxy, the scope has the forwarded address. The headers hold a unique request id.
            scope = connection.scope or {}
            return scope.get("client") == client_address and scope.get("headers") == headers

        def run_in_proxy(proxy: Any) -> list[Any]:
            _, server = proxy._start_http_server_task.result()
            connections = list(server.server_state.connections)
            return [action(connection) for connection in connections if is_ours(connection)]

        proxy_actor = self._receive._receive_asgi_messages.__self__._actor
        return await proxy_actor.__ray_call__.remote(run_in_proxy)


@contextlib.contextmanager
def _replacing(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute of one of Ray's classes or modules for the duration of the block."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _start_nothing(*_args: object, **_kwargs: object) -> None:
    """Stand in for a method that starts a process."""
