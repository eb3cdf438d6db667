"""Launches the Triton kernels: tile sizes, grids and CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from rayspec.kernels.gpu import attention, matmul, rowwise, sampling
from rayspec.kernels.interface import KVCache, Layout, Reach, Weight
from rayspec.kernels.reference import ReferenceKernels

_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_FEW_ROWS = 64  # up to here a product is limited by memory, and its spans go to separate programs
_BUSY_PROGRAMS = 512
_STRIPES = {"SPAN": 256, "STRIPES": 8}
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.int8: tl.float16}


class TritonKernels(ReferenceKernels):
    """The Triton back end.

    Weights and caches have the reference layout, so a reference kernel can replace any kernel.
    """

    name = "triton"
    asynchronous = True

    def __init__(self, device: torch.device, cublas: bool = False) -> None:
        super().__init__(device)
        self.graphs = True  # on the CPU, in Triton's interpreter, this only pads
        self.invariant = not cublas
        self.one_tile = device.type == "cpu"  # the interpreter's products round differently in each tile shape
        self._cublas = cublas
        self._anchor: torch.cuda.CUDAGraph | None = None
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def padded(self, rows: int) -> int:
        return next((size for size in _GRAPH_ROWS if size >= rows), rows) if self.graphs else rows

    def record(self, steps: Callable[[], None], rows: int) -> Callable[[], None]:
        if not (self.graphs and self.device.type == "cuda" and rows <= _GRAPH_ROWS[-1]):
            return steps
        steps()  # compiles the kernels and connects the ranks, neither of which a capture allows
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            steps()
        self._anchor = self._anchor or graph  # torch cannot reuse a memory pool once all its graphs are gone
        return graph.replay

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        if self._cublas and weight.scales is None:
            bias = None if weight.bias is None else weight.bias.to(weight.data.dtype)
            out.copy_(torch.nn.functional.linear(x.to(weight.data.dtype), weight.data, bias))
            return
        rows, outputs, tiles = len(x), weight.outputs, _tiles(weight, 1 if self.one_tile else len(x))
        blocks = cdiv(weight.width, tiles["BLOCK_K"])
        span = cdiv(blocks, max(1, min(8, _BUSY_PROGRAMS // cdiv(outputs, 64), weight.width // 512)))
        spans, grid = cdiv(blocks, span), (cdiv(rows, tiles["BLOCK_M"]), cdiv(outputs, tiles["BLOCK_N"]))
        *operands, row_scales = _operands(weight)
        sizes = rows, outputs, weight.inputs, weight.width, span
        if rows > _FEW_ROWS or spans == 1:
            self._launch(matmul.matmul, grid, x, *operands, row_scales, weight.bias, out, *sizes, spans, **tiles)
            return
        partials = x.new_empty(spans, rows, outputs)
        self._launch(matmul.matmul, (*grid, spans), x, *operands, None, None, partials, *sizes, 1, **tiles)
        arguments = partials, row_scales, weight.bias, out, rows, outputs, spans
        self._launch(matmul.add_partials, (rows, cdiv(outputs, 512)), *arguments, BLOCK_N=512)

    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        (pairs, outputs), tiles = out.shape, _tiles(weight, 1 if self.one_tile else len(out) // experts)
        members, counts = chosen.new_empty(experts, pairs), chosen.new_empty(experts)
        self._launch(matmul.list_members, (experts,), chosen, members, counts, pairs, BLOCK=1024)
        sizes = pairs, pairs // len(x), outputs, weight.inputs, weight.width, weight.outputs // experts, weight.outputs
        grid = cdiv(outputs, tiles["BLOCK_N"]), experts
        self._launch(matmul.grouped_matmul, grid, x, *_operands(weight), members, counts, out, *sizes, **tiles)

    def route(self, logits: Tensor, normalise: bool, chosen: Tensor, shares: Tensor) -> None:
        rows, experts = logits.shape
        sizes = chosen.shape[1], next_power_of_2(experts)
        self._launch(rowwise.route, (rows,), logits, chosen, shares, experts, normalise, *sizes, num_warps=1)

    def mix(self, parts: Tensor, shares: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        self._launch(rowwise.mix, (rows, cdiv(width, 1024)), parts, shares, out, width, shares.shape[1], 1024)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, out: Tensor
    ) -> None:
        rows, width = residual.shape
        arguments = residual, update, weight, out, width, float(epsilon), next_power_of_2(width)
        self._launch(rowwise.add_and_norm, (rows,), *arguments, num_warps=8)

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        heads, size = weights.shape
        arguments = qkv, weights, qkv.shape[1], float(epsilon), heads, size, 16, next_power_of_2(size)
        self._launch(rowwise.norm_heads, (len(qkv), cdiv(heads, 16)), *arguments)

    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        self._launch(rowwise.gated_silu, (rows, cdiv(width, 1024)), gate_up, out, width, 1024)

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, layout: Layout) -> None:
        heads, kv_heads, size, _ = shape = cache.shape_for(qkv)
        places = layout.positions, layout.skips, layout.table_starts, layout.tables
        grid = len(qkv), cdiv(heads + 2 * kv_heads, 16)
        self._launch(
            attention.rope_and_store,
            grid,
            qkv,
            rotations,
            cache.keys,
            cache.values,
            *places,
            *shape,
            16,
            next_power_of_2(size // 2),
        )

    def attention(self, qkv: Tensor, cache: KVCache, layout: Layout, reach: Reach, out: Tensor) -> None:
        heads, kv_heads, size, _ = shape = cache.shape_for(qkv)
        rows, stripes, padded_size = len(qkv), _STRIPES["STRIPES"], max(16, next_power_of_2(size))
        partials, statistics = qkv.new_empty(rows, heads, stripes, size), qkv.new_empty(rows, heads, stripes, 2)
        roomy = padded_size * cache.keys.element_size() <= 256
        self._launch(
            attention.attend_stripe,
            (rows, kv_heads, stripes),
            *(qkv, cache.keys, cache.values),
            *(layout.positions, layout.skips, layout.table_starts, layout.offsets, layout.tables),
            *(partials, statistics, rows, reach.window, reach.lowest, size**-0.5, *shape),
            BLOCK_Q=max(64 if roomy else 32, next_power_of_2(heads // kv_heads)),
            BLOCK_KV=64 if roomy else 32,
            BLOCK_D=padded_size,
            num_stages=2,
            **_STRIPES,
        )
        arguments = partials, statistics, layout.positions, out, heads, size, 16, padded_size
        self._launch(attention.join_stripes, (rows, cdiv(heads, 16)), *arguments, **_STRIPES)

    def sample_into(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        self._launch(sampling.sample, (rows,), logits, draws, out, width, _row_block(width), num_warps=16)

    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        rows, width = logits.shape
        self._launch(sampling.summarise, (rows,), logits, out, width, _row_block(width), num_warps=16)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # The compiler may fuse a multiply and an add in one variant of a kernel and not in another.
        kernel[grid](*arguments, enable_fp_fusion=False, **options)


def _operands(weight: Weight) -> tuple[Tensor | None, ...]:
    """Return the matmul's weight arguments: data, then a 4-bit weight's scales, zeros and order, then 8-bit scales."""
    if weight.zeros is None:
        return weight.data, None, None, None, weight.scales
    return weight.data, weight.scales, weight.zeros, weight.order, None


def _tiles(weight: Weight, rows: int) -> dict[str, Any]:
    """Choose a matmul's tile sizes. BLOCK_K sets the order of summation, so it must not depend on the batch."""
    dtype = weight.scales.dtype if weight.scales is not None and weight.group_size else weight.data.dtype
    many = rows > _FEW_ROWS // 2
    return {
        "DTYPE": _TYPES[dtype],
        "BLOCK_M": 64 if many else 16,
        "BLOCK_N": 128 if rows > _FEW_ROWS else 64,
        "BLOCK_K": weight.group_size or (32 if dtype == torch.float32 else 64),
        "num_warps": 8 if rows > _FEW_ROWS else 4,
        "num_stages": 2 if many and weight.group_size else 3 if many else 4,
    }


def _row_block(width: int) -> int:
    return min(4096, next_power_of_2(width))
