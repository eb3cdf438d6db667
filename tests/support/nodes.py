"""A Ray test cluster of several nodes, all on loopback."""

import contextlib
import logging
import tempfile
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

from rayspec.cluster import embedded, reaper
from rayspec.cluster.ray_internals import forget_token, set_cluster_mode
from tests.support.ray_environment import loopback_environment


def node_of(actor):
    return ray._private.state.actors(actor._actor_id.hex())["Address"]["NodeID"]


@contextlib.contextmanager
def nodes(*resources):
    """The first is the head. Gives the cluster and its nodes."""
    before = set(psutil.Process().children())
    with tempfile.TemporaryDirectory() as home:
        variables = loopback_environment(Path(home)) | {
            "RAY_AUTH_MODE": "token",
            "RAY_health_check_initial_delay_ms": "0",
        }
        with embedded._environment(variables):
            mode = set_cluster_mode(False)
            forget_token()
            cluster = Cluster(shutdown_at_exit=False)
            try:
                common = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 100 << 20}
                started = [cluster.add_node(**common, **each) for each in resources]
                ray.init(cluster.address, log_to_driver=False, logging_level=logging.ERROR)
                yield cluster, started
            finally:
                processes = reaper.with_descendants([p for p in psutil.Process().children() if p not in before])
                ray.shutdown()
                cluster.shutdown()
                reaper.kill_all(processes)
                set_cluster_mode(mode)
                forget_token()
