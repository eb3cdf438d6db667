"""Runs an untrusted program: in a process and a folder of its own, with limits and no network."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from rayspec.errors import ConfigError, ResourceError

_SCRIPT = Path(__file__).with_name("sandbox_process.py")
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--ipc", "--mount-proc", "--fork", "--kill-child")
_ENVIRONMENT = {
    "PATH": os.defpath,
    "MPLBACKEND": "Agg",
    "CUDA_VISIBLE_DEVICES": "",
    **dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1"
    ),
    "PYTHONHASHSEED": "0",
    "PYTHONSAFEPATH": "1",
}
_PACKAGES = (
    "import sys, importlib.metadata as m\n"
    "print(sys.version, sorted(f'{each.name} {each.version}' for each in m.distributions()))"
)
_START_SECONDS = 60
_WATCH_SECONDS = 0.5
_MOST_PROCESSES = 64


@dataclass(slots=True, frozen=True)
class Sandbox:
    python: Path
    seconds: float
    memory_bytes: int

    def identity(self) -> str:
        """Return a digest that is equal for sandboxes that judge alike. Raises if this one cannot run or isolate."""
        try:
            packages = subprocess.run(
                [self.python, "-I", "-c", _PACKAGES], capture_output=True, text=True, timeout=_START_SECONDS, check=True
            ).stdout
        except (OSError, subprocess.SubprocessError) as error:
            raise ConfigError(
                f"Cannot run --python {self.python} ({error!s:.200}). Give a Python 3.10 or later."
            ) from None
        if not shutil.which(_UNSHARE[0]):
            raise _no_isolation("the unshare command is missing")
        if not self.passes(""):
            raise ConfigError("Even an empty program fails within these limits. Raise --time-limit or --memory-limit.")
        return hashlib.sha256(json.dumps([packages, self.seconds, self.memory_bytes]).encode()).hexdigest()

    def passes(self, program: str) -> bool:
        """Run a program in the sandbox, and return whether it reached its end."""
        with tempfile.TemporaryDirectory(prefix="rayspec-") as folder, tempfile.TemporaryFile() as source:
            source.write(program.encode(errors="backslashreplace"))
            source.seek(0)
            with subprocess.Popen(
                [str(shutil.which(_UNSHARE[0])), *_UNSHARE[1:], self.python, "-s", _SCRIPT, str(self.memory_bytes)],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=_ENVIRONMENT | {"HOME": folder, "TMPDIR": folder},
            ) as process:
                try:
                    ended = self._watch(process)
                finally:
                    process.kill()  # This also ends every process in its namespace.
                report = process.communicate(timeout=_START_SECONDS)[0].decode(errors="replace")
        if ended and "ready\n" not in report and process.returncode > 0:
            raise _no_isolation((report.strip().splitlines() or ["no reason given"])[-1])
        return ended and report.endswith("ready\npassed\n")

    def _watch(self, process: subprocess.Popen[bytes]) -> bool:
        """Wait for the process to end, and return False if it goes past a limit first.

        Memory is summed here, since the kernel's own limit holds for each process and not for their sum.
        """
        deadline = time.monotonic() + self.seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_WATCH_SECONDS)
                return True
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(process.pid).children(recursive=True)
                if len(family) > _MOST_PROCESSES or sum(each.memory_info().rss for each in family) > self.memory_bytes:
                    break
        return False


def _no_isolation(cause: str) -> ResourceError:
    return ResourceError(
        f"Generated code cannot be isolated here ({cause}), so none was run. "
        "Use Linux 5.12 or later with util-linux, and allow user namespaces."
    )
