"""This process's one connection to Ray, which its engines share, and the free resources of the cluster's nodes."""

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
_ADDRESS_ADVICE = "Give the head's host:port, or unset the address and RAY_ADDRESS to run an embedded Ray."

# Ray counts the devices of these makers as GPUs too.
_NON_NVIDIA_ACCELERATOR = re.compile(r"(AMD|Intel|Apple|MXC).*|M\d(-.*)?")
# Ray lists what a placement group has reserved as further resources, whose names end with the group's id.
_PLACEMENT_GROUP_SUFFIX = re.compile(r"_group_(\d+_)?[0-9a-f]+$")


class Cluster:
    """A reference-counted connection to Ray.

    Ray allows one connection in a process, so the first user opens the connection and the last user closes it.
    """

    _lock = threading.RLock()
    _current: "Cluster | None" = None

    def __init__(self, address: str | None) -> None:
        warn_of_other_version()
        self._num_users = 0
        self._address = address
        self._embedded_ray: EmbeddedRay | None = None
        self._owns_connection = not ray.is_initialized()
        if not self._owns_connection:
            return

        send_notices_to_stderr()
        if address:
            _connect(address)
        else:
            self._embedded_ray = EmbeddedRay()

    @classmethod
    def acquire(cls, address: str | None = None) -> "Cluster":
        """Use the Ray that the program has joined. Otherwise join `address` or RAY_ADDRESS, or else start a Ray."""
        with cls._lock:
            if cls._current is None or not ray.is_initialized():
                wanted_address = address or os.environ.get("RAY_ADDRESS")
                if wanted_address == "local":
                    wanted_address = None
                cls._current = cls(wanted_address)

            cluster = cls._current
            if address and not cluster._is_at(address):
                if cluster._num_users == 0:
                    cls._current = None
                raise ResourceError(f"This process already uses another Ray than {address}. Leave the address out.")
            cluster._num_users += 1
            return cluster

    @classmethod
    def current_embedded_ray(cls) -> EmbeddedRay | None:
        """Return the embedded Ray that this process runs, if any. This takes no lock, so it never waits."""
        cluster = cls._current
        if cluster is None:
            return None
        return cluster._embedded_ray

    @property
    def embedded(self) -> bool:
        return self._embedded_ray is not None

    @property
    def folder(self) -> Path:
        """A folder for files that last no longer than the cluster."""
        if self._embedded_ray:
            return self._embedded_ray.folder
        context = ray.get_runtime_context()
        return Path(context.get_temp_dir(), context.get_session_name())

    def release(self) -> None:
        """Undo one `acquire`. The last release closes the connection, unless the program itself opened it."""
        with self._lock:
            self._num_users -= 1
            if self._num_users > 0 or Cluster._current is not self:
                return
            try:
                if self._embedded_ray:
                    self._embedded_ray.stop()
                elif self._owns_connection:
                    ray.shutdown()
            finally:
                Cluster._current = None

    def _is_at(self, address: str) -> bool:
        if address == "local":
            return self.embedded
        if self._owns_connection and address == self._address:
            return True
        return address in ("auto", ray.get_runtime_context().gcs_address)


def free_nodes() -> list[Node]:
    """Describe each of the cluster's nodes by the resources that it has free."""
    return [node_of(free) for free in free_resources_by_node()]


def node_of(free: dict[str, float]) -> Node:
    """Describe a node, given its free resources under Ray's names."""
    cpus = free.get("CPU", 0)
    gpu_type = _accelerator_type(free)
    if gpu_type and _NON_NVIDIA_ACCELERATOR.fullmatch(gpu_type):
        reason = f"the GPU is an {gpu_type}, and rayspec runs only on NVIDIA's"
        return Node(cpus, gpus=0, unusable_gpus=reason)
    return Node(cpus, gpus=free.get("GPU", 0), gpu_type=gpu_type)


def _accelerator_type(resources: dict[str, float]) -> str | None:
    for name in resources:
        if name.startswith("accelerator_type:") and not _PLACEMENT_GROUP_SUFFIX.search(name):
            return name.removeprefix("accelerator_type:")
    return None


def _connect(address: str) -> None:
    if "://" in address:
        raise ResourceError(
            f"{address} is a dashboard or Ray Client address, where no engine can run. {_ADDRESS_ADVICE}"
        )
    try:
        if address != "auto":
            _probe_port(address)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, ray.exceptions.RayError) as error:
        ray.shutdown()
        cause = str(error).splitlines()[0]
        raise ResourceError(f"Cannot join Ray at {address} ({cause}). {_ADDRESS_ADVICE}") from error


def _probe_port(address: str) -> None:
    """Raise if nothing listens at this address. Ray itself would retry a closed port for many minutes."""
    host, _, port = address.rpartition(":")
    connection = socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS)
    connection.close()
