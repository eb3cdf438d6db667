"""The signature of every operation, and the records that the operations take.

An operation writes its results to `out`. Activations are float32, except around a matmul: see `Kernels.operand_dtype`.
"""

import dataclasses
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rayspec.kernels.activation import Activation
from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.conversions import from_blocks, has_block_type, to_blocks
from rayspec.kernels.kv_cache import KVCache
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.quantized import Quantized, words_of
from rayspec.kernels.stream import stream_of
from rayspec.kernels.weight import ArrangedGroups, Weight
from rayspec.kernels.weight_types import BFLOAT16, BFLOAT16_A16, CHANNEL_INT8, FLOAT_TYPES, WeightType
from rayspec.protocol import BLOCK_SIZE, RECENT_ROWS, padded_value_width, reached_rows

# The kernels read a `SamplingMetadata` as four doubles and an unsigned 64-bit integer.
PACKED_SAMPLING_METADATA = struct.Struct("ddddQ")
SAMPLING_METADATA_FIELDS = 5

# In a weight of stacked experts, each expert's rows start at a multiple of this number.
EXPERT_ALIGNMENT = 32

Matrix = Tensor | Quantized | BlockMatrix


class RecurrentShape(NamedTuple):
    """The heads of one delta-rule layer."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int


@dataclass(slots=True, frozen=True)
class RecurrentState:
    """One delta-rule layer's state slots. A state of several layers has the layer as its first dimension.

    Each sequence has a state slot. The slot holds the matrices as they were after the first `settled` positions. It
    also holds the rows of the latest positions, each at its position modulo RECENT_ROWS. A pass first replays the rows
    from `settled` up to its own first position. So a pass can start at any of those positions, which is how rejected
    draft tokens are rolled back.
    """

    matrices: Tensor  # [slots, value heads, key size, value size]
    inputs: Tensor  # [slots, RECENT_ROWS, channels]: the queries, keys and values before the convolution.
    rows: Tensor  # [slots, RECENT_ROWS, channels + 2 * value heads]: the convolved channels, step sizes and decays.
    settled: Tensor  # int32 [slots, 1]

    def tensors(self) -> list[Tensor]:
        return [self.matrices, self.inputs, self.rows, self.settled]

    def layer(self, index: int) -> "RecurrentState":
        return RecurrentState(self.matrices[index], self.inputs[index], self.rows[index], self.settled[index])

    @property
    def shape(self) -> RecurrentShape:
        _, num_value_heads, key_size, value_size = self.matrices.shape
        query_and_key_channels = self.inputs.shape[-1] - num_value_heads * value_size
        num_key_heads = query_and_key_channels // (2 * key_size)
        return RecurrentShape(num_key_heads, num_value_heads, key_size, value_size)


@dataclass(slots=True, frozen=True)
class DeltaWeights:
    """The small weights of a delta-rule layer. A head's decay is exp(rate * softplus(the decay's input + bias))."""

    taps: Tensor  # [CONVOLUTION_WIDTH, channels]: the convolution's weights, oldest position first.
    rates: Tensor  # [value heads]
    biases: Tensor  # [value heads]


@dataclass(slots=True, frozen=True)
class AttentionMetadata:
    """Where each row of a pass is in the cache. All the tensors are int32.

    A sequence's rows are adjacent, and have consecutive slots in its blocks. In a chain, a row's slot is its position.
    A node of a tree also has nodes of other branches before it, which its tree mask hides. So its slot is later than
    its position, by the number of those nodes. For a root at position 7 with the children A and B, and C under A:

        row        root  A  B    C
        slot       7     8  9    10
        position   7     8  8    9
        tree mask  0     0  0b1  0b1
    """

    positions: Tensor  # [rows]. A position of -1 marks padding, which is given only to a back end that pads.
    tree_masks: Tensor  # [rows]. Bit i is set if the row does not see the slot that is i + 1 before its own.
    table_starts: Tensor  # [rows]. This is where the row's block table starts in `tables`.
    offsets: Tensor  # [rows]. This is the row's index among the rows of its sequence.
    tables: Tensor  # These are the sequences' block tables, end to end.


@dataclass(slots=True, frozen=True)
class AttentionParameters:
    """What a layer's rows attend to, and how they score it."""

    window: int = 1 << 30  # A row attends to this many positions, up to and including its own.
    lowest: int = 0  # No row attends to a position below this one.
    scale: float = 0.0  # This multiplies the scores. Zero stands for 1 / sqrt(head size).
    cap: float = 0.0  # If this is not zero, a score becomes cap * tanh(score / cap).
    sinks: Tensor | None = None  # [heads]. A sink is the score of one more position, whose value is zero.


@dataclass(slots=True)
class SamplingMetadata:
    """How to sample one row's token. Top-k, top-p and min-p apply in that order, and each of them keeps ties."""

    temperature: float
    top_k: int
    top_p: float
    log_min_p: float
    key: int  # This comes from `noise.noise_key`.


class Kernels(ABC):
    """A back end: it allocates memory, arranges weights and runs every operation on one device."""

    name: str
    # A row's bits do not depend on the other rows of its batch.
    invariant = True
    # Calls return before they have run, so reading a result stalls the device.
    asynchronous = False
    # Passes are padded to these numbers of rows, and each number has a graph. No pass may be larger than the last.
    graph_rows: tuple[int, ...] = ()
    # While this is false, no graph is captured or replayed.
    captures = True
    # A pass that contains a tree has at most this many rows.
    max_tree_rows = 1 << 30
    # This is the highest top-k that `sample_shards` takes. It is zero if the back end has no such operation.
    max_shard_top_k = 0
    # Without this, a matrix of a block type is converted to a grouped type, which `embed` cannot read.
    has_block_types = False

    def __init__(self, device: torch.device, activations: str = "float32") -> None:
        """`activations` is "float32", or the type to which activations are rounded as they multiply certain weights.

        "bfloat16" applies to bfloat16 weights, and "int8" to integer weights. Other weights multiply float32.
        """
        self.device = device
        self.stream = stream_of(device)
        self.activations = activations
        self.seconds = 0.0  # This is the time spent inside the kernels, if the back end can tell.

    # Memory

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a zeroed tensor that will live long, such as a weight or a KV cache."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def paged_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate keys or values, whose first two dimensions are the layer and the block."""
        return self.zeros(shape, dtype)

    def kv_cache(self, layers: int, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVCache:
        keys = self.paged_zeros((layers, blocks, kv_heads, head_size, BLOCK_SIZE), dtype)
        values = self.paged_zeros((layers, blocks, kv_heads, BLOCK_SIZE, padded_value_width(head_size)), dtype)
        if dtype.is_floating_point:
            return KVCache(keys, values)

        scales_shape = (layers, blocks, kv_heads, BLOCK_SIZE)
        return KVCache(keys, values, self.zeros(scales_shape, torch.float32), self.zeros(scales_shape, torch.float32))

    def recurrent_state(
        self, layers: int, pages: int, key_heads: int, heads: int, key_size: int, value_size: int
    ) -> RecurrentState:
        """Allocate `pages` state slots for each layer. `heads` is the number of value heads."""
        channels = 2 * key_heads * key_size + heads * value_size
        matrices = self.zeros((layers, pages, heads, key_size, value_size), torch.float32)
        inputs = self.zeros((layers, pages, RECENT_ROWS, channels), torch.float32)
        rows = self.zeros((layers, pages, RECENT_ROWS, channels + 2 * heads), torch.float32)

        # Align each layer's part to 16 bytes, since Triton compiles another variant for an unaligned tensor.
        padding = -pages % 4
        settled = self.zeros((layers, pages + padding, 1), torch.int32)[:, :pages]
        return RecurrentState(matrices, inputs, rows, settled)

    # Weights

    def weight(self, matrix: Matrix, bias: Tensor | None = None, *, int8: bool = False) -> Weight:
        """Choose a matrix's weight type, and copy the matrix to the device.

        With `int8`, a matrix that is not yet quantised is rounded to 8 bits. Only drafters ask for that.
        """
        if isinstance(matrix, Quantized) and self.activations == "int8" and has_block_type(matrix):
            matrix = to_blocks(matrix)
        elif isinstance(matrix, BlockMatrix) and not self.has_block_types:
            matrix = from_blocks(matrix)

        if isinstance(matrix, BlockMatrix):
            weight = self._block_weight(matrix)
        elif isinstance(matrix, Quantized):
            weight = self._grouped_weight(matrix)
        elif int8:
            weight = self._channel_int8_weight(matrix)
        else:
            weight = self._float_weight(matrix)

        if bias is None:
            return weight
        return dataclasses.replace(weight, bias=bias.to(self.device, torch.float32, copy=True))

    def _float_weight(self, matrix: Tensor) -> Weight:
        weight_type = FLOAT_TYPES[matrix.dtype]
        if weight_type is BFLOAT16 and self.activations == "bfloat16":
            weight_type = BFLOAT16_A16
        return self.arrange(matrix, weight_type)

    def _channel_int8_weight(self, matrix: Tensor) -> Weight:
        scales = matrix.abs().amax(1).float().clamp_min(1e-30) / 127
        codes = (matrix / scales[:, None]).round_().to(torch.int8)
        weight = self.arrange(codes, CHANNEL_INT8)
        return dataclasses.replace(weight, scales=scales.to(self.device))

    def _grouped_weight(self, matrix: Quantized) -> Weight:
        regrouped = matrix.regrouped()
        arranged = self.arrange_quantized(regrouped.matrix)

        order = regrouped.order
        if order is not None:
            order = order.to(self.device)

        outputs, inputs = matrix.shape
        return Weight(
            weight_type=matrix.weight_type,
            data=arranged.data,
            outputs=outputs,
            inputs=inputs,
            scales=arranged.scales,
            zeros=arranged.zeros,
            group_size=regrouped.group_size,
            order=order,
            dtype=matrix.dtype or matrix.scales.dtype,
        )

    def _block_weight(self, matrix: BlockMatrix) -> Weight:
        order = matrix.order
        if order is not None:
            order = order.to(self.device)

        outputs, inputs = matrix.shape
        weight = Weight(
            weight_type=matrix.weight_type,
            data=matrix.codes,
            outputs=outputs,
            inputs=inputs,
            group_size=matrix.block_size,
            order=order,
            int8_activations=self.activations == "int8",
            scale_dtype=matrix.scales.dtype,
        )
        return self.arrange_blocks(matrix, weight)

    def arrange_blocks(self, matrix: BlockMatrix, weight: Weight) -> Weight:
        """Copy a matrix of a block type to the device, and return `weight`, which describes it, with that copy."""
        raise NotImplementedError

    @abstractmethod
    def arrange(self, matrix: Tensor, weight_type: WeightType) -> Weight:
        """Copy a matrix without groups to the device, in the layout that `linear` and `embed` read.

        The back end may give the weight another type, as long as the results stay the same.
        """

    def arrange_quantized(self, matrix: Quantized) -> ArrangedGroups:
        """Copy a matrix with equal groups to the device.

        This is the reference kernels' layout. The codes stay in rows, with 4-bit codes packed into int32 words. The
        scales and the zero points are [groups, outputs].
        """
        codes = matrix.values
        if matrix.weight_type.bits == 4:
            codes = words_of(codes)
        data = codes.to(self.device, copy=True, memory_format=torch.contiguous_format)
        scales = matrix.scales.T.to(self.device, copy=True, memory_format=torch.contiguous_format)

        zeros = None
        if matrix.zeros is not None:
            zeros = matrix.zeros.T.contiguous().to(self.device)
        return ArrangedGroups(data=data, scales=scales, zeros=zeros)

    def as_reference(self, weight: Weight) -> Weight:
        """Return the same matrix in the reference kernels' layout. The C back end cannot do this."""
        return weight

    def operand_dtype(self, weight: Weight) -> torch.dtype:
        """Return the dtype for activations that multiply this weight. Kernels take it wherever they take float32."""
        return torch.float32

    # Recording

    def padded(self, rows: int) -> int:
        """Return the number of rows to which a pass is padded, so that the pass can reuse a recording."""
        for size in self.graph_rows:
            if size >= rows:
                return size
        return rows

    def record(self, steps: Callable[[], None], rows: int) -> Callable[[], None]:
        """Return a function that repeats `steps` quickly, for example as a CUDA graph.

        `steps` may do nothing but call kernels on fixed tensors. Recording may run `steps`.
        """
        return steps

    def replayed(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """Return `function`, or an equivalent that replays a graph of it.

        All the tensors that `function` takes and returns have the same number of rows. The function must accept further
        rows of zeros.
        """
        return function

    # Matrix products

    @abstractmethod
    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        """Look up row `token - first_token` of the weight for each token. A token without such a row gets zeros."""

    @abstractmethod
    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        """Compute x @ weight.T + bias."""

    @abstractmethod
    def add_low_rank(self, terms: LowRank, x: Tensor, adapters: Tensor, out: Tensor) -> None:
        """Add x @ down @ up to each part of `out`, with the factors of each row's adapter.

        `adapters` is int32 [rows]. A row of adapter 0 keeps its bits.
        """

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        """Add up the matrices of `parts` [parts, rows, width] in order, in float32."""
        total = parts[0].float()
        for part in parts[1:]:
            total = total + part
        out.copy_(total)

    # Mixture of experts

    @abstractmethod
    def route(self, logits: Tensor, normalise: bool, scales: Tensor | None, chosen: Tensor, shares: Tensor) -> None:
        """Write each row's best experts to `chosen` [rows, top-k], best first, and their routing weights to `shares`.

        A routing weight is the expert's softmax probability. With `normalise`, a row's weights sum to one. Each weight
        is then multiplied by its expert's entry in `scales`.
        """

    @abstractmethod
    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        """Multiply by the expert that each entry of `chosen` [rows, top-k] names. Each entry gives one row of `out`.

        `x` has either one row for each row of `chosen`, or one row for each entry.
        """

    @abstractmethod
    def mix(self, parts: Tensor, shares: Tensor, shared: Tensor | None, gates: Tensor | None, out: Tensor) -> None:
        """Sum each row's expert outputs, which are in `parts`, times their routing weights.

        If there is a shared expert, its output `shared` is added, times the sigmoid of `gates` [rows, 1].
        """

    # Operations on each row

    def copy(self, source: Tensor, out: Tensor) -> None:
        """Copy `source` to `out`, which may be some adjacent columns of a wider matrix."""
        out.copy_(source)

    @abstractmethod
    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        """Add `update` to `residual` in place. If there is a `weight`, also write the RMS norm of the sum to `out`.

        Except on the C kernels, `update` may be the ranks' parts [ranks, rows, width], as `add_parts` takes them.
        """

    @abstractmethod
    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        """Apply the RMS norm in place to each row's leading heads. `weights` [heads, head_size] says how many."""

    @abstractmethod
    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        """Apply a gated activation. `gate` and `up` may be some adjacent columns of wider matrices."""

    @abstractmethod
    def rescale(self, factor: float, cap: float, x: Tensor) -> None:
        """Multiply by `factor` in place. If `cap` is not zero, each product then becomes cap * tanh(product / cap)."""

    # Attention and recurrence

    @abstractmethod
    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
        """Rotate the queries and the keys in place, and write the keys and the values to the cache.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_size]. `rotations` is [positions, rotary_dim], with a position's
        cosines and then its sines. Only the first rotary_dim dimensions of each head are rotated. For a quantised
        cache, every head of `qkv` is also left with its Hadamard transform.
        """

    @abstractmethod
    def attention(
        self, qkv: Tensor, cache: KVCache, metadata: AttentionMetadata, parameters: AttentionParameters, out: Tensor
    ) -> None:
        """Let each row's queries attend to the cache, up to and including the row's slot, except the hidden slots."""

    def move_slots(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        """Copy keys and values between the slots of a cache of several layers. No source is an earlier destination."""
        for name, tensor in cache.tensors().items():
            # Index each tensor by the block and then by the offset in the block.
            offset_dimension = 4 if name == "keys" else 3
            by_slot = tensor.movedim((1, offset_dimension), (0, 1))
            moved = by_slot[sources // BLOCK_SIZE, sources % BLOCK_SIZE]
            by_slot[destinations // BLOCK_SIZE, destinations % BLOCK_SIZE] = moved

    @abstractmethod
    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        state: RecurrentState,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        """Run the gated delta rule (arXiv 2412.06464), one position at a time, after a causal convolution of `qkv`.

        `qkv` may have further columns. `gates` [rows, 2 * value heads] has the inputs of the step sizes, and then the
        inputs of the decays. The rows must be chains, not trees.

        In `metadata`, a sequence's table has three entries: its state slot, the position at which to settle its state,
        and the position after its last row. A later pass cannot start before the settled position, and the last entry
        can be at most MAX_UNSETTLED beyond the settled position.
        """

    # Sampling

    def pack_sampling_metadata(self, metadata: Sequence[SamplingMetadata]) -> Tensor:
        """Pack each row's sampling metadata into the int64 tensor [rows, 5] that `sample_into` takes."""
        pack = PACKED_SAMPLING_METADATA.pack
        packed = b"".join(pack(row.temperature, row.top_k, row.top_p, row.log_min_p, row.key) for row in metadata)
        fields = torch.frombuffer(bytearray(packed), dtype=torch.int64)
        return self.stream.upload(fields.view(-1, SAMPLING_METADATA_FIELDS))

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[int]:
        """Sample each row's token, as `sample_into` does, and wait for the result."""
        token_ids = torch.empty(len(metadata), dtype=torch.int64, device=self.device)
        self.sample_into(logits, self.pack_sampling_metadata(metadata), token_ids)
        return token_ids.tolist()

    @abstractmethod
    def sample_into(self, logits: Tensor, metadata: Tensor, out: Tensor) -> None:
        """Sample each row's token, or write -1 if no score is finite. The noisy scores are left in `logits`."""

    def sample_shards(
        self, logits: Tensor, first_token: int, metadata: Tensor, gather: Callable[[Tensor], Tensor], out: Tensor
    ) -> None:
        """Sample as `sample_into` would from whole rows, on a rank that has only the columns from `first_token` on.

        `gather` stacks every rank's tensor. A row with top-p must also have a top-k, of at most `max_shard_top_k`.
        """
        raise NotImplementedError

    @abstractmethod
    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        """Write the peak, the log total and the entropy of each row's softmax to `out` [rows, 3].

        A token's logprob is then (logit - peak) - log total.
        """

    def likeliest(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each row's `count` best tokens and their probabilities. A token whose score is not finite is -1."""
        best = scores.topk(count)
        logprobs = best.values - scores.logsumexp(1, keepdim=True)
        probabilities = logprobs.exp().nan_to_num(0)
        token_ids = torch.where(best.values.isfinite(), best.indices, -1)
        return token_ids, probabilities

    def accept_into(self, sampled: Tensor, tokens: Tensor, parents: Tensor, out: Tensor) -> None:
        """Write whether verification reaches each row of a draft, as `reached_rows` defines it."""
        is_reached = reached_rows(sampled.cpu().numpy(), tokens.cpu().numpy(), parents.cpu().numpy())
        out.copy_(torch.from_numpy(is_reached))
