"""The back end that calls the C kernels."""

import ctypes
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.activation import Activation
from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.cpu.arena import Arena
from rayspec.kernels.cpu.arguments import Argument, kv_cache_fields, pack_arguments, paged_batch_fields, weight_fields
from rayspec.kernels.cpu.build import load_library
from rayspec.kernels.cpu.weights import WeightArranger
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, DeltaWeights, Kernels, RecurrentState
from rayspec.kernels.kv_cache import KVCache
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.quantized import Quantized
from rayspec.kernels.weight import ArrangedGroups, Weight
from rayspec.kernels.weight_types import CHANNEL_INT8, FLOAT_TYPES, TYPE_IDS, WeightType

# If a KV block's size is a multiple of the first number, one head's parts of all the blocks compete for the same cache
# sets. Each block is then followed by a gap.
_CONFLICTING_STRIDE_BYTES = 16384
_BLOCK_GAP_BYTES = 320


class _ExportedKernel(ctypes.Structure):
    """What the library exports for each kernel. See `Kernel` in pool.h."""

    _fields_ = (("run", ctypes.c_void_p), ("num_fields", ctypes.c_int64))


@dataclass(slots=True)
class _RecordedCall:
    packed: bytes
    arguments: tuple[Argument, ...]  # These keep alive the tensors that `packed` points into.


class NativeKernels(Kernels):
    """The C kernels' back end. A row's result has the same bits whatever the other rows and the number of threads."""

    name = "native"
    has_block_types = True

    def __init__(
        self, threads: int, machine_flags: str | None = None, activations: str = "float32", packs: bool | None = None
    ) -> None:
        """With `packs`, bfloat16 weights are stored in 12 bits. That changes no result, and is on wherever it pays."""
        super().__init__(torch.device("cpu"), activations)
        self.threads = threads

        self._library = load_library(machine_flags)
        self._library.run_program.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
        self._library.get_plane_bytes.restype = ctypes.c_int64

        # Without fused multiply-adds, the results differ in their last bits. The back end's name is a part of the
        # fingerprint, so such a build gets a name of its own.
        if not self._library.has_fused_multiply_add():
            self.name = "unfused native"

        # Each rank's collectives need this much shared memory. See exchange.c.
        self.member_bytes: int = self._library.member_bytes()
        self._integer_dot_inputs: int = self._library.get_inputs_per_step(TYPE_IDS[CHANNEL_INT8.name])

        if packs is None:
            packs = bool(self._library.packs_by_default())
        self._packs = packs
        self._arena = Arena()
        self._exported: dict[str, tuple[int, int]] = {}  # This has each kernel's address and number of fields.
        self._recording: list[_RecordedCall] | None = None

    # Calling and recording

    def call(self, kernel: str, *arguments: Argument) -> None:
        """Run or record a C kernel. The arguments are the fields of the kernel's struct, in order."""
        if kernel not in self._exported:
            exported = _ExportedKernel.in_dll(self._library, f"{kernel}_kernel")
            self._exported[kernel] = (ctypes.addressof(exported), exported.num_fields)
        address, num_fields = self._exported[kernel]
        if len(arguments) != num_fields:
            raise TypeError(f"the C kernel {kernel} takes {num_fields} arguments, and was given {len(arguments)}")

        packed = pack_arguments((address, *arguments))
        if self._recording is None:
            self._run_program(packed, num_calls=1)
        else:
            self._recording.append(_RecordedCall(packed, arguments))

    def record(self, steps: Callable[[], None], rows: int) -> Callable[[], None]:
        """Collect the calls of `steps` in a program, which C then runs without returning to Python."""
        calls: list[_RecordedCall] = []
        self._recording = calls
        try:
            steps()
        finally:
            self._recording = None

        program = b"".join(call.packed for call in calls)
        # The closure refers to `calls`, and so keeps alive every tensor that the program points into.
        return lambda: self._run_program(program, len(calls))

    def _run_program(self, program: bytes, num_calls: int) -> None:
        start = time.perf_counter()
        self._library.run_program(program, num_calls, self.threads)
        self.seconds += time.perf_counter() - start

    # Memory and weights

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.zeros(shape, dtype)

    def paged_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        num_layers, num_blocks, *block_shape = shape
        block_elements = math.prod(block_shape)

        gap_elements = 0
        if block_elements * dtype.itemsize % _CONFLICTING_STRIDE_BYTES == 0:
            gap_elements = _BLOCK_GAP_BYTES // dtype.itemsize

        memory = self.zeros((num_layers, num_blocks, block_elements + gap_elements), dtype)
        return memory[..., :block_elements].unflatten(2, block_shape)

    def arrange(self, matrix: Tensor, weight_type: WeightType) -> Weight:
        return self._arranger().arrange(matrix, weight_type)

    def arrange_quantized(self, matrix: Quantized) -> ArrangedGroups:
        return self._arranger().arrange_quantized(matrix)

    def arrange_blocks(self, matrix: BlockMatrix, weight: Weight) -> Weight:
        return self._arranger().arrange_blocks(matrix, weight)

    def _arranger(self) -> WeightArranger:
        # The arranger is not kept, because a reference cycle would delay freeing the arena.
        return WeightArranger(library=self._library, zeros=self.zeros, call=self.call, packs=self._packs)

    def _weight_fields(self, weight: Weight) -> tuple[Argument, ...]:
        return weight_fields(weight, self._integer_dot_inputs)

    # Matrix products

    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        self.call("embed", *self._weight_fields(weight), tokens, out, len(out), first_token)

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        self.call("linear", *self._weight_fields(weight), x, out, len(x))

    def add_low_rank(self, terms: LowRank, x: Tensor, adapters: Tensor, out: Tensor) -> None:
        num_rows, inputs = x.shape
        outputs = out.shape[1]
        num_parts = len(terms.widths)
        type_id = TYPE_IDS[FLOAT_TYPES[terms.dtype].name]
        tensors = (terms.table, terms.part_starts, x, adapters, out)
        self.call("add_low_rank", *tensors, num_rows, inputs, outputs, num_parts, type_id)

    # Mixture of experts

    def route(self, logits: Tensor, normalise: bool, scales: Tensor | None, chosen: Tensor, shares: Tensor) -> None:
        num_rows, num_experts = logits.shape
        top_k = chosen.shape[1]
        self.call("route", logits, scales, chosen, shares, num_rows, num_experts, top_k, normalise)

    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        num_pairs, outputs = out.shape
        pairs_per_row = num_pairs // len(x)
        sizes = (num_pairs, outputs, pairs_per_row, experts)
        self.call("expert_linear", *self._weight_fields(weight), x, chosen, out, *sizes)

    def mix(self, parts: Tensor, shares: Tensor, shared: Tensor | None, gates: Tensor | None, out: Tensor) -> None:
        num_rows, top_k = shares.shape
        self.call("mix_experts", parts, shares, shared, gates, out, num_rows, top_k, out.shape[1])

    # Operations on each row

    def copy(self, source: Tensor, out: Tensor) -> None:
        num_rows, width = source.shape
        # `out` may not be contiguous. Its first row is, and has the same address.
        self.call("copy_rows", source, out[0], num_rows, width, out.stride(0))

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        num_rows, width = residual.shape
        self.call("add_and_norm", residual, update, weight, out, num_rows, width, float(epsilon))

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        num_rows, width = qkv.shape
        num_heads, head_size = weights.shape
        self.call("norm_heads", qkv, weights, num_rows, width, num_heads, head_size, float(epsilon))

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        num_rows, width = out.shape
        self.call(
            "activate",
            gate[0],
            up[0],
            out,
            num_rows,
            width,
            gate.stride(0),
            up.stride(0),
            activation.bare,
            float(activation.slope),
            float(activation.cubic),
            float(activation.shift),
            float(activation.limit),
        )

    def rescale(self, factor: float, cap: float, x: Tensor) -> None:
        num_rows, width = x.shape
        self.call("rescale", x, num_rows, width, float(factor), float(cap))

    # Attention and recurrence

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
        rotary_dim = rotations.shape[1]
        self.call("rope_and_store", *paged_batch_fields(qkv, cache, metadata), rotations, rotary_dim)

    def attention(
        self, qkv: Tensor, cache: KVCache, metadata: AttentionMetadata, parameters: AttentionParameters, out: Tensor
    ) -> None:
        self.call(
            "attention",
            *paged_batch_fields(qkv, cache, metadata),
            out,
            parameters.sinks,
            parameters.window,
            parameters.lowest,
            float(parameters.scale),
            float(parameters.cap),
        )

    def move_slots(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        num_layers, num_blocks = cache.keys.shape[:2]
        first_layer = kv_cache_fields(cache.layer(0))
        self.call("move_slots", *first_layer, sources, destinations, len(sources), num_layers, num_blocks)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        state: RecurrentState,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        num_rows, qkv_stride = qkv.shape
        num_recent = state.rows.shape[1]
        self.call(
            "delta_rule",
            qkv,
            gates,
            weights.taps,
            weights.rates,
            weights.biases,
            *state.tensors(),
            metadata.positions,
            metadata.offsets,
            metadata.table_starts,
            metadata.tables,
            out,
            num_rows,
            qkv_stride,
            num_recent,
            *state.shape,
        )

    # Sampling

    def sample_into(self, logits: Tensor, metadata: Tensor, out: Tensor) -> None:
        num_rows, width = logits.shape
        self.call("sample", logits, metadata, out, num_rows, width)

    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        num_rows, width = logits.shape
        self.call("summarise", logits, out, num_rows, width)

    def likeliest(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        num_rows, width = scores.shape
        token_ids = torch.empty(num_rows, count, dtype=torch.int64)
        probabilities = torch.empty(num_rows, count)
        self.call("likeliest", scores, token_ids, probabilities, num_rows, width, count)
        return token_ids, probabilities
