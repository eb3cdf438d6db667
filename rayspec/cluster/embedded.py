"""A Ray cluster inside this process tree that talks to nothing but this machine."""

import contextlib
import json
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import ray

from rayspec.cluster import reaper
from rayspec.cluster.ray_internals import forget_token, set_cluster_mode, without_monitoring
from rayspec.cluster.sockets import has_room_for_sockets, make_short_folder

_OBJECT_STORE_BYTES = 256 << 20  # steps are small enough to travel inside the call itself
_EXIT_SECONDS = 5
# Only the dashboard would read Ray's metrics and its records of calls. The metrics would also leave a thread behind in
# this program, and the records would fill Ray's store.
_RAY_SETTINGS = {
    "enable_metrics_collection": False,
    "enable_open_telemetry": False,
    "task_events_report_interval_ms": 0,
}


def embedded_environment(folder: Path) -> dict[str, str]:
    """The variables that keep Ray's processes on loopback, silent and at our priority. `folder` gets the token.

    They are enough only without the dashboard's head, which asks cloud metadata addresses where it runs.
    """
    token = folder / "auth_token"
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    return {
        "RAY_AUTH_TOKEN_PATH": str(token),
        # At Ray's niceness of 15, the engine starves when other processes keep the cores busy.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness") or "0",  # noqa: SIM112
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo" if psutil.LINUX else "lo0",
        "NCCL_SOCKET_IFNAME": "lo",
        "SERVE_SOCKET_REUSE_PORT_ENABLED": "1",  # see `Placeholder`
    }


class EmbeddedRay:
    def __init__(self, **options: Any) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="rayspec-"))
        self._temporary_folders = [self.folder]
        self._roots: list[psutil.Process] = []
        self._reaper: subprocess.Popen[bytes] | None = None
        self._cluster_mode = set_cluster_mode(False)
        try:
            variables = embedded_environment(self.folder) | self._shorten_ray_folder()
            with _environment(variables), self._adopting(), without_monitoring():
                forget_token()
                ray.init(
                    "local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _system_config=_RAY_SETTINGS,
                    **options,
                )
            orders = {"folders": [*map(str, self._temporary_folders)], "pids": [each.pid for each in self._roots]}
            command = [sys.executable, "-P", reaper.__file__, json.dumps(orders)]
            self._reaper = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the cluster, and wait until every process that it started is gone."""
        processes = reaper.with_descendants(self._roots)
        try:
            ray.shutdown()
        finally:
            reaper.kill_all(processes)
            if self._reaper:
                self._reaper.kill()
                self._reaper.communicate(timeout=_EXIT_SECONDS)
            _await_exit(processes)
            set_cluster_mode(self._cluster_mode)
            forget_token()
            for folder in self._temporary_folders:
                shutil.rmtree(folder, ignore_errors=True)

    def _shorten_ray_folder(self) -> dict[str, str]:
        """If Ray's sockets would not fit in its temporary folder, return a variable that names a short link to it."""
        root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        if has_room_for_sockets(root):
            return {}
        os.makedirs(root, exist_ok=True)
        short = make_short_folder()
        self._temporary_folders.append(short)
        link = short / "tmp"
        link.symlink_to(os.path.abspath(root))
        return {"RAY_TMPDIR": str(link)}

    @contextlib.contextmanager
    def _adopting(self) -> Iterator[None]:
        """Note Ray's processes, and undo its move of ours to a new process group, which Ctrl-C would miss."""
        others, group = set(psutil.Process().children()), os.getpgrp()
        try:
            yield
        finally:
            self._roots = [child for child in psutil.Process().children() if child not in others and _is_ray(child)]
            with contextlib.suppress(OSError):
                os.setpgid(0, group)


def _is_ray(process: psutil.Process) -> bool:
    try:
        return any(part.startswith(os.path.dirname(ray.__file__)) for part in process.cmdline())
    except psutil.Error:
        return False


def _await_exit(processes: list[psutil.Process]) -> None:
    for _ in range(_EXIT_SECONDS * 20):
        _, processes = psutil.wait_procs(processes, timeout=0.05)
        with contextlib.suppress(psutil.Error):
            if all(process.status() == psutil.STATUS_ZOMBIE for process in processes):
                return


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
