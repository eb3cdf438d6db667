"""This process's one connection to Ray, shared by its engines."""

import logging
import os
import re
import socket
import threading
from pathlib import Path

import ray

from rayspec.cluster.embedded import EmbeddedRay
from rayspec.cluster.ray_internals import free_resources_by_node, send_notices_to_stderr, warn_of_other_version
from rayspec.errors import ResourceError
from rayspec.planning.nodes import Node

_CONNECT_SECONDS = 10
_OTHER_MAKERS = re.compile(r"(AMD|Intel|Apple|MXC).*|M\d(-.*)?")  # Ray counts their devices as GPUs too.
# Ray lists what a placement group has reserved as further resources, whose names end with the group's id.
_RESERVED = re.compile(r"_group_(\d+_)?[0-9a-f]+$")


class Cluster:
    """A counted connection to Ray.

    Ray allows one connection a process, so the first user opens it and the last one closes it.
    """

    _lock = threading.RLock()
    _current: "Cluster | None" = None

    def __init__(self, address: str | None) -> None:
        warn_of_other_version()
        self._users = 0
        self._address = address
        self._ours = not ray.is_initialized()
        if self._ours:
            send_notices_to_stderr()
        self._embedded = EmbeddedRay() if self._ours and not address else None
        if self._ours and address:
            _connect(address)

    @classmethod
    def acquire(cls, address: str | None = None) -> "Cluster":
        """Join `address`, or RAY_ADDRESS, or the Ray that the program already uses, or else start one."""
        with cls._lock:
            if cls._current is None or not ray.is_initialized():
                wanted = address or os.environ.get("RAY_ADDRESS")
                cls._current = cls(None if wanted == "local" else wanted)
            cluster = cls._current
            if address and not cluster._is_at(address):
                if not cluster._users:
                    cls._current = None
                raise ResourceError(f"This process already uses another Ray than {address}. Leave the address out.")
            cluster._users += 1
            return cluster

    @property
    def embedded(self) -> bool:
        return self._embedded is not None

    @property
    def folder(self) -> Path:
        """A folder for files that last no longer than the cluster."""
        if self._embedded:
            return self._embedded.folder
        context = ray.get_runtime_context()
        return Path(context.get_temp_dir(), context.get_session_name())

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users or Cluster._current is not self:
                return
            Cluster._current = None
            if self._embedded:
                self._embedded.stop()
            elif self._ours:
                ray.shutdown()

    def _is_at(self, address: str) -> bool:
        if address == "local":
            return self.embedded
        return (self._ours and address == self._address) or address in ("auto", ray.get_runtime_context().gcs_address)


def free_nodes() -> list[Node]:
    return [*map(node_of, free_resources_by_node())]


def node_of(free: dict[str, float]) -> Node:
    cpus = free.get("CPU", 0)
    kind = _accelerator_type(free)
    if kind and _OTHER_MAKERS.fullmatch(kind):
        return Node(cpus, 0, f"the GPU is an {kind}, and rayspec runs only on NVIDIA's")
    return Node(cpus, free.get("GPU", 0), gpu_type=kind)


def _accelerator_type(resources: dict[str, float]) -> str | None:
    for name in resources:
        if name.startswith("accelerator_type:") and not _RESERVED.search(name):
            return name.removeprefix("accelerator_type:")
    return None


def _connect(address: str) -> None:
    advice = "Give the head's host:port, or unset the address and RAY_ADDRESS to run an embedded Ray."
    if "://" in address:
        raise ResourceError(f"{address} is a dashboard or Ray Client address, where no engine can run. {advice}")
    try:
        if address != "auto":  # Ray itself retries a closed port for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise ResourceError(f"Cannot join Ray at {address} ({str(error).splitlines()[0]}). {advice}") from error
