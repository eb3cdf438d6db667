"""Compiles the C kernels for this CPU, and keeps the library in the cache folder."""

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
from rayspec.files.cpu_info import cpu_features
from rayspec.kernels.cpu.type_header import TYPE_HEADER_NAME, type_header

_SOURCE_FOLDER = Path(__file__).parent
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing")
_COMPILE_SECONDS = 300


class BuildError(Exception):
    """The C compiler is missing, or it failed. The message is a clause that says which."""


def load_library(machine_flags: str | None = None) -> ctypes.CDLL:
    """Load the kernels. They are compiled first, unless the cache has a build of these sources, flags and CPU."""
    machine_flags = machine_flags or os.environ.get("RAYSPEC_CFLAGS") or _native_flag()
    flags = [*_FLAGS, *shlex.split(machine_flags)]

    library = _load_or_compile(flags)
    if library.may_run():
        return library
    # The CPU has AMX, but a sandbox does not let this process use it.
    return _load_or_compile([*flags, "-mno-amx-bf16"])


def _native_flag() -> str:
    if platform.machine() in ("aarch64", "arm64"):
        return "-mcpu=native"
    return "-march=native"


def _load_or_compile(flags: list[str]) -> ctypes.CDLL:
    library = cache_folder() / f"kernels-{_build_id(flags)}.so"
    checksum_file = library.with_suffix(".sha256")
    try:
        with FileLock(f"{library}.lock", timeout=_COMPILE_SECONDS):
            if not _is_intact(library, checksum_file):
                _compile(flags, library)
                checksum_file.write_bytes(_checksum(library))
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


def _build_id(flags: list[str]) -> str:
    """Hash everything that the library is built from."""
    digest = hashlib.sha256(repr((flags, platform.machine(), cpu_features(), type_header())).encode())
    for source in sorted(_SOURCE_FOLDER.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _is_intact(library: Path, checksum_file: Path) -> bool:
    """Return whether the library is in the cache and undamaged. Loading a damaged library can kill the process."""
    if not library.exists() or not checksum_file.exists():
        return False
    return checksum_file.read_bytes() == _checksum(library)


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _compile(flags: list[str], library: Path) -> None:
    """Compile the sources in parallel, and link them. The library appears only once it is complete."""
    # The largest sources tend to take longest, so they start first.
    sources = sorted(_SOURCE_FOLDER.glob("*.c"), key=lambda source: source.stat().st_size, reverse=True)

    with scratch_folder(library.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        (folder / TYPE_HEADER_NAME).write_text(type_header())

        def compile_source(source: Path) -> Path:
            object_file = folder / f"{source.stem}.o"
            _run_compiler([*flags, "-I", folder, "-c", source, "-o", object_file], folder)
            return object_file

        object_files = list(threads.map(compile_source, sources))
        unfinished = folder / library.name
        _run_compiler([*flags, "-shared", *object_files, "-lm", "-o", unfinished], folder)
        unfinished.replace(library)


def _compiler_command() -> list[str]:
    chosen = os.environ.get("CC")
    if chosen:
        return shlex.split(chosen)

    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    return ["cc"]


def _run_compiler(arguments: list[Path | str], scratch: Path) -> None:
    """Run the C compiler, with its own temporary files in `scratch`."""
    compiler = _compiler_command()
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
