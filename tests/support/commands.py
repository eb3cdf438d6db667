"""Runs the `rayspec` command as a user would."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys

import psutil
from typer.testing import CliRunner

from rayspec.cli.main import app

RAYSPEC = [sys.executable, "-m", "rayspec"]


def run(*arguments, env=None, seconds=500, program=RAYSPEC, **options):
    command = [*program, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=seconds, **options
    )


def invoke(*arguments):
    """In this process, which saves seconds of imports. Errors are raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def _hear_interrupts():
    """A test run in a shell's background inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Started:
    """A command in the background, whose descendants can be found even after it has gone."""

    def __init__(self, *arguments, env=None, program=RAYSPEC, **options):
        self._seen = set()
        environment = os.environ | (env or {})
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)], env=environment, preexec_fn=_hear_interrupts, **options
        )
        self._root = psutil.Process(self.process.pid)

    def family(self):
        """Its living processes, among all that any call so far has seen."""
        with contextlib.suppress(psutil.Error):
            self._seen |= {self._root, *self._root.children(recursive=True)}
        living = []
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                living += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
        return living

    def outside_sockets(self):
        """Its sockets with either end off loopback."""
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                for each in process.net_connections():
                    addresses = [ipaddress.ip_address(end.ip) for end in (each.laddr, each.raddr) if end]
                    if not all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses):
                        found.append((process.cmdline()[0], each.status, each.laddr, each.raddr))
        return found

    def listening_addresses(self):
        """The address and the port of each socket on which any of its processes can be reached."""
        found = set()
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in process.net_connections():
                    if each.laddr and not each.raddr:
                        found.add((each.laddr.ip.removeprefix("::ffff:"), each.laddr.port))
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait(30)
