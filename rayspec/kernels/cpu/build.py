"""Compiles the C kernels for this CPU and caches the library."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from rayspec.errors import ResourceError
from rayspec.files.cache_folder import cache_folder, scratch_folder

_SOURCES = Path(__file__).parent
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing")
_COMPILE_SECONDS = 300


class BuildError(Exception):
    """The C compiler is missing, or it failed. The message is a clause that says which."""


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
    except Timeout as error:
        raise ResourceError(
            f"Another process has been compiling the CPU kernels in {library.parent} for {_COMPILE_SECONDS} s. "
            "End it, or try again."
        ) from error
    except OSError as error:
        raise ResourceError(
            f"The CPU kernels cannot be stored in {library.parent} and loaded from there ({error}). "
            "Set XDG_CACHE_HOME to a folder that you can write to and run programs from."
        ) from error


def _compile(flags: list[str], library: Path) -> None:
    sources = sorted(_SOURCES.glob("*.c"), key=lambda source: -source.stat().st_size)
    with scratch_folder(library.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as threads:

        def compile_source(source: Path) -> Path:
            compiled = folder / f"{source.stem}.o"
            _run_compiler([*flags, "-c", source, "-o", compiled], folder)
            return compiled

        objects = list(threads.map(compile_source, sources))
        unfinished = folder / library.name
        _run_compiler([*flags, "-shared", *objects, "-lm", "-o", unfinished], folder)
        unfinished.replace(library)


def _run_compiler(arguments: list[Path | str], scratch: Path) -> None:
    """Run the C compiler, with its own temporary files in `scratch`."""
    compiler = shlex.split(os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc"))
    try:
        subprocess.run(
            [*compiler, *arguments],
            env=os.environ | {"TMPDIR": str(scratch)},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMPILE_SECONDS,
            check=True,
        )
    except OSError as error:
        raise BuildError(f"the C compiler {compiler[0]!r} cannot be run ({error.strerror})") from error
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"{compiler[0]} did not finish in {_COMPILE_SECONDS} s") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{compiler[0]} failed ({error.stderr.strip()[-500:]})") from error


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _cpu_features() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return platform.machine() + next((line for line in lines if line.startswith(("flags", "Features"))), "")
