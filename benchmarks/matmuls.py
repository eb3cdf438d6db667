"""The milliseconds that SmolLM2-1.7B's matmuls take, by rows, activations and the bits in which weights are held.

Usage: python benchmarks/matmuls.py. RAYSPEC_CFLAGS chooses another instruction set, such as -march=haswell.
"""

import itertools
import statistics
import time

import torch

from rayspec.kernels.conversions import round_to_blocks
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.weight_types import Q4_0, Q8_0
from rayspec.tools.figures import cpu_name

SHAPES = [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]
LAYERS = 24
ROWS = (1, 5, 16, 32, 256)
TURNS = 5


def one_pass(kernels, weights, rows):
    operands = [(torch.randn(rows, inputs), torch.empty(rows, outputs)) for outputs, inputs in SHAPES] * LAYERS
    return kernels.record(lambda: [kernels.linear(w, *each) for w, each in zip(weights, operands, strict=True)], rows)


def seconds(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def main():
    threads = torch.get_num_threads()
    matrices = [torch.randn(shape).bfloat16() for shape in SHAPES]
    loaded = {}
    torch.set_num_threads(1)
    for activations, bits in itertools.product(["float32", "bfloat16"], [16, 12]):
        kernels = NativeKernels(threads, activations=activations, packs=bits == 12)
        loaded[f"{activations}, {bits} bits"] = kernels, [kernels.weight(each) for each in matrices * LAYERS]
    for activations, weight_type in ("float32", Q4_0), ("int8", Q4_0), ("int8", Q8_0):
        kernels = NativeKernels(threads, activations=activations)
        rounded = [round_to_blocks(each, weight_type) for each in matrices]
        loaded[f"{activations}, {weight_type.name}"] = kernels, [kernels.weight(each) for each in rounded * LAYERS]
    print(cpu_name())
    for rows in ROWS:
        passes = [one_pass(*each, rows) for each in loaded.values()]
        times = zip(*([*map(seconds, passes)] for _ in range(TURNS)), strict=True)
        print(rows, {name: round(1e3 * statistics.median(each)) for name, each in zip(loaded, times, strict=True)})


if __name__ == "__main__":
    main()
