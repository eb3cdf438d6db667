"""The signature of every operation. Results go to `out`.

Activations are held in float32, except those around a matmul: see `Kernels.operand_dtype`.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.activation import Activation
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.quantized import BITS, Quantized, words_of
from rayspec.kernels.stream import stream_of
from rayspec.protocol import BLOCK_SIZE, RECENT_ROWS, padded_value_width, reached_rows

DRAW = struct.Struct("ddddQ")
EXPERT_ALIGNMENT = 32  # each expert's rows in a stacked weight start at a multiple of this


@dataclass(slots=True, frozen=True)
class Weight:
    """A matrix [outputs, inputs], arranged as its back end likes it."""

    data: Tensor
    scales: Tensor | None  # [outputs] for a drafter's int8; if it has a `quant_type`, one for each group of each output
    bias: Tensor | None  # [outputs]
    outputs: int
    inputs: int
    zeros: Tensor | None = None  # from here to `dtype`, see `Quantized`
    group_size: int = 0
    order: Tensor | None = None  # the input that each stored column multiplies, or -1; see `Quantized.regrouped`
    quant_type: str = ""
    dtype: torch.dtype | None = None
    rounds: bool = False  # the activations are rounded to bfloat16 before they multiply it
    packing: tuple[Tensor, Tensor] | None = None  # if it is held in 12 bits: its panels' headers, and its exceptions

    @property
    def width(self) -> int:
        """The number of stored columns, which includes a quantised weight's padding."""
        return self.inputs if self.order is None else len(self.order)


@dataclass(slots=True, frozen=True)
class KVCache:
    """One layer's cache, in float16 or float32. That of several layers has them as a first dimension."""

    keys: Tensor  # [blocks, kv_heads, head_size, BLOCK_SIZE]
    values: Tensor  # [blocks, kv_heads, BLOCK_SIZE, head_size padded]
    borrowed: bool = False  # an earlier layer writes it, so this one's qkv has only queries

    def layer(self, index: int) -> "KVCache":
        return KVCache(self.keys[index], self.values[index])

    def shape_for(self, qkv: Tensor) -> tuple[int, int, int, int, int]:
        """Return the numbers of heads and of KV heads, the head size plain and padded, and all the heads in a row."""
        _, kv_heads, head_size, _ = self.keys.shape
        in_row = qkv.shape[1] // head_size
        return in_row - 2 * kv_heads * (not self.borrowed), kv_heads, head_size, self.values.shape[-1], in_row


@dataclass(slots=True, frozen=True)
class RecurrentState:
    """One delta-rule layer's state, a page for each sequence. That of several layers has them as a first dimension.

    A page holds the state after its first `settled` positions, and the rows of the latest positions, each at its
    position modulo RECENT_ROWS. A pass replays those from `settled` up to its own first, so it can start at any.
    """

    matrices: Tensor  # [pages, value heads, key size, value size]
    inputs: Tensor  # [pages, RECENT_ROWS, channels]: queries, keys and values before the convolution
    rows: Tensor  # [pages, RECENT_ROWS, channels + 2 * value heads]: after it, then the step sizes and the decays
    settled: Tensor  # int32 [pages, 1]

    def tensors(self) -> list[Tensor]:
        return [self.matrices, self.inputs, self.rows, self.settled]

    def layer(self, index: int) -> "RecurrentState":
        return RecurrentState(*(each[index] for each in self.tensors()))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The numbers of key heads and of value heads, and their sizes."""
        _, heads, key_size, value_size = self.matrices.shape
        return (self.inputs.shape[-1] - heads * value_size) // (2 * key_size), heads, key_size, value_size


@dataclass(slots=True, frozen=True)
class DeltaWeights:
    taps: Tensor  # [4, channels]: the convolution, oldest position first
    rates: Tensor  # [value heads]: the logarithm of a decay is rate * softplus(its input + bias)
    biases: Tensor  # [value heads]


@dataclass(slots=True, frozen=True)
class AttentionMetadata:
    """Where each row sits. A sequence's rows are adjacent, and have consecutive slots in its blocks. All are int32.

    In a chain, a row's slot is its position. A node of a tree also has the nodes of other branches before it, which it
    skips. So its slot is later than its position by their number.
    """

    positions: Tensor  # [rows]; -1 is padding, which only a back end that pads is given
    tree_masks: Tensor  # [rows]; bit i is set if the row does not see the slot that is i + 1 before its own
    table_starts: Tensor  # [rows], where the row's block table starts in `tables`
    offsets: Tensor  # [rows], the row's place among those of its sequence
    tables: Tensor  # the block tables, end to end


@dataclass(slots=True, frozen=True)
class AttentionParameters:
    """What a row attends to, and how: the last `window` positions up to its own, and none below `lowest`."""

    window: int = 1 << 30
    lowest: int = 0
    scale: float = 0.0  # of the scores; zero stands for one over the root of the head size
    cap: float = 0.0  # if it is not zero, a score becomes cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads]: the score of one more position, whose value is zero


@dataclass(slots=True)
class SamplingMetadata:
    """How to sample one row's token. Top-k, top-p and min-p apply in that order and keep ties."""

    temperature: float
    top_k: int
    top_p: float
    log_min_p: float
    key: int  # see noise.noise_key


class Kernels(ABC):
    name: str
    invariant = True  # a row's bits do not depend on the other rows
    asynchronous = False  # calls return before they have run, so reading a result stalls the device
    graph_rows: tuple[int, ...] = ()  # the sizes to which passes are padded, each with a graph; none is larger
    captures = True  # while it is false, no graph is made or used
    max_tree_rows = 1 << 30  # of a pass that has a tree
    max_shard_top_k = 0  # the highest top-k that `sample_shards` takes; zero if the back end has no such operation

    def __init__(self, device: torch.device, activations: str = "float32") -> None:
        """With bfloat16 `activations`, they are rounded to that type wherever they multiply a bfloat16 weight."""
        self.device = device
        self.stream = stream_of(device)
        self.activations = activations
        self.seconds = 0.0  # spent inside the kernels, if the back end can tell

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a zeroed tensor that will live long, such as a weight or a KV cache."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def paged_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate keys or values, whose first dimensions are the layer and the block."""
        return self.zeros(shape, dtype)

    def weight(self, matrix: Tensor | Quantized, bias: Tensor | None = None, *, int8: bool = False) -> Weight:
        if bias is not None:
            bias = bias.to(self.device, torch.float32, copy=True)
        if isinstance(matrix, Quantized):
            regrouped, group_size, order = matrix.regrouped()
            data, group_scales, zeros = self.arrange_quantized(regrouped)
            order = None if order is None else order.to(self.device)
            (outputs, inputs), dtype = matrix.shape, matrix.dtype or matrix.scales.dtype
            return Weight(data, group_scales, bias, outputs, inputs, zeros, group_size, order, matrix.quant_type, dtype)
        if matrix.dtype == torch.bfloat16 and not int8:
            return self.arrange_bfloat16(matrix, bias, self.activations == "bfloat16")
        scales = None
        if int8:
            scales = matrix.abs().amax(1).float().clamp_min(1e-30) / 127
            matrix = (matrix / scales[:, None]).round_().to(torch.int8)
            scales = scales.to(self.device)
        return Weight(self.arrange(matrix), scales, bias, matrix.shape[0], matrix.shape[1])

    def arrange_bfloat16(self, matrix: Tensor, bias: Tensor | None, rounds: bool) -> Weight:
        """Copy a bfloat16 matrix to the device. See `Weight.rounds`."""
        return Weight(self.arrange(matrix), None, bias, matrix.shape[0], matrix.shape[1], rounds=rounds)

    def arrange_quantized(self, matrix: Quantized) -> tuple[Tensor, Tensor, Tensor | None]:
        """Copy a matrix with equal groups to the device: its codes, and its scales and zeros as [groups, outputs]."""
        parts = words_of(matrix.values) if BITS[matrix.quant_type] == 4 else matrix.values, matrix.scales.T
        data, scales = (part.to(self.device, copy=True, memory_format=torch.contiguous_format) for part in parts)
        return data, scales, None if matrix.zeros is None else matrix.zeros.T.contiguous().to(self.device)

    def as_reference(self, weight: Weight) -> Weight:
        """Return the same matrix, arranged for the reference kernels. The C back end cannot."""
        return weight

    def operand_dtype(self, weight: Weight) -> torch.dtype:
        """The type in which to hold what multiplies this weight. Kernels read and write it as they do float32."""
        return torch.float32

    def kv_cache(self, layers: int, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVCache:
        return KVCache(
            self.paged_zeros((layers, blocks, kv_heads, head_size, BLOCK_SIZE), dtype),
            self.paged_zeros((layers, blocks, kv_heads, BLOCK_SIZE, padded_value_width(head_size)), dtype),
        )

    def recurrent_state(
        self, layers: int, pages: int, key_heads: int, heads: int, key_size: int, value_size: int
    ) -> RecurrentState:
        channels = 2 * key_heads * key_size + heads * value_size
        shapes = (heads, key_size, value_size), (RECENT_ROWS, channels), (RECENT_ROWS, channels + 2 * heads)
        matrices, inputs, rows = (self.zeros((layers, pages, *shape), torch.float32) for shape in shapes)
        # Triton compiles anew for an unaligned tensor.
        return RecurrentState(
            matrices, inputs, rows, self.zeros((layers, pages + -pages % 4, 1), torch.int32)[:, :pages]
        )

    def padded(self, rows: int) -> int:
        """The number of rows to which a pass of `rows` rows is padded, so that it can reuse a recording."""
        return next((size for size in self.graph_rows if size >= rows), rows)

    def record(self, steps: Callable[[], None], rows: int) -> Callable[[], None]:
        """Return a function that repeats `steps` quickly, for example as a CUDA graph.

        `steps` may do nothing but call kernels on fixed tensors. Recording may run it.
        """
        return steps

    def replayed(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """Return `function`, or an equal one that replays a graph of it.

        It takes and returns tensors with one number of rows. It must put up with further rows of zeros.
        """
        return function

    def copy(self, source: Tensor, out: Tensor) -> None:
        """Copy `source` to `out`, which may be some adjacent columns of a wider matrix."""
        out.copy_(source)

    def move_slots(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        """Copy keys and values between slots of several layers' cache. No source may be an earlier destination."""
        for by_slot in cache.keys.permute(1, 4, 0, 2, 3), cache.values.permute(1, 3, 0, 2, 4):
            moved = by_slot[sources // BLOCK_SIZE, sources % BLOCK_SIZE]
            by_slot[destinations // BLOCK_SIZE, destinations % BLOCK_SIZE] = moved

    def draws(self, draws: Sequence[SamplingMetadata]) -> Tensor:
        """Pack draws into an int64 tensor [rows, 5], as `sample_into` takes them."""
        packed = b"".join(DRAW.pack(d.temperature, d.top_k, d.top_p, d.log_min_p, d.key) for d in draws)
        return self.stream.upload(torch.frombuffer(bytearray(packed), dtype=torch.int64).view(-1, 5))

    def sample(self, logits: Tensor, draws: Sequence[SamplingMetadata]) -> list[int]:
        tokens = torch.empty(len(draws), dtype=torch.int64, device=self.device)
        self.sample_into(logits, self.draws(draws), tokens)
        return tokens.tolist()

    def likeliest(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each row's `count` best tokens, or -1 once no score is finite, and their shares of its softmax."""
        best = scores.topk(count)
        shares = (best.values - scores.logsumexp(1, keepdim=True)).exp().nan_to_num(0)
        return torch.where(best.values.isfinite(), best.indices, -1), shares

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        """Add up matrices [parts, rows, width] in order, in float32."""
        out.copy_(sum(parts[1:], parts[0].float()))

    def accept_into(self, sampled: Tensor, tokens: Tensor, parents: Tensor, out: Tensor) -> None:
        """Compute `reached_rows`."""
        out.copy_(torch.from_numpy(reached_rows(*(each.cpu().numpy() for each in (sampled, tokens, parents)))))

    def sample_shards(
        self, logits: Tensor, first_token: int, draws: Tensor, gather: Callable[[Tensor], Tensor], out: Tensor
    ) -> None:
        """Do what `sample_into` would with the whole rows, on a rank that has their columns from `first_token` on.

        `gather` stacks every rank's tensor. A draw with top-p must have a top-k, of at most `max_shard_top_k`.
        """
        raise NotImplementedError

    @abstractmethod
    def arrange(self, matrix: Tensor) -> Tensor:
        """Copy a matrix to the device, in the layout that `linear` and `embed` read."""

    @abstractmethod
    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        """Look up row `token - first_token` of the weight for each token, or zeros if it has no such row."""

    @abstractmethod
    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        """Compute x @ weight.T + bias."""

    @abstractmethod
    def add_low_rank(self, terms: LowRank, x: Tensor, adapters: Tensor, out: Tensor) -> None:
        """Add x @ down @ up to each part of `out`, with the factors of each row's entry in `adapters`, which is int32.

        A row of adapter 0 keeps its bits.
        """

    @abstractmethod
    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        """Multiply by the expert that each entry of `chosen` [rows, choices] names, giving a row of `out` for each.

        x has a row for each row of `chosen`, or one for each entry.
        """

    @abstractmethod
    def route(self, logits: Tensor, normalise: bool, scales: Tensor | None, chosen: Tensor, shares: Tensor) -> None:
        """Choose each row's experts, best first, and their softmax shares.

        With `normalise`, those sum to one. Each is then multiplied by its expert's entry in `scales`.
        """

    @abstractmethod
    def mix(self, parts: Tensor, shares: Tensor, shared: Tensor | None, gates: Tensor | None, out: Tensor) -> None:
        """Sum each row's expert outputs times their shares, and a shared expert's times sigmoid(gates [rows, 1])."""

    @abstractmethod
    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        """Apply the RMS norm in place to as many leading heads of each row as `weights` [heads, head_size] has."""

    @abstractmethod
    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        """Add `update` to `residual` in place, then take the RMS norm of the sum, unless there is no `weight`.

        Except on the C kernels, `update` may be the ranks' parts [ranks, rows, width], as `add_parts` takes them.
        """

    @abstractmethod
    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        """Apply a gated activation. `gate` and `up` may be some adjacent columns of wider matrices."""

    @abstractmethod
    def rescale(self, factor: float, cap: float, x: Tensor) -> None:
        """Multiply by `factor` in place. If `cap` is not zero, each product becomes cap * tanh(product / cap)."""

    @abstractmethod
    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, layout: AttentionMetadata) -> None:
        """Rotate the queries and keys in place, and write keys and values to the cache.

        qkv is [rows, (heads + 2 * kv_heads) * head_size]. `rotations` has for each position the cosines and then the
        sines, and as many of a head's leading dimensions are rotated as it has columns.
        """

    @abstractmethod
    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        state: RecurrentState,
        layout: AttentionMetadata,
        out: Tensor,
    ) -> None:
        """Run the gated delta rule (arXiv 2412.06464), a position at a time, after a causal convolution of qkv.

        qkv may have further columns. `gates` [rows, 2 * value heads] has the inputs of the step sizes and then of the
        decays. The rows must be chains. A sequence's table is its page, the position up to which to settle its state,
        and the end of its rows. A later pass cannot start before that position, and the end can be at most
        MAX_UNSETTLED beyond it.
        """

    @abstractmethod
    def attention(
        self, qkv: Tensor, cache: KVCache, layout: AttentionMetadata, reach: AttentionParameters, out: Tensor
    ) -> None:
        """Each row's queries attend to the cache up to and including the row's slot, but for those it skips."""

    @abstractmethod
    def sample_into(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        """Sample each row's token, or -1 if no score is finite. Leaves the noisy scores in `logits`."""

    @abstractmethod
    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        """Write the peak, the log total and the entropy of each row's softmax to `out` [rows, 3].

        A token's logprob is (logit - peak) - log total.
        """
