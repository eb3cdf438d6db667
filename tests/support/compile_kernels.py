"""A script that compiles every launch of the Triton back end for one GPU architecture, and prints JSON."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from rayspec.gpucheck.models import shaped
from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.int4 import Int4
from rayspec.kernels.interface import Layout, Reach

TARGET, META = GPUTarget("cuda", int(sys.argv[1]), 32), torch.device("meta")
compiled = []


class Compiling(TritonKernels):
    def _launch(self, kernel, grid, *arguments, **options):
        """Specialises the arguments as a real launch would."""
        backend, options = make_backend(TARGET), options | {"enable_fp_fusion": False}
        bound, kinds, rest = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *arguments, **options
        )
        parsed, *source = kernel._pack_args(backend, options, bound, kinds, rest)
        binary = triton.compile(ASTSource(kernel, *source), target=TARGET, options=parsed.__dict__)
        fused = kernel.__name__ == "sample" and "fma.rn.f32" in binary.asm["ptx"]
        compiled.append(
            {
                "name": kernel.__name__,
                "bytes": len(binary.asm["cubin"]),
                "shared": binary.metadata.shared,
                "fused": fused,
            }
        )


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


kernels, spec = Compiling(META), shaped("bfloat16", 1, 5120, 6400, 16, 2, 128, 151936)  # one rank of Qwen3-32B
hidden, bytes_ = spec.hidden_size, empty(2560, 5120, dtype=torch.uint8)
weights = [kernels.weight(empty(2560, hidden, dtype=dtype), empty(2560)) for dtype in (torch.bfloat16, torch.float16)]
weights.append(kernels.weight(empty(2560, hidden), int8=True))
for dtype, order in (torch.float16, torch.arange(hidden)), (torch.bfloat16, torch.arange(hidden).flip(0)):
    weights.append(kernels.weight(Int4(bytes_, empty(2560, 40, dtype=dtype), bytes_[:, :40], order // 128)))
for index, weight in enumerate(weights):
    for rows in (5, 2048) if index else (5, 64, 2048):
        kernels.linear(weight, empty(rows, hidden), empty(rows, 2560))
for weight, rows in (weights[0], 5), (weights[0], 2048), (weights[3], 5), (weights[3], 2048):
    kernels.expert_linear(weight, 4, empty(rows, hidden), empty(rows, 2, dtype=torch.int32), empty(2 * rows, 640))
layout = Layout(*[empty(5, dtype=torch.int32)] * 5)
for heads, size, dtype in (16, 128, torch.float16), (6, 64, torch.float16), (16, 128, torch.float32):
    qkv, cache = empty(5, (heads + 4) * size), kernels.kv_cache(1, 8, 2, size, dtype).layer(0)
    kernels.rope_and_store(qkv, empty(99, size), cache, layout)
    kernels.attention(qkv, cache, layout, Reach(), empty(5, heads * size))
x, logits = empty(5, hidden), empty(5, spec.vocab_size)
kernels.norm_heads(qkv, empty(18, 128), 1e-6)
kernels.add_and_norm(x, x, x[0], 1e-6, x)
kernels.gated_silu(empty(5, 2 * hidden), x)
kernels.route(empty(5, 128), True, empty(5, 8, dtype=torch.int32), empty(5, 8))
kernels.mix(empty(40, hidden), empty(5, 8), x)
kernels.sample_into(logits, empty(5, 5, dtype=torch.int64), empty(5, dtype=torch.int64))
kernels.summarise_into(logits, empty(5, 3))
print(json.dumps(compiled))
