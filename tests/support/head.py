"""A Ray head that a test starts on loopback, as a user's own cluster."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from rayspec.actors.embedded import loopback_environment
from tests.support.commands import Started, run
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


@contextlib.contextmanager
def started_head():
    with tempfile.TemporaryDirectory(prefix="head-", dir="/tmp") as folder:  # a socket's path must be short
        port, dashboard, agent = free_port(), free_port(), free_port()
        env = loopback_environment(Path(folder)) | {
            "RAY_AUTH_MODE": "token",
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }
        flags = (
            f"start --head --block --num-cpus 2 --node-ip-address 127.0.0.1 --port {port} --dashboard-port {dashboard} "
            f"--dashboard-agent-listen-port {agent} --ray-client-server-port {free_port()} --temp-dir {folder} "
            "--min-worker-port 0 --max-worker-port 0 --object-store-memory 200000000 --disable-usage-stats"
        )
        quiet = {"stdout": subprocess.DEVNULL, "start_new_session": True}
        with Started(*flags.split(), program=[BIN / "ray"], env=env, **quiet):
            eventually(lambda: listening(dashboard) and listening(agent), 120)
            yield Head(env["RAY_ADDRESS"], f"http://127.0.0.1:{dashboard}", env)
