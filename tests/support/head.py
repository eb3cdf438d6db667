"""A Ray head that a test starts on loopback, as a user's own cluster."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from tests.support.commands import Started, run
from tests.support.ray_environment import loopback_environment
from tests.support.waiting import eventually

BIN = Path(sys.executable).parent


def free_port():
    """Below the range that the system hands out, where Ray's own servers could take it first."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 20000 + secrets.randbelow(12000))) as server,
        ):
            return server.getsockname()[1]


def listening(port):
    return any(each.laddr.port == port and each.status == psutil.CONN_LISTEN for each in psutil.net_connections())


@dataclass
class Head:
    address: str
    dashboard: str
    env: dict

    def run(self, program, *arguments, **options):
        return run(*arguments, program=[BIN / program], env=self.env, **options)

    def python(self, code, *arguments):
        result = self.run("python", "-c", code, *arguments)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout.strip()

    def free_cpus(self):
        return float(self.python("import ray; ray.init(); print(ray.available_resources().get('CPU', 0))"))


def _autoscaling(worker, port):
    """`ray.cluster_utils.AutoscalingCluster` writes the same, but it also ends every other Ray on the machine."""
    provider = {"type": "fake_multinode", "gcs_address": f"127.0.0.1:{port}", "head_node_id": FAKE_HEAD_NODE_ID}
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True, "disable_launch_config_check": True}
    head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    return {
        "cluster_name": "test",
        "max_workers": worker["max_workers"],
        "idle_timeout_minutes": 0.05,
        "provider": provider,
        "available_node_types": {"ray.head.default": head, "worker": {"node_config": {}, "min_workers": 0} | worker},
        "head_node_type": "ray.head.default",
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{stage}_commands": [] for stage in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{node}_start_ray_commands": [] for node in ("head", "worker")},
    }


@contextlib.contextmanager
def started_head(worker=None):
    """With a `worker` node type, the head has no CPU, and Ray's autoscaler starts such nodes as local processes."""
    with tempfile.TemporaryDirectory(prefix="head-", dir="/tmp") as folder:  # a socket's path must be short
        port = free_port()
        dashboard = free_port()
        agent = free_port()
        env = loopback_environment(Path(folder)) | {
            "RAY_AUTH_MODE": "token",
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }
        flags = (
            f"start --head --block --num-cpus {0 if worker else 2} --node-ip-address 127.0.0.1 --port {port} "
            f"--dashboard-port {dashboard} "
            f"--dashboard-agent-listen-port {agent} --ray-client-server-port {free_port()} --temp-dir {folder} "
            "--min-worker-port 0 --max-worker-port 0 --object-store-memory 200000000 --disable-usage-stats"
        )
        if worker:
            (config := Path(folder, "autoscaling.json")).write_text(json.dumps(_autoscaling(worker, port)))
            flags += f" --autoscaling-config {config} --labels ray.io/node-group=head"
            # The second version of the autoscaler needs a file for this provider that Ray's wheel lacks.
            env |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "0", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            as_head = {
                "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
                "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
            }
        quiet = {"stdout": subprocess.DEVNULL, "start_new_session": True}
        with Started(*flags.split(), program=[BIN / "ray"], env=env | (as_head if worker else {}), **quiet):
            eventually(lambda: listening(dashboard) and listening(agent), 120)
            yield Head(env["RAY_ADDRESS"], f"http://127.0.0.1:{dashboard}", env)
