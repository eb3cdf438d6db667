"""Launches the Triton kernels."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from rayspec.kernels.activation import Activation
from rayspec.kernels.gpu import attention, delta, low_rank, matmul, packing, rope, rowwise, sampling, tiles
from rayspec.kernels.gpu.graphs import Replayed
from rayspec.kernels.interface import (
    ArrangedGroups,
    AttentionMetadata,
    AttentionParameters,
    DeltaWeights,
    Kernels,
    KVCache,
    RecurrentState,
    Weight,
)
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.quantized import Quantized
from rayspec.kernels.weight_types import WeightType
from rayspec.protocol import MAX_ADAPTER_RANK

_SMALL_GRAPHS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96)  # rows
_COLUMNS = 1024  # for each program of an elementwise kernel
_SEQUENCES = 61  # that the delta rule runs side by side; a prime, so that drafts of any one length spread evenly
_LISTED = 256  # logits that the sampler's selection takes at a time


class TritonKernels(Kernels):
    """The Triton back end. On the CPU it runs in Triton's interpreter."""

    name = "triton"
    asynchronous = True
    max_tree_rows = 512
    max_shard_top_k = 128
    slice_width = 2048  # the logits of a row that one program samples from

    def __init__(
        self, device: torch.device, cublas: bool = False, max_rows: int = 2560, one_tile: bool = False
    ) -> None:
        """With `one_tile`, all numbers of rows use the same tiles, so invariance assumes less of the hardware."""
        super().__init__(device)
        sizes = *_SMALL_GRAPHS, *range(128, 512, 64), *range(512, 2560, 128), *range(2560, max_rows, 512)
        self.graph_rows = *(size for size in sizes if size < max_rows), max_rows + -max_rows % 16
        self.invariant = not cublas
        self.has_wgmma = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        self._programs = 3 if device.type == "cpu" else 528  # in `attend_split`: enough to fill a large GPU twice over
        self._delta_columns = 32 if device.type == "cpu" else 8  # of a head's matrix, for one program
        self._cublas, self._one_tile = cublas, one_tile

    def arrange(self, matrix: Tensor, weight_type: WeightType) -> Weight:
        outputs, inputs = matrix.shape
        data = matrix.to(self.device, copy=True, memory_format=torch.contiguous_format)
        return Weight(weight_type=weight_type, data=data, outputs=outputs, inputs=inputs)

    def arrange_quantized(self, matrix: Quantized) -> ArrangedGroups:
        words, scales = (each.to(self.device) for each in packing.pack(matrix))
        return ArrangedGroups(data=words, scales=scales, zeros=None)

    def as_reference(self, weight: Weight) -> Weight:
        if not weight.quant_type:
            return weight
        arranged = super().arrange_quantized(packing.unpack(weight))
        return dataclasses.replace(weight, data=arranged.data, scales=arranged.scales, zeros=arranged.zeros)

    def operand_dtype(self, weight: Weight) -> torch.dtype:
        return weight.dtype or (weight.data.dtype if weight.scales is None else torch.float16)

    def record(self, steps: Callable[[], None], rows: int) -> Callable[[], None]:
        if rows not in self.graph_rows or not self.captures:
            return steps
        steps()  # compiles the kernels and connects the ranks, neither of which a capture allows
        return self.stream.capture(steps)

    def replayed(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        return Replayed(self, function)

    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        arguments = weight.data, weight.scales, tokens, out, first_token, weight.outputs, weight.inputs
        self._launch(rowwise.embed, _by_columns(out), *arguments, _COLUMNS)

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        x, rows, outputs = self._operand(weight, x), len(x), weight.outputs
        if self._cublas and weight.scales is None:
            bias = None if weight.bias is None else weight.bias.to(x.dtype)
            out.copy_(torch.nn.functional.linear(x, weight.data, bias))
            return
        tile = tiles.matmul_tiles(weight, x.dtype, 1 if self._one_tile else self.padded(rows), self.has_wgmma)
        span = tiles.span_blocks(weight, tile["BLOCK_K"])
        spans = cdiv(weight.width, span * tile["BLOCK_K"])
        grid = cdiv(rows, tile["BLOCK_M"]), cdiv(outputs, tile["BLOCK_N"])
        (data, groups, row_scales), sizes = _stored(weight), (rows, outputs, weight.width, span)
        if spans == 1 or not tiles.spreads_spans(weight, self.padded(rows), tile):
            self._launch(matmul.matmul, grid, x, data, groups, row_scales, weight.bias, out, *sizes, spans == 1, **tile)
            return
        partials = x.new_empty(spans, rows, outputs, dtype=torch.float32)
        self._launch(matmul.matmul, (*grid, spans), x, data, groups, None, None, partials, *sizes, True, **tile)
        arguments = partials, row_scales, weight.bias, out, rows, outputs, spans
        self._launch(matmul.add_partials, _by_columns(out), *arguments, _COLUMNS)

    def add_low_rank(self, terms: LowRank, x: Tensor, adapters: Tensor, out: Tensor) -> None:
        x, (rows, outputs), parts = self._arranged(x, None, terms.dtype), out.shape, len(terms.widths)
        row_tiles, spans = cdiv(rows, low_rank.ROWS.value), low_rank.SPANS.value
        narrow = x.new_empty(spans, parts, rows, MAX_ADAPTER_RANK, dtype=torch.float32)
        arguments: tuple[Any, ...] = x, adapters, terms.table, narrow, rows, terms.inputs, parts
        self._launch(low_rank.shrink, (row_tiles, parts, spans), *arguments, 64)
        arguments = narrow, adapters, terms.table, terms.part_starts, x, out, rows, outputs, parts
        self._launch(low_rank.expand, (row_tiles, cdiv(max(terms.widths), 64), parts), *arguments, 64)

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        self._launch(matmul.add_partials, _by_columns(out), parts, None, None, out, *out.shape, len(parts), _COLUMNS)

    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        x, (pairs, outputs) = self._operand(weight, x), out.shape
        usual = next_power_of_2(cdiv(pairs, experts))  # rows for each expert
        tile = tiles.matmul_tiles(weight, x.dtype, 1 if self._one_tile else usual, self.has_wgmma)
        members, counts = chosen.new_empty(experts, pairs), chosen.new_empty(experts)
        self._launch(matmul.list_members, (experts,), chosen, members, counts, pairs, BLOCK=1024)
        sizes = pairs, pairs // len(x), outputs, weight.width, weight.outputs // experts, weight.outputs
        grid = cdiv(2 * usual, tile["BLOCK_M"]), cdiv(outputs, tile["BLOCK_N"]), experts
        self._launch(
            matmul.grouped_matmul, grid, x, *_stored(weight), weight.bias, members, counts, out, *sizes, **tile
        )

    def route(self, logits: Tensor, normalise: bool, scales: Tensor | None, chosen: Tensor, shares: Tensor) -> None:
        rows, experts = logits.shape
        sizes = chosen.shape[1], next_power_of_2(experts)
        self._launch(rowwise.route, (rows,), logits, scales, chosen, shares, experts, normalise, *sizes, num_warps=1)

    def mix(self, parts: Tensor, shares: Tensor, shared: Tensor | None, gates: Tensor | None, out: Tensor) -> None:
        arguments = parts, shares, shared, gates, out, out.shape[1], shares.shape[1]
        self._launch(rowwise.mix, _by_columns(out), *arguments, _COLUMNS)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        (rows, width), parts = residual.shape, 0 if update is None else update.numel() // residual.numel()
        arguments = residual, update, weight, out, parts, width, float(epsilon), next_power_of_2(width)
        self._launch(rowwise.add_and_norm, (rows,), *arguments, num_warps=8 if width <= 8192 else 16)

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        heads, size = weights.shape
        arguments = qkv, weights, qkv.shape[1], float(epsilon), heads, size, 16, next_power_of_2(size)
        self._launch(rowwise.norm_heads, (len(qkv), cdiv(heads, 16)), *arguments)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        numbers = map(float, (activation.slope, activation.cubic, activation.shift, activation.limit))
        arguments = gate, up, out, out.shape[1], gate.stride(0), up.stride(0), *numbers, activation.bare
        self._launch(rowwise.activate, _by_columns(out), *arguments, _COLUMNS)

    def rescale(self, factor: float, cap: float, x: Tensor) -> None:
        self._launch(rowwise.rescale, _by_columns(x), x, x.shape[1], float(factor), float(cap), _COLUMNS)

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, layout: AttentionMetadata) -> None:
        _, _, size, _, in_row = shape = cache.shape_for(qkv)
        tensors = qkv, rotations, cache.keys, cache.values, layout.positions, layout.tree_masks, layout.table_starts
        sizes = *shape, rotations.shape[1], 16, next_power_of_2(size // 2)
        self._launch(rope.rope_and_store, (len(qkv), cdiv(in_row, 16)), *tensors, layout.tables, *sizes)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        state: RecurrentState,
        layout: AttentionMetadata,
        out: Tensor,
    ) -> None:
        shape = tiles.DeltaShape(*state.shape, state.inputs.shape[-1], state.rows.shape[-1])
        (count, stride), rows = qkv.shape, qkv.new_empty(len(qkv), shape.width)
        places = layout.positions, layout.offsets, layout.table_starts, layout.tables
        block_k, block_v = next_power_of_2(shape.key_size), next_power_of_2(shape.value_size)
        arguments: tuple[Any, ...] = qkv, gates, weights.taps, weights.rates, weights.biases, state.inputs, *places
        grid: tuple[int, ...] = count, cdiv(2 * shape.key_heads + shape.heads, 8)
        self._launch(delta.prepare_rows, grid, *arguments, rows, stride, shape, 8, max(block_k, block_v))
        arguments = rows, state.matrices, state.rows, state.settled, *places, out, count, shape.key_size**-0.5
        grid = cdiv(shape.value_size, self._delta_columns), shape.heads, min(count, _SEQUENCES)
        self._launch(delta.recur, grid, *arguments, shape, block_k, self._delta_columns, num_warps=1)
        arguments = qkv, rows, state.inputs, state.rows, state.settled, layout.positions, *places[2:]
        self._launch(delta.keep_rows, _by_columns(rows), *arguments, stride, shape, _COLUMNS)

    def attention(
        self, qkv: Tensor, cache: KVCache, layout: AttentionMetadata, reach: AttentionParameters, out: Tensor
    ) -> None:
        shape, split_tile, tile = tiles.attention_tiles(
            cache.shape_for(qkv), cache.keys.dtype, out.dtype, float(reach.cap), self.has_wgmma
        )
        rows, split, constants = len(qkv), min(len(qkv), self.max_tree_rows), (shape, self.max_tree_rows)
        partials, statistics = (qkv.new_empty(split, shape.heads, shape.stripes, each) for each in (shape.size, 2))
        paged, places = (qkv, cache.keys, cache.values), (layout.table_starts, layout.offsets, layout.tables)
        numbers = rows, reach.window, reach.lowest, (reach.scale or shape.size**-0.5) * math.log2(math.e), *constants
        grid = min(split * shape.stripes, cdiv(self._programs, shape.kv_heads)), shape.kv_heads
        arguments: tuple[Any, ...] = (
            *paged,
            layout.positions,
            layout.tree_masks,
            *places,
            partials,
            statistics,
            *numbers,
        )
        self._launch(attention.attend_split, grid, *arguments, **split_tile)
        arguments = partials, statistics, layout.positions, layout.offsets, reach.sinks, out, rows, *constants
        self._launch(attention.join_stripes, (split, cdiv(shape.heads, 4)), *arguments, 4)
        if rows > split:
            tile = split_tile if self._one_tile else tile
            grid = shape.kv_heads, cdiv(rows, tile["BLOCK_Q"] // (shape.heads // shape.kv_heads))
            self._launch(
                attention.attend_prefill, grid, *paged, layout.positions, *places, reach.sinks, out, *numbers, **tile
            )

    def sample_into(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        (rows, width), (limits, totals, listed) = logits.shape, self._list_candidates(logits, draws)
        self._launch(sampling.select_floor, (rows,), listed, None, draws, limits, totals, width, _LISTED, num_warps=8)
        self._over_slices(sampling.perturb, logits, draws, limits, totals, width, 0)
        self._launch(sampling.choose, (rows,), totals, out, 1, num_warps=1)

    def sample_shards(
        self, logits: Tensor, first_token: int, draws: Tensor, gather: Callable[[Tensor], Tensor], out: Tensor
    ) -> None:
        (rows, width), (limits, totals, listed) = logits.shape, self._list_candidates(logits, draws)
        own = logits.new_empty(2, rows, self.max_shard_top_k)
        arguments = listed, draws, limits, totals, own, width, self.max_shard_top_k
        self._launch(sampling.shortlist, (rows,), *arguments, _LISTED, num_warps=8)
        listed, copies = gather(own).permute(1, 2, 0, 3).contiguous().flatten(2)
        arguments = listed, copies, draws, limits, totals, listed.shape[1], _LISTED
        self._launch(sampling.select_floor, (rows,), *arguments, num_warps=8)
        self._over_slices(sampling.perturb, logits, draws, limits, totals, width, first_token)
        self._launch(sampling.choose, (rows,), totals := gather(totals), out, len(totals), num_warps=1)

    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        (rows, width), count = logits.shape, cdiv(logits.shape[1], self.slice_width)
        self._over_slices(sampling.summarise_slices, logits, slices := logits.new_empty(rows, count, 3), width)
        self._launch(sampling.summarise, (rows,), slices, out, count, next_power_of_2(count), num_warps=1)

    def accept_into(self, sampled: Tensor, tokens: Tensor, parents: Tensor, out: Tensor) -> None:
        self._launch(rowwise.accept, (cdiv(len(out), 128),), sampled, tokens, parents, out, len(out), 128)

    def _operand(self, weight: Weight, x: Tensor) -> Tensor:
        """x as the matmul reads it."""
        return self._arranged(x, weight.order, self.operand_dtype(weight))

    def _arranged(self, x: Tensor, order: Tensor | None, dtype: torch.dtype) -> Tensor:
        if order is None and x.dtype == dtype:
            return x
        out = x.new_empty(len(x), x.shape[1] if order is None else len(order), dtype=dtype)
        arguments = x, order, out, x.shape[1], out.shape[1]
        self._launch(matmul.arrange_inputs, _by_columns(out), *arguments, _COLUMNS)
        return out

    def _list_candidates(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's limits and totals, and a list of logits that holds all that truncation can keep."""
        rows, width = logits.shape
        peaks = logits.new_empty(rows, cdiv(width, self.slice_width) * self.slice_width // sampling.BUCKET.value)
        limits, totals = logits.new_empty(rows, sampling.LIMITS.value), draws.new_empty(rows, sampling.TOTALS.value)
        self._over_slices(sampling.find_peaks, logits, draws, peaks, width)
        self._launch(sampling.bound_floor, (rows,), peaks, draws, limits, totals, peaks.shape[1], _LISTED, num_warps=8)
        self._over_slices(sampling.collect, logits, draws, limits, totals, listed := torch.empty_like(logits), width)
        return limits, totals, listed

    def _over_slices(self, kernel: Any, logits: Tensor, *arguments: Any) -> None:
        grid = len(logits), cdiv(logits.shape[1], self.slice_width)
        self._launch(kernel, grid, logits, *arguments, self.slice_width, num_warps=8)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # The compiler may fuse a multiply and an add in one variant of a kernel and not in another.
        kernel[grid](*arguments, enable_fp_fusion=False, **options)


def _stored(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return a weight's data, the scales of its groups with any zero points, and those of its rows."""
    return (weight.data, weight.scales, None) if weight.group_size else (weight.data, None, weight.scales)


def _by_columns(out: Tensor) -> tuple[int, int]:
    return len(out), cdiv(out.shape[1], _COLUMNS)
