"""Chooses the back end for a device."""

import functools

import torch

from rayspec.kernels.cpu.build import BuildError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.interface import Kernels
from rayspec.kernels.parity import Trial, disagreements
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


def gpu_kernels(device: torch.device, trial: Trial, cublas: bool) -> tuple[Kernels, list[str]]:
    """Return the GPU back end, and warnings for the user. A Triton kernel that fails its check gives way to torch's."""
    try:
        from rayspec.kernels.gpu.launcher import TritonKernels
    except ImportError as error:
        return ReferenceKernels(device), [
            f"Install triton ({error}). Until then torch's kernels run: they are {_LOSS}."
        ]
    kernels, warnings = TritonKernels(device, cublas), []
    problems = disagreements(kernels, trial)
    if problems["linear"] and not kernels.one_tile:
        kernels.one_tile = True
        warnings.append(
            f"The Triton kernel linear failed its check ({problems['linear']}), "
            "so it uses only its smallest tile, and prompts are slower."
        )
        problems = disagreements(kernels, trial)
    for name, problem in problems.items():
        if problem:
            setattr(kernels, name, functools.partial(getattr(ReferenceKernels, name), kernels))
            kernels.name += f" (torch's {name})"
            kernels.graphs = False  # a reference kernel reads tensors on the host, which a graph cannot
            warnings.append(
                f"The Triton kernel {name} failed its check ({problem}), so its reference kernel runs: it is {_LOSS}."
            )
    return kernels, warnings
