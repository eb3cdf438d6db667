"""The embedded Ray: a cluster inside this process tree that talks to nothing but this machine."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import ray

from rayspec.cluster import reaper
from rayspec.cluster.ray_internals import forget_token, set_cluster_mode, starting_only_core_processes
from rayspec.cluster.sockets import has_room_for_sockets, make_short_folder

_OBJECT_STORE_BYTES = 256 << 20  # The store can be small, because steps travel inside the calls themselves.
_EXIT_SECONDS = 5
_EXIT_POLL_SECONDS = 0.02

# Only the dashboard would read Ray's metrics and its records of calls. The metrics would also leave a thread behind in
# this program, and the records would fill Ray's store.
_RAY_SETTINGS = {
    "enable_metrics_collection": False,
    "enable_open_telemetry": False,
    "task_events_report_interval_ms": 0,
}


def embedded_environment(folder: Path) -> dict[str, str]:
    """Write a new token into `folder`, and return the variables that keep Ray on loopback, silent and at our priority.

    The variables are enough only without the dashboard's head, which asks cloud metadata addresses where it runs.
    """
    token_file = folder / "auth_token"
    token_file.touch(mode=0o600)
    token_file.write_text(secrets.token_hex(32))

    # At Ray's default niceness of 15, the engine starves when other processes keep the cores busy.
    niceness = os.environ.get("RAY_worker_niceness") or "0"  # noqa: SIM112
    return {
        "RAY_AUTH_TOKEN_PATH": str(token_file),
        "RAY_worker_niceness": niceness,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo" if psutil.LINUX else "lo0",
        "NCCL_SOCKET_IFNAME": "lo",
    }


class EmbeddedRay:
    """Starts a Ray cluster of one node, and sees to it that no process or temporary folder outlives the cluster."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="rayspec-"))
        self._temporary_folders = [self.folder]
        self._daemons: list[subprocess.Popen[bytes]] = []  # Ray's GCS and its raylet.
        self._processes: set[psutil.Process] = set()  # The daemons, and their descendants when they were last noted.
        self._reaper: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()  # A server's watchdog calls in from its own thread.
        self._is_stopping = False
        self._earlier_cluster_mode = set_cluster_mode(False)
        try:
            self._start()
            self._log_folder = ray_log_folder()
        except BaseException:
            self.stop()
            raise

    def failure(self) -> str | None:
        """Say how the cluster has died, if it has. Ray restarts neither the GCS nor the raylet."""
        for daemon in self._daemons:
            status = daemon.poll()
            if status is not None and not self._is_stopping:
                return (
                    f"Ray's {_program_name(daemon)} {_describe_exit(status)}, and the engine cannot run without it. "
                    f"See Ray's logs in {self._log_folder}."
                )
        return None

    def note_processes(self) -> None:
        """Remember the cluster's present processes. Once the raylet has died, its children cannot be traced to it."""
        with self._lock:
            for process in reaper.with_descendants(self._processes) - self._processes:
                self._adopt(process)

    def stop(self) -> None:
        """Disconnect from the cluster, end it, and wait until all its processes are gone."""
        self._is_stopping = True
        self.note_processes()
        try:
            ray.shutdown()
        finally:
            self.kill()
            set_cluster_mode(self._earlier_cluster_mode)
            forget_token()

    def kill(self) -> None:
        """Kill the cluster's processes and delete its folders. This makes no Ray call, which could hang."""
        with self._lock:
            self._is_stopping = True
            processes = reaper.with_descendants(self._processes)
            reaper.kill_all(processes)
            _await_exit(processes)

            for folder in self._temporary_folders:
                shutil.rmtree(folder, ignore_errors=True)
            if self._reaper:
                self._reaper.kill()
                self._reaper.communicate(timeout=_EXIT_SECONDS)
                self._reaper = None

    def _start(self) -> None:
        variables = embedded_environment(self.folder) | self._shorten_ray_folder()
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, *self._temporary_folders],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

        with _environment(variables), starting_only_core_processes(self._start_daemon):
            forget_token()
            ray.init(
                "local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _system_config=_RAY_SETTINGS,
            )
        self.note_processes()

    def _start_daemon(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Start one of Ray's processes in a process group of its own.

        A signal to the program's group, as `timeout` sends, then leaves Ray running while the program drains.
        """
        daemon = subprocess.Popen(command, process_group=0, **options)
        self._daemons.append(daemon)
        self._adopt(psutil.Process(daemon.pid))
        return daemon

    def _adopt(self, process: psutil.Process) -> None:
        self._processes.add(process)
        if self._reaper and self._reaper.stdin:
            with contextlib.suppress(BrokenPipeError):  # The reaper has been killed.
                self._reaper.stdin.write(b"%d\n" % process.pid)

    def _shorten_ray_folder(self) -> dict[str, str]:
        """If Ray's sockets would not fit in its temporary folder, return a variable that names a short link to it."""
        ray_folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        if has_room_for_sockets(ray_folder):
            return {}
        os.makedirs(ray_folder, exist_ok=True)

        short_folder = make_short_folder()
        self._temporary_folders.append(short_folder)
        link = short_folder / "tmp"
        link.symlink_to(os.path.abspath(ray_folder))
        return {"RAY_TMPDIR": str(link)}


def ray_log_folder() -> Path:
    """Return the folder in which Ray keeps the logs of this node."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), "logs").resolve()


def _program_name(process: "subprocess.Popen[bytes]") -> str:
    assert isinstance(process.args, list)
    return Path(process.args[0]).name


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _await_exit(processes: Iterable[psutil.Process]) -> None:
    """Wait for killed processes to end. A zombie counts as ended, since its parent may never collect it."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline:
        _, processes = psutil.wait_procs(processes, timeout=_EXIT_POLL_SECONDS)
        with contextlib.suppress(psutil.Error):
            if all(process.status() == psutil.STATUS_ZOMBIE for process in processes):
                return


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the duration of the block."""
    earlier_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
