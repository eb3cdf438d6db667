"""Compiles a kernel's variant for a GPU architecture, and reads the machine code."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.compiler import ASTSource

from tests.support.traced import binder


@functools.cache
def compiled(variant, architecture):
    kernel, arguments, options = variant.launch
    backend, bind = binder(kernel, architecture)
    options = options | {"enable_fp_fusion": False}
    bound, kinds, rest = bind(*arguments, **options)
    parsed, *source = kernel._pack_args(backend, options, bound, kinds, rest)
    binary = triton.compile(ASTSource(kernel, *source), target=backend.target, options=parsed.__dict__)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", *["-sass"] * (variant.name == "matmul"), cubin.name
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    return SimpleNamespace(
        given=bound | options,
        ptx=binary.asm["ptx"],
        ir=binary.asm["ttgir"],
        shared_bytes=binary.metadata.shared,
        spilled_bytes=int(re.search(r"STACK:(\d+)", listing)[1]),
        inner_loop=inner_loop(listing),
        performance_losses=performance_losses(binary.asm["ptx"]),
    )


def performance_losses(ptx):
    """Return ptxas's warnings that it had to serialise Hopper's asynchronous tensor-core instructions.

    Triton discards the log of ptxas, so the PTX is assembled again here, with the options that Triton uses.
    """
    if "wgmma" not in ptx:
        return []
    options = ["--verbose", "--fmad=false", "--regAllocOptLevel=2", "--gpu-name=sm_90a"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, *options, "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=60).stderr
    return re.findall(r"\(C\d+\) Potential Performance Loss.*", log)


def inner_loop(listing):
    """The instructions of the shortest loop that uses the tensor cores."""
    code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
    jumps = [(int(found[1], 16), end) for end, text in code if (found := re.search(r"BRA.*0x([0-9a-f]+)", text))]
    loops = [[text for address, text in code if start <= address <= end] for start, end in jumps if start < end]
    return min((loop for loop in loops if any("MMA" in text for text in loop)), key=len, default=[])
