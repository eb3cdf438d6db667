"""Makes the small random inputs on which a back end is compared with the reference kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.interface import AttentionMetadata, Kernels, Matrix
from rayspec.kernels.kv_cache import KVCache
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.quantized import BITS, FP4_GROUP, Quantized
from rayspec.kernels.reference_attention import write_slots
from rayspec.kernels.weight import Weight
from rayspec.kernels.weight_types import BLOCK_TYPES, GROUP_SIZE, MXFP4, WeightType
from rayspec.protocol import BLOCK_SIZE, blocks_for

# The rows of the attention trials are a prefill, then a tree, and then one decoding row.
PREFILL_ROWS = 35
# These are the tree's masks. The parents of the rows after the root are the rows 0, 0, 1, 2 and 4.
_TREE = (0, 0, 0b1, 0b1, 0b101, 0b1010)
# These rows lead from the tree's root to its last node.
TREE_PATH = [PREFILL_ROWS + row for row in (0, 2, 4, 5)]


@dataclass(slots=True, frozen=True)
class Trial:
    """The types and shapes to try. The defaults fill no tile evenly."""

    dtype: torch.dtype
    storages: tuple[str, ...] = ("plain", "drafter", "int4", "int4 reordered", "fp4", "fp8", "int8")
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 24
    context: int = 300
    quantized_kv: torch.dtype | None = None  # Without this, the KV cache holds floats.
    experts: bool = True
    recurrent: tuple[int, int, int, int] | None = (2, 4, 12, 40)  # These are the fields of `RecurrentShape`.

    @property
    def kv_dtype(self) -> torch.dtype:
        if self.quantized_kv is not None:
            return self.quantized_kv
        return torch.float32 if self.dtype == torch.float32 else torch.float16


class TrialInputs:
    """Makes random inputs that are the same for every back end."""

    def __init__(self, kernels: Kernels, trial: Trial) -> None:
        self.kernels = kernels
        self.trial = trial
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.kernels.device)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator).to(self.kernels.device)

    def blank(self, *shape: int) -> Tensor:
        return torch.full(shape, math.nan, device=self.kernels.device)

    def qkv(self, rows: int) -> Tensor:
        trial = self.trial
        return self.normal(rows, (trial.heads + 2 * trial.kv_heads) * trial.head_size)

    def weight(self, storage: str, outputs: int, inputs: int) -> Weight:
        """Make a weight with a bias. The storage "drafter" is a dense matrix that the back end quantises itself."""
        matrix: Matrix
        if storage in ("plain", "drafter"):
            matrix = (self.normal(outputs, inputs) / inputs**0.5).to(self.trial.dtype)
        elif storage in BLOCK_TYPES:
            matrix = self.block_matrix(BLOCK_TYPES[storage], outputs, inputs)
        elif storage.startswith("int4"):
            matrix = self._int4_matrix(outputs, inputs, is_reordered=storage != "int4")
        else:
            matrix = self._scaled_matrix(storage, outputs, inputs)
        return self.kernels.weight(matrix, bias=self.normal(outputs), int8=storage == "drafter")

    def block_matrix(self, weight_type: WeightType, outputs: int, inputs: int) -> BlockMatrix:
        """Make a matrix of a block type. If the inputs fill no whole blocks, they begin within the first block."""
        block_size = weight_type.ggml_block_size
        num_blocks = math.ceil(inputs / block_size)
        num_columns = num_blocks * block_size
        num_groups = num_columns // GROUP_SIZE
        order = None
        if num_columns > inputs:
            order = torch.arange(inputs - num_columns, inputs, dtype=torch.int32).clamp_min(-1)

        group_scales = None
        group_minimums = None
        typical_scale = 1 / weight_type.max_code / inputs**0.5
        if weight_type.scales_per_group:
            group_scales = (self.below(128, outputs, num_groups * weight_type.scales_per_group) - 64).char()
            typical_scale /= 16
        if weight_type.scales_per_group and weight_type.has_minimums:
            group_minimums = self.below(64, outputs, num_groups).char()

        scales = (self.normal(outputs, num_blocks) * typical_scale).half()
        offsets = None
        if weight_type.has_minimums:
            offsets = (self.normal(outputs, num_blocks) * 8 * typical_scale).half()
        elif weight_type.has_zero_points:
            offsets = self.below(16, outputs, num_blocks).byte()
        if weight_type is MXFP4:
            scales = (self.below(4, outputs, num_blocks) + 118).byte()  # These scales are biased exponents.

        return BlockMatrix(
            weight_type=weight_type,
            inputs=inputs,
            dtype=self.trial.dtype,
            codes=self.below(2**weight_type.bits, outputs, num_columns).byte(),
            scales=scales,
            offsets=offsets,
            group_scales=group_scales,
            group_minimums=group_minimums,
            order=order,
        )

    def paged(self) -> tuple[Tensor, KVCache, AttentionMetadata]:
        """Make the inputs of attention: two chains and a tree in shuffled blocks, with NaN in the unwritten slots."""
        trial = self.trial
        device = self.kernels.device

        # Each sequence has a first position and a number of rows.
        sequences = [(0, PREFILL_ROWS), (trial.context - len(_TREE), len(_TREE)), (trial.context // 2, 1)]
        table_length = blocks_for(max(trial.context, PREFILL_ROWS))
        tables = torch.randperm(len(sequences) * table_length, generator=self.generator)
        cache = self.kernels.kv_cache(1, len(tables), trial.kv_heads, trial.head_size, trial.kv_dtype).layer(0)
        for tensor in cache.tensors().values():
            tensor.fill_(math.nan if tensor.is_floating_point() else 99)

        rows = []
        for number, (start, num_rows) in enumerate(sequences):
            table_start = number * table_length
            rows += [(start + offset, table_start, offset) for offset in range(num_rows)]

            earlier = torch.arange(start)
            blocks = tables[table_start + earlier // BLOCK_SIZE].to(device)
            slots = (earlier % BLOCK_SIZE).to(device)
            keys, values = self.normal(2, start, trial.kv_heads, trial.head_size)
            write_slots(cache, blocks, slots, keys, values)

        positions, table_starts, offsets = (column.int().to(device) for column in torch.tensor(rows).T)
        tree_masks = torch.tensor([0] * PREFILL_ROWS + [*_TREE, 0], dtype=torch.int32, device=device)
        positions[PREFILL_ROWS:-1] -= torch.tensor([mask.bit_count() for mask in _TREE], device=device)
        metadata = AttentionMetadata(positions, tree_masks, table_starts, offsets, tables.int().to(device))
        return self.qkv(len(rows)), cache, metadata

    def _int4_matrix(self, outputs: int, inputs: int, is_reordered: bool) -> Quantized:
        """Make a matrix with zero points. If it is reordered, its groups are shuffled, and some are not full."""
        columns = torch.arange(inputs)
        if is_reordered:
            columns = torch.randperm(inputs, generator=self.generator)[: inputs - 5]
        scales = (self.normal(outputs, inputs // 128) / 6 / inputs**0.5).to(self.trial.dtype)
        values = self.below(16, outputs, len(columns)).byte()
        zeros = self.below(16, *scales.shape).byte()
        return Quantized(values, scales, zeros, columns // 128)

    def _scaled_matrix(self, quant_type: str, outputs: int, inputs: int) -> Quantized:
        """Make a matrix without zero points, whose last block is not full."""
        group_size = FP4_GROUP if quant_type == "fp4" else 128
        width = inputs - 32
        values = self.below(2 ** BITS[quant_type], outputs, width)
        if quant_type == "fp8":
            values[values & 127 == 127] = 1  # These codes would be NaN.

        scales = self.normal(outputs, inputs // group_size) / 99 / inputs**0.5
        if quant_type == "fp4":
            scales = (self.below(4, *scales.shape) + 118).byte()  # These scales are biased exponents.
        groups = torch.arange(width) // group_size
        return Quantized(values.byte(), scales, None, groups, quant_type, self.trial.dtype)


def random_terms(inputs: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device) -> LowRank:
    """Make the adapters 1 and 3, with ranks that fill no tile evenly. Adapter 3 leaves the second part alone."""
    terms = LowRank(inputs, widths, dtype, device)
    generator = torch.Generator().manual_seed(0)

    def factor(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=generator) / rows**0.5

    for adapter, rank, skipped_part in (1, 5, None), (3, 40, 1):
        parts = [part for part in range(len(widths)) if part != skipped_part]
        terms.put(adapter, {part: (factor(inputs, rank), factor(rank, widths[part])) for part in parts})
    return terms
