"""Builds the back end that `target.kernels` names.

Nothing falls back to other kernels by itself. The torch kernels would give up batch invariance, and a rank that changed
its kernels alone would make different collective calls from the other ranks.
"""

import os

import torch

from rayspec.errors import ResourceError
from rayspec.files.cache_folder import cache_folder
from rayspec.kernels.cpu.build import BuildError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.interface import Kernels
from rayspec.kernels.reference import ReferenceKernels

_TORCH_DRAWBACKS = (
    "several times slower, and tokens can differ with the batch and the drafter where two are nearly tied"
)
_TORCH_WARNING = f"target.kernels is torch, whose kernels are {_TORCH_DRAWBACKS}."
_TORCH_ADVICE = f"Or set target.kernels=torch, whose kernels need no compiler, but are {_TORCH_DRAWBACKS}."


def cpu_kernels(threads: int, activations: str = "float32", choice: str = "auto") -> tuple[Kernels, list[str]]:
    """Return the chosen back end on the CPU, and warnings for the user."""
    if choice == "torch":
        torch.set_num_threads(threads)
        return ReferenceKernels(torch.device("cpu"), activations), [_TORCH_WARNING]

    try:
        kernels = NativeKernels(threads, activations=activations)
    except BuildError as error:
        raise ResourceError(
            f"The CPU kernels cannot be compiled: {error}. Install gcc or clang on every node, with `apt install "
            f"build-essential` or `dnf install gcc`, or name a working compiler in CC. {_TORCH_ADVICE}"
        ) from error

    # torch's own threads would spin on the cores that the C kernels need.
    torch.set_num_threads(1)
    return kernels, []


def gpu_kernels(choice: str, cublas: bool, max_rows: int) -> tuple[Kernels, list[str]]:
    """Return the chosen back end on the current GPU, and warnings for the user."""
    device = torch.device("cuda", torch.cuda.current_device())
    if choice == "torch":
        return ReferenceKernels(device), [_TORCH_WARNING]

    # Each GPU gets its own folder, because Triton's cache breaks if several writers share it on a network file system.
    gpu_uuid = torch.cuda.get_device_properties(device).uuid
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton" / str(gpu_uuid)))

    try:
        from rayspec.kernels.gpu.launcher import TritonKernels
    except ImportError as error:
        raise ResourceError(f"A GPU needs triton ({error}). Install it, or set target.kernels=torch.") from error
    _start_triton()

    kernels = TritonKernels(device, cublas=cublas, max_rows=max_rows, one_tile=choice == "one_tile")
    return kernels, []


def _start_triton() -> None:
    """Have Triton compile the C module of its driver. Otherwise a failure there is blamed on the first kernel."""
    from triton.runtime import driver

    try:
        driver.active.get_current_device()
    except Exception as error:  # Triton raises errors of several built-in types.
        raise ResourceError(
            f"Triton cannot start ({error!s:.300}). It needs a C compiler and Python's headers on every node: install "
            f"them with `apt install build-essential python3-dev` or `dnf install gcc python3-devel`. {_TORCH_ADVICE}"
        ) from error
