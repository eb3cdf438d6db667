"""Every use of Ray that has no public form. Check each against a new Ray, and raise the bound in pyproject.toml."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, state, worker
from ray.experimental import internal_kv

logger = logging.getLogger("rayspec")

CHECKED_VERSION = "2.61"
ON_HEAD = {"node:__internal_head__": 0.001}  # the resources of a task or an actor that must run there
_relay = worker.print_to_stdstream


def warn_of_other_version() -> None:
    """Warn if this Ray is not the checked one. A job that uploads rayspec runs on whichever Ray the cluster has."""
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
    """Whether an actor has ended for good. Ray's public state API would need the dashboard."""
    return state.actors(actor_id).get("State", "DEAD") == "DEAD"


def serve_controller_id() -> str | None:
    """The actor id of Ray Serve's controller, or None if Serve is not running."""
    name = "SERVE_CONTROLLER_ACTOR"
    if {"name": name, "namespace": "serve"} not in ray.util.list_named_actors(all_namespaces=True):
        return None
    return actor_id(ray.get_actor(name, "serve"))


def store_put(namespace: str, key: str, value: bytes) -> None:
    """Write to Ray's store. It is the head's, so a value outlives the program and the actor that wrote it."""
    internal_kv._internal_kv_put(key, value, namespace=namespace)


def store_get(namespace: str, key: str) -> bytes:
    """Read from Ray's store. The result is empty if there is no such key."""
    return internal_kv._internal_kv_get(key, namespace=namespace) or b""


def store_delete(namespace: str, key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=namespace)


def set_cluster_mode(enabled: bool) -> bool:
    """Set Ray's cluster mode, and return what it was.

    Outside cluster mode Ray stays on loopback; it reads the variable only when imported.
    """
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, enabled
    return before


@contextlib.contextmanager
def without_monitoring() -> Iterator[None]:
    """Make `ray.init` leave out the autoscaler, the log relay and the dashboard's head.

    An embedded cluster uses none of them, and they take half of its start.
    """
    with mock.patch.multiple(
        node.Node, start_monitor=mock.DEFAULT, start_log_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT
    ):
        yield


def silence_task_errors() -> None:
    """Stop Ray from printing the cluster's failed tasks in this program. Serve's shutdown fails two of its own."""
    worker._worker_logs_enabled = False


def send_notices_to_stderr() -> None:
    """Keep Ray's notices, such as that of a worker's death, out of the program's results on standard output."""

    def relay(data: dict[str, Any], ignore_prefix: bool) -> None:
        _relay(data | {"is_err": True} if data.get("pid") == "raylet" else data, ignore_prefix)

    worker.print_to_stdstream = relay


def forget_token() -> None:
    """Make Ray read its auth token again.

    Ray caches its auth token for the life of the process, but each cluster has its own.
    """
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


class ProxyConnection:
    """A client's connection to Serve's proxy, as seen from the replica that answers its request."""

    def __init__(self, scope: Mapping[str, Any], receive: Any) -> None:
        self._receive = receive
        self._client = scope["client"]
        self._headers = scope["headers"]

    @staticmethod
    def carries(receive: object) -> bool:
        """Whether the request with this ASGI `receive` came through the proxy."""
        return hasattr(receive, "_receive_asgi_messages")

    async def is_blocked(self) -> bool:
        """Whether the proxy waits for the client to read before it can write more."""
        return any(await self._apply(lambda connection: connection.flow.write_paused))

    async def abort(self) -> None:
        await self._apply(lambda connection: connection.transport.abort())

    async def _apply(self, action: Callable[[Any], Any]) -> list[Any]:
        """Call a function in the proxy on uvicorn's object for the connection, unless that has closed.

        Only local functions are sent, because the proxy may not be able to import rayspec.
        """
        client = self._client
        headers = self._headers

        def is_ours(connection: Any) -> bool:
            if connection.client == client:
                return True
            # Behind a reverse proxy, the scope has the forwarded address. Its headers hold a request id.
            scope = connection.scope or {}
            return scope.get("client") == client and scope.get("headers") == headers

        def in_proxy(proxy: Any) -> list[Any]:
            _, server = proxy._start_http_server_task.result()
            return [action(each) for each in list(server.server_state.connections) if is_ours(each)]

        actor = self._receive._receive_asgi_messages.__self__._actor
        return await actor.__ray_call__.remote(in_proxy)
