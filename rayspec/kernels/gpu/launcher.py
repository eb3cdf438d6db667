"""Launches the Triton kernels."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from rayspec.kernels.activation import Activation
from rayspec.kernels.gpu import (
    attention,
    delta,
    low_rank,
    matmul,
    packing,
    quantized_kv,
    rope,
    rowwise,
    sampling,
    tiles,
)
from rayspec.kernels.gpu.graphs import Replayed
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, DeltaWeights, Kernels, RecurrentState
from rayspec.kernels.kv_cache import KVCache
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.quantized import Quantized
from rayspec.kernels.weight import ArrangedGroups, Weight
from rayspec.kernels.weight_types import WeightType
from rayspec.protocol import MAX_ADAPTER_RANK

# A pass of this many rows has a graph of its own. Larger passes are padded in coarser steps.
_SMALL_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96)
# Each program of an elementwise kernel takes this many columns.
_COLUMNS = 1024
# The delta rule runs this many sequences side by side. It is a prime, so that drafts of any one length spread evenly.
_DELTA_SEQUENCES = 61
# The sampler's selection reads this many logits at a time.
_SELECTION_BLOCK = 256


class _StoredWeight(NamedTuple):
    """A weight's tensors, in the order in which the matmul kernels take them."""

    data: Tensor
    group_scales: Tensor | None  # Any zero points are stored with these scales.
    row_scales: Tensor | None


class _Candidates(NamedTuple):
    """What the sampler's first kernels find out about each row of logits. See the module `sampling`."""

    limits: Tensor
    totals: Tensor
    listed: Tensor  # This list has every logit that top-k and top-p can keep.


class TritonKernels(Kernels):
    """The Triton back end. On the CPU it runs in Triton's interpreter."""

    name = "triton"
    asynchronous = True
    max_tree_rows = 512
    max_shard_top_k = 128
    slice_width = 2048  # One program samples from this many logits of a row.

    def __init__(
        self, device: torch.device, cublas: bool = False, max_rows: int = 2560, one_tile: bool = False
    ) -> None:
        """With `one_tile`, all numbers of rows use the same tiles, so invariance assumes less of the hardware."""
        super().__init__(device)
        self.graph_rows = _graph_rows(max_rows)
        self.invariant = not cublas
        self.has_wgmma = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        self._cublas = cublas
        self._one_tile = one_tile

        # `attend_split` has enough programs to fill a large GPU twice over.
        self._num_attention_programs = 528
        # One program of the delta rule takes this many columns of a head's matrix.
        self._delta_columns = 8
        if device.type == "cpu":
            # The interpreter runs one program after another, so it is faster with fewer and larger programs.
            self._num_attention_programs = 3
            self._delta_columns = 32

    # Weights

    def arrange(self, matrix: Tensor, weight_type: WeightType) -> Weight:
        outputs, inputs = matrix.shape
        data = matrix.to(self.device, copy=True, memory_format=torch.contiguous_format)
        return Weight(weight_type=weight_type, data=data, outputs=outputs, inputs=inputs)

    def arrange_quantized(self, matrix: Quantized) -> ArrangedGroups:
        words, scales = packing.pack(matrix)
        return ArrangedGroups(data=words.to(self.device), scales=scales.to(self.device), zeros=None)

    def as_reference(self, weight: Weight) -> Weight:
        if not weight.quant_type:
            return weight
        arranged = super().arrange_quantized(packing.unpack(weight))
        return dataclasses.replace(weight, data=arranged.data, scales=arranged.scales, zeros=arranged.zeros)

    def operand_dtype(self, weight: Weight) -> torch.dtype:
        if weight.dtype is not None:
            return weight.dtype
        if weight.scales is None:
            return weight.data.dtype
        return torch.float16

    # Graphs

    def record(self, steps: Callable[[], None], rows: int) -> Callable[[], None]:
        if rows not in self.graph_rows or not self.captures:
            return steps
        # A first run compiles the kernels and connects the ranks, neither of which a capture allows.
        steps()
        return self.stream.capture(steps)

    def replayed(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        return Replayed(self, function)

    # Matrix products

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        x = self._operand(weight, x)
        if self._cublas and weight.scales is None:
            bias = None if weight.bias is None else weight.bias.to(x.dtype)
            out.copy_(torch.nn.functional.linear(x, weight.data, bias))
            return

        num_rows = len(x)
        padded_rows = self.padded(num_rows)
        tile = self._matmul_tile(weight, x.dtype, padded_rows)
        span_blocks = tiles.span_blocks(weight, tile["BLOCK_K"])
        num_spans = cdiv(weight.width, span_blocks * tile["BLOCK_K"])

        stored = _stored(weight)
        grid = (cdiv(num_rows, tile["BLOCK_M"]), cdiv(weight.outputs, tile["BLOCK_N"]))
        sizes = (num_rows, weight.outputs, weight.width, span_blocks)
        if num_spans == 1 or not tiles.spreads_spans(weight, padded_rows, tile):
            self._launch(matmul.matmul, grid, x, *stored, weight.bias, out, *sizes, ONE_SPAN=num_spans == 1, **tile)
            return

        # Each span gets programs of its own. A second kernel adds the spans, and applies the row scales and the bias.
        partials = x.new_empty(num_spans, num_rows, weight.outputs, dtype=torch.float32)
        tensors = (x, stored.data, stored.group_scales, None, None, partials)
        self._launch(matmul.matmul, (*grid, num_spans), *tensors, *sizes, ONE_SPAN=True, **tile)
        self._add_partials(partials, stored.row_scales, weight.bias, out)

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        self._add_partials(parts, row_scales=None, bias=None, out=out)

    def add_low_rank(self, terms: LowRank, x: Tensor, adapters: Tensor, out: Tensor) -> None:
        x = self._arrange_inputs(x, order=None, dtype=terms.dtype)
        num_rows, num_outputs = out.shape
        num_parts = len(terms.widths)
        num_row_tiles = cdiv(num_rows, low_rank.ROWS.value)
        num_spans = low_rank.SPANS.value
        block = 64

        narrow = x.new_empty(num_spans, num_parts, num_rows, MAX_ADAPTER_RANK, dtype=torch.float32)
        grid = (num_row_tiles, num_parts, num_spans)
        self._launch(
            low_rank.shrink, grid, x, adapters, terms.table, narrow, num_rows, terms.inputs, num_parts, BLOCK_K=block
        )

        grid = (num_row_tiles, cdiv(max(terms.widths), block), num_parts)
        tensors = (narrow, adapters, terms.table, terms.part_starts, x, out)
        self._launch(low_rank.expand, grid, *tensors, num_rows, num_outputs, num_parts, BLOCK_N=block)

    # Mixtures of experts

    def route(self, logits: Tensor, normalise: bool, scales: Tensor | None, chosen: Tensor, shares: Tensor) -> None:
        num_rows, num_experts = logits.shape
        self._launch(
            rowwise.route,
            (num_rows,),
            logits,
            scales,
            chosen,
            shares,
            experts=num_experts,
            NORMALISE=normalise,
            CHOICES=chosen.shape[1],
            BLOCK=next_power_of_2(num_experts),
            num_warps=1,
        )

    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        x = self._operand(weight, x)
        num_pairs, num_outputs = out.shape  # A pair is a row and one of the experts that the row has chosen.

        members = chosen.new_empty(experts, num_pairs)
        counts = chosen.new_empty(experts)
        self._launch(matmul.list_members, (experts,), chosen, members, counts, num_pairs, BLOCK=1024)

        usual_rows_per_expert = next_power_of_2(cdiv(num_pairs, experts))
        tile = self._matmul_tile(weight, x.dtype, usual_rows_per_expert)
        grid = (cdiv(2 * usual_rows_per_expert, tile["BLOCK_M"]), cdiv(num_outputs, tile["BLOCK_N"]), experts)
        self._launch(
            matmul.grouped_matmul,
            grid,
            x,
            *_stored(weight),
            weight.bias,
            members,
            counts,
            out,
            pairs=num_pairs,
            pairs_per_row=num_pairs // len(x),
            outputs=num_outputs,
            width=weight.width,
            stride=weight.outputs // experts,
            height=weight.outputs,
            **tile,
        )

    def mix(self, parts: Tensor, shares: Tensor, shared: Tensor | None, gates: Tensor | None, out: Tensor) -> None:
        tensors = (parts, shares, shared, gates, out)
        self._launch(rowwise.mix, _by_columns(out), *tensors, out.shape[1], CHOICES=shares.shape[1], BLOCK=_COLUMNS)

    # Operations on each row by itself

    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        self._launch(
            rowwise.embed,
            _by_columns(out),
            weight.data,
            weight.scales,
            tokens,
            out,
            first_token,
            height=weight.outputs,
            width=weight.inputs,
            BLOCK=_COLUMNS,
        )

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        num_rows, width = residual.shape
        num_parts = 0
        if update is not None:
            num_parts = update.numel() // residual.numel()

        self._launch(
            rowwise.add_and_norm,
            (num_rows,),
            residual,
            update,
            weight,
            out,
            num_parts,
            width,
            float(epsilon),
            BLOCK=next_power_of_2(width),
            num_warps=8 if width <= 8192 else 16,
        )

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        num_heads, head_size = weights.shape
        heads_per_program = 16
        self._launch(
            rowwise.norm_heads,
            (len(qkv), cdiv(num_heads, heads_per_program)),
            qkv,
            weights,
            width=qkv.shape[1],
            epsilon=float(epsilon),
            HEADS=num_heads,
            SIZE=head_size,
            BLOCK_H=heads_per_program,
            BLOCK_D=next_power_of_2(head_size),
        )

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        self._launch(
            rowwise.activate,
            _by_columns(out),
            gate,
            up,
            out,
            width=out.shape[1],
            gate_stride=gate.stride(0),
            up_stride=up.stride(0),
            slope=float(activation.slope),
            cubic=float(activation.cubic),
            shift=float(activation.shift),
            limit=float(activation.limit),
            BARE=activation.bare,
            BLOCK=_COLUMNS,
        )

    def rescale(self, factor: float, cap: float, x: Tensor) -> None:
        self._launch(rowwise.rescale, _by_columns(x), x, x.shape[1], float(factor), CAP=float(cap), BLOCK=_COLUMNS)

    # Attention and the delta rule

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
        shape = cache.shape_for(qkv)
        common_arguments = {
            "qkv": qkv,
            "positions": metadata.positions,
            "tree_masks": metadata.tree_masks,
            "table_starts": metadata.table_starts,
            "tables": metadata.tables,
            "HEADS": shape.num_heads,
            "KV_HEADS": shape.num_kv_heads,
            "VALUE_WIDTH": shape.value_width,
            "ROW_HEADS": shape.heads_per_row,
        }

        # The RoPE kernel writes only a cache of floats. A second kernel writes a quantised cache.
        heads_per_program = 16
        self._launch(
            rope.rope_and_store,
            (len(qkv), cdiv(shape.heads_per_row, heads_per_program)),
            rotations=rotations,
            keys=None if cache.is_quantized else cache.keys,
            values=None if cache.is_quantized else cache.values,
            SIZE=shape.head_size,
            ROTATED=rotations.shape[1],
            BLOCK_H=heads_per_program,
            BLOCK_D=next_power_of_2(shape.head_size // 2),
            **common_arguments,
        )
        if cache.is_quantized:
            self._launch(
                quantized_kv.transform_and_store,
                (len(qkv), shape.heads_per_row),
                **cache.tensors(),
                **common_arguments,
                **tiles.hadamard_tile(shape.head_size),
            )

    def attention(
        self, qkv: Tensor, cache: KVCache, metadata: AttentionMetadata, parameters: AttentionParameters, out: Tensor
    ) -> None:
        if not cache.is_quantized:
            self._attend(qkv, cache, metadata, parameters, out)
            return

        results = qkv.new_empty(out.shape)
        self._attend(qkv, cache, metadata, parameters, results)
        shape = cache.shape_for(qkv)
        grid = (len(qkv) * shape.num_heads,)
        self._launch(quantized_kv.transform_results, grid, results, out, **tiles.hadamard_tile(shape.head_size))

    def _attend(
        self, qkv: Tensor, cache: KVCache, metadata: AttentionMetadata, parameters: AttentionParameters, out: Tensor
    ) -> None:
        shape, split_tile, prefill_tile = tiles.attention_tiles(
            cache.shape_for(qkv), cache.keys.dtype, out.dtype, float(parameters.cap), self.has_wgmma
        )
        if self._one_tile:
            prefill_tile = split_tile

        num_rows = len(qkv)
        num_split_rows = min(num_rows, self.max_tree_rows)
        scale = parameters.scale or shape.size**-0.5
        constants = {"SHAPE": shape, "SPLIT_ROWS": self.max_tree_rows}
        common_arguments = {
            "qkv": qkv,
            "keys": cache.keys,
            "values": cache.values,
            "key_scales": cache.key_scales,
            "value_scales": cache.value_scales,
            "positions": metadata.positions,
            "table_starts": metadata.table_starts,
            "offsets": metadata.offsets,
            "tables": metadata.tables,
            "rows": num_rows,
            "window": parameters.window,
            "lowest": parameters.lowest,
            "scale": scale * math.log2(math.e),
            **constants,
        }

        # The first rows have a program for each stripe of their context, and a second kernel merges the stripes.
        partials = qkv.new_empty(num_split_rows, shape.heads, shape.stripes, shape.size)
        statistics = qkv.new_empty(num_split_rows, shape.heads, shape.stripes, 2)
        programs_per_head = min(num_split_rows * shape.stripes, cdiv(self._num_attention_programs, shape.kv_heads))
        self._launch(
            attention.attend_split,
            (programs_per_head, shape.kv_heads),
            tree_masks=metadata.tree_masks,
            partials=partials,
            statistics=statistics,
            **common_arguments,
            **split_tile,
        )

        heads_per_program = 4
        grid = (num_split_rows, cdiv(shape.heads, heads_per_program))
        tensors = (partials, statistics, metadata.positions, metadata.offsets, parameters.sinks, out)
        self._launch(attention.join_stripes, grid, *tensors, num_rows, **constants, BLOCK_H=heads_per_program)

        # The rest of a long prefill has one program for all the stripes.
        if num_rows > num_split_rows:
            rows_per_tile = prefill_tile["BLOCK_Q"] // (shape.heads // shape.kv_heads)
            grid = (shape.kv_heads, cdiv(num_rows, rows_per_tile))
            self._launch(
                attention.attend_prefill, grid, sinks=parameters.sinks, out=out, **common_arguments, **prefill_tile
            )

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        state: RecurrentState,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        shape = tiles.DeltaShape(*state.shape, state.inputs.shape[-1], state.rows.shape[-1])
        num_rows, stride = qkv.shape
        block_k = next_power_of_2(shape.key_size)
        block_v = next_power_of_2(shape.value_size)
        rows = qkv.new_empty(num_rows, shape.width)
        common_arguments = {
            "rows": rows,
            "positions": metadata.positions,
            "table_starts": metadata.table_starts,
            "tables": metadata.tables,
            "SHAPE": shape,
        }

        heads_per_program = 8
        self._launch(
            delta.prepare_rows,
            (num_rows, cdiv(2 * shape.key_heads + shape.heads, heads_per_program)),
            qkv=qkv,
            gates=gates,
            taps=weights.taps,
            rates=weights.rates,
            biases=weights.biases,
            inputs=state.inputs,
            offsets=metadata.offsets,
            stride=stride,
            BLOCK_H=heads_per_program,
            BLOCK_D=max(block_k, block_v),
            **common_arguments,
        )
        self._launch(
            delta.recur,
            (cdiv(shape.value_size, self._delta_columns), shape.heads, min(num_rows, _DELTA_SEQUENCES)),
            matrices=state.matrices,
            recent=state.rows,
            settled=state.settled,
            offsets=metadata.offsets,
            out=out,
            count=num_rows,
            scale=shape.key_size**-0.5,
            BLOCK_K=block_k,
            BLOCK_V=self._delta_columns,
            num_warps=1,
            **common_arguments,
        )
        self._launch(
            delta.keep_rows,
            _by_columns(rows),
            qkv=qkv,
            inputs=state.inputs,
            recent=state.rows,
            settled=state.settled,
            stride=stride,
            BLOCK=_COLUMNS,
            **common_arguments,
        )

    # Sampling

    def sample_into(self, logits: Tensor, metadata: Tensor, out: Tensor) -> None:
        num_rows, width = logits.shape
        candidates = self._list_candidates(logits, metadata)
        self._select_floor(candidates.listed, None, metadata, candidates)
        self._over_slices(sampling.perturb, logits, metadata, candidates.limits, candidates.totals, width, 0)
        self._launch(sampling.choose, (num_rows,), candidates.totals, out, ranks=1, num_warps=1)

    def sample_shards(
        self, logits: Tensor, first_token: int, metadata: Tensor, gather: Callable[[Tensor], Tensor], out: Tensor
    ) -> None:
        num_rows, width = logits.shape
        candidates = self._list_candidates(logits, metadata)

        # The ranks exchange their shortlists, from which each rank finds the same floor.
        shortlist = logits.new_empty(2, num_rows, self.max_shard_top_k)
        self._launch(
            sampling.shortlist,
            (num_rows,),
            candidates.listed,
            metadata,
            candidates.limits,
            candidates.totals,
            shortlist,
            width,
            SIZE=self.max_shard_top_k,
            BLOCK=_SELECTION_BLOCK,
            num_warps=8,
        )
        shortlists = gather(shortlist)  # [ranks, 2, rows, size]
        listed, copies = shortlists.permute(1, 2, 0, 3).contiguous().flatten(2)
        self._select_floor(listed, copies, metadata, candidates)

        # Each rank finds its best token, and the best of those wins.
        self._over_slices(sampling.perturb, logits, metadata, candidates.limits, candidates.totals, width, first_token)
        all_totals = gather(candidates.totals)
        self._launch(sampling.choose, (num_rows,), all_totals, out, ranks=len(all_totals), num_warps=1)

    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        num_rows, width = logits.shape
        num_slices = cdiv(width, self.slice_width)
        slices = logits.new_empty(num_rows, num_slices, 3)
        self._over_slices(sampling.summarise_slices, logits, slices, width)

        block = next_power_of_2(num_slices)
        self._launch(sampling.summarise, (num_rows,), slices, out, num_slices, BLOCK=block, num_warps=1)

    def accept_into(self, sampled: Tensor, tokens: Tensor, parents: Tensor, out: Tensor) -> None:
        block = 128
        self._launch(rowwise.accept, (cdiv(len(out), block),), sampled, tokens, parents, out, len(out), BLOCK=block)

    # Helpers

    def _matmul_tile(self, weight: Weight, dtype: torch.dtype, num_rows: int) -> dict[str, Any]:
        if self._one_tile:
            num_rows = 1
        return tiles.matmul_tiles(weight, dtype, num_rows, self.has_wgmma)

    def _operand(self, weight: Weight, x: Tensor) -> Tensor:
        """Return x as the matmul with this weight reads it."""
        return self._arrange_inputs(x, weight.order, self.operand_dtype(weight))

    def _arrange_inputs(self, x: Tensor, order: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return x in this type, with its columns in this order."""
        if order is None and x.dtype == dtype:
            return x
        num_rows, num_inputs = x.shape
        width = num_inputs if order is None else len(order)
        out = x.new_empty(num_rows, width, dtype=dtype)
        self._launch(matmul.arrange_inputs, _by_columns(out), x, order, out, num_inputs, width, BLOCK=_COLUMNS)
        return out

    def _add_partials(self, partials: Tensor, row_scales: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
        num_rows, num_outputs = out.shape
        sizes = (num_rows, num_outputs, len(partials))
        self._launch(matmul.add_partials, _by_columns(out), partials, row_scales, bias, out, *sizes, BLOCK_N=_COLUMNS)

    def _list_candidates(self, logits: Tensor, metadata: Tensor) -> _Candidates:
        num_rows, width = logits.shape
        num_peaks = cdiv(width, self.slice_width) * self.slice_width // sampling.BUCKET.value
        peaks = logits.new_empty(num_rows, num_peaks)
        limits = logits.new_empty(num_rows, sampling.LIMITS.value)
        totals = metadata.new_empty(num_rows, sampling.TOTALS.value)
        listed = torch.empty_like(logits)

        self._over_slices(sampling.find_peaks, logits, metadata, peaks, width)
        tensors = (peaks, metadata, limits, totals)
        self._launch(sampling.bound_floor, (num_rows,), *tensors, num_peaks, BLOCK=_SELECTION_BLOCK, num_warps=8)
        self._over_slices(sampling.collect, logits, metadata, limits, totals, listed, width)
        return _Candidates(limits, totals, listed)

    def _select_floor(self, listed: Tensor, copies: Tensor | None, metadata: Tensor, candidates: _Candidates) -> None:
        num_rows, width = listed.shape
        tensors = (listed, copies, metadata, candidates.limits, candidates.totals)
        self._launch(sampling.select_floor, (num_rows,), *tensors, width, BLOCK=_SELECTION_BLOCK, num_warps=8)

    def _over_slices(self, kernel: Any, logits: Tensor, *arguments: Any) -> None:
        """Launch a kernel with a program for each slice of each row of logits."""
        grid = (len(logits), cdiv(logits.shape[1], self.slice_width))
        self._launch(kernel, grid, logits, *arguments, BLOCK=self.slice_width, num_warps=8)

    def _launch(self, kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
        # The compiler may fuse a multiply and an add in one variant of a kernel and not in another, so fusion is off.
        kernel[grid](*arguments, enable_fp_fusion=False, **options)


def _graph_rows(max_rows: int) -> tuple[int, ...]:
    """Return the numbers of rows that have a graph. The last is `max_rows`, rounded up to a multiple of 16."""
    sizes = [*_SMALL_GRAPH_ROWS, *range(128, 512, 64), *range(512, 2560, 128), *range(2560, max_rows, 512)]
    smaller_sizes = [size for size in sizes if size < max_rows]
    return (*smaller_sizes, cdiv(max_rows, 16) * 16)


def _stored(weight: Weight) -> _StoredWeight:
    if weight.group_size:
        return _StoredWeight(weight.data, group_scales=weight.scales, row_scales=None)
    return _StoredWeight(weight.data, group_scales=None, row_scales=weight.scales)


def _by_columns(out: Tensor) -> tuple[int, int]:
    """Return the grid of an elementwise kernel."""
    return len(out), cdiv(out.shape[1], _COLUMNS)
