"""Chooses the back end for a device."""

import torch

from rayspec.kernels.cpu.build import BuildError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.interface import Kernels
from rayspec.kernels.reference import ReferenceKernels

_LOSS = (
    "Running on the torch kernels: they are several times slower, and tokens can differ with the batch "
    "and the drafter where two are nearly tied."
)


def select_kernels(device: str, threads: int) -> tuple[Kernels, str | None]:
    """The best back end that works here, and a warning for the user if it is a fallback."""
    if device == "cuda":
        return ReferenceKernels(torch.device("cuda")), f"rayspec has no GPU kernels. {_LOSS}"
    try:
        kernels = NativeKernels(threads)
    except BuildError as error:
        torch.set_num_threads(threads)
        warning = f"The native CPU kernels could not be built ({error}). {_LOSS} Install gcc or clang, or set CC."
        return ReferenceKernels(torch.device("cpu")), warning
    torch.set_num_threads(1)  # torch's own threads would spin on the cores that the kernels need
    return kernels, None
