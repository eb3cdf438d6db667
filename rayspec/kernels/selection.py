"""Chooses the back end for a device."""

import os

import torch

from rayspec.errors import ResourceError
from rayspec.files.cache_folder import cache_folder
from rayspec.kernels.cpu.build import BuildError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.interface import Kernels
from rayspec.kernels.reference import ReferenceKernels

_LOSS = "several times slower, and tokens can differ with the batch and the drafter where two are nearly tied"


def cpu_kernels(threads: int, activations: str = "float32") -> tuple[Kernels, list[str]]:
    """Return the best CPU back end that works here, and warnings for the user."""
    try:
        kernels = NativeKernels(threads, activations=activations)
    except BuildError as error:
        torch.set_num_threads(threads)
        warning = f"The native CPU kernels could not be built ({error}), so torch's run: they are {_LOSS}."
        return ReferenceKernels(torch.device("cpu"), activations), [f"{warning} Install gcc or clang, or set CC."]
    torch.set_num_threads(1)  # torch's own threads would spin on the cores that the kernels need
    return kernels, []


def gpu_kernels(choice: str, cublas: bool, max_rows: int) -> tuple[Kernels, list[str]]:
    """Return the back end that `target.kernels` names, on the current GPU, and warnings for the user.

    Nothing falls back by itself: a rank that did so alone would no longer make the others' collectives.
    """
    device = torch.device("cuda", torch.cuda.current_device())
    if choice == "torch":
        return ReferenceKernels(device), [f"target.kernels is torch, whose kernels are {_LOSS}."]
    # A folder with one writer, as Triton's cache breaks if several share it on a network file system.
    own_folder = cache_folder() / "triton" / str(torch.cuda.get_device_properties(device).uuid)
    os.environ.setdefault("TRITON_CACHE_DIR", str(own_folder))
    try:
        from rayspec.kernels.gpu.launcher import TritonKernels
    except ImportError as error:
        raise ResourceError(f"A GPU needs triton ({error}). Install it, or set target.kernels=torch.") from error
    return TritonKernels(device, cublas, max_rows, one_tile=choice == "one_tile"), []
