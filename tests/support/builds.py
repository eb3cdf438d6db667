"""Builds of the C kernels for each instruction set that this CPU can run."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from rayspec.files.cpu_info import cpu_features
from rayspec.kernels.cpu import build, native
from rayspec.kernels.cpu.native import NativeKernels

FEATURES = cpu_features()

BUILDS = {"native": None}
if "amx_bf16" in FEATURES:
    BUILDS["no amx"] = "-march=native -mno-amx-bf16"
if "avx512f" in FEATURES:
    BUILDS["avx2"] = "-march=haswell"
if "avx2" in FEATURES:
    BUILDS["portable"] = "-march=x86-64"

# Only slow tests use these builds. Each differs from a build above in one kind of instruction.
EMULATED_AMX = "emulated amx"
SLOW_BUILDS = {}
if "fma" in FEATURES:
    SLOW_BUILDS["portable with fma"] = "-march=x86-64 -mfma"  # This takes the path through the source that ARM takes.
if "avx512_vnni" in FEATURES:
    SLOW_BUILDS["avx512 without vnni"] = "-march=skylake-avx512"
if "avx_vnni" in FEATURES:
    SLOW_BUILDS["avx-vnni"] = "-march=haswell -mavxvnni"
if "avx512_vnni" in FEATURES and "amx_int8" not in FEATURES:
    SLOW_BUILDS[EMULATED_AMX] = "-march=native -mamx-tile -mamx-int8 -mamx-bf16"


@functools.cache
def built(name, threads=2, activations="float32"):
    flags = (BUILDS | SLOW_BUILDS)[name]
    if name != EMULATED_AMX:
        return NativeKernels(threads, flags, activations)

    amx_emulator()
    library = build._load_or_compile([*build._FLAGS, *flags.split()])  # Linux would refuse this process the use of AMX.
    with mock.patch.object(native, "load_library", return_value=library):
        return NativeKernels(threads, flags, activations)


@functools.cache
def amx_emulator():
    """Load the handler that carries out AMX's integer instructions, on a CPU that lacks them."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "amx_emulator.so"
        source = Path(__file__).with_name("amx_emulator.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True, timeout=120)
        emulator = ctypes.CDLL(str(library))
    emulator.install()
    return emulator
