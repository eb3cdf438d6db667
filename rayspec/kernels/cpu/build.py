"""Compiles the C kernels for this CPU and caches the library."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from rayspec.errors import RayspecError
from rayspec.files.cache_folder import cache_folder

_SOURCES = Path(__file__).parent
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing")
_COMPILE_SECONDS = 300


class BuildError(RayspecError):
    """The native kernels could not be compiled."""


def load_library(machine_flags: str | None = None) -> ctypes.CDLL:
    """Load the kernels, compiling them first unless this source, CPU and flags are in the cache."""
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    flags = [*_FLAGS, *shlex.split(machine_flags or os.environ.get("RAYSPEC_CFLAGS") or native)]
    library = _load(flags)
    return library if library.may_run() else _load([*flags, "-mno-amx-bf16"])  # a sandbox may withhold AMX


def _load(flags: list[str]) -> ctypes.CDLL:
    digest = hashlib.sha256(repr((flags, _cpu_features())).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    library = cache_folder() / f"kernels-{digest.hexdigest()[:20]}.so"
    try:
        with FileLock(f"{library}.lock", timeout=_COMPILE_SECONDS):
            checksum = library.with_suffix(".sha256")  # loading a damaged library can kill the process
            if not (library.exists() and checksum.exists() and checksum.read_bytes() == _checksum(library)):
                _compile(flags, library)
                checksum.write_bytes(_checksum(library))
        return ctypes.CDLL(str(library))
    except (OSError, Timeout, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error


def _compile(flags: list[str], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc"))
    if not shutil.which(compiler[0]):
        raise BuildError(f"no C compiler named {compiler[0]!r} was found")

    def run(arguments: list[Path | str]) -> None:
        command = [*compiler, *flags, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS, check=False)
        if result.returncode:
            raise BuildError(f"{compiler[0]} failed: {result.stderr.strip()[-500:]}")

    with tempfile.TemporaryDirectory(dir=library.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        sources = sorted(_SOURCES.glob("*.c"), key=lambda source: -source.stat().st_size)
        objects, unfinished = [Path(folder, f"{source.stem}.o") for source in sources], Path(folder, library.name)
        list(threads.map(run, (["-c", source, "-o", out] for source, out in zip(sources, objects, strict=True))))
        run(["-shared", *objects, "-lm", "-o", unfinished])
        unfinished.replace(library)


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _cpu_features() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return platform.machine() + next((line for line in lines if line.startswith(("flags", "Features"))), "")
