"""Calls the C kernels from Python."""

import ctypes
import math
import struct
import time
from collections.abc import Callable

import torch
from torch import Tensor

from rayspec.kernels.activation import Activation
from rayspec.kernels.cpu.arena import Arena
from rayspec.kernels.cpu.build import load_library
from rayspec.kernels.interface import (
    AttentionMetadata,
    AttentionParameters,
    DeltaWeights,
    Kernels,
    KVCache,
    RecurrentState,
    Weight,
)
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.quantized import BITS, Quantized

_STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}  # enum Storage
_GROUPED = {"int4": 4, "fp4": 5, "int8": 6, "fp8": 7}
_UNPACKED, _PACKED = 8, 9
_CROWDED_STRIDE, _BLOCK_GAP = 16384, 320  # bytes
_MOST_EXCEPTIONS = 0.01  # of a matrix's weights, for it to be packed in 12 bits; each takes 8 bytes

_Argument = Tensor | int | float | None


class _Kernel(ctypes.Structure):
    """What the library exports for each kernel. See `Kernel` in pool.h."""

    _fields_ = (("run", ctypes.c_void_p), ("fields", ctypes.c_int64))


class NativeKernels(Kernels):
    """The C kernels' back end. A row's result has the same bits whatever the other rows and the thread count."""

    name = "native"

    def __init__(
        self, threads: int, machine_flags: str | None = None, activations: str = "float32", packs: bool | None = None
    ) -> None:
        """`packs` holds bfloat16 weights in 12 bits, which changes no result. By default it is on where it pays."""
        super().__init__(torch.device("cpu"), activations)
        self.threads = threads
        self._library = load_library(machine_flags)
        self._library.run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
        self._library.plane_bytes.restype = ctypes.c_int64
        self.member_bytes: int = self._library.member_bytes()  # of shared memory, for each rank: see exchange.c
        self._panel: int = self._library.panel_width()
        self._int8_group: int = self._library.int8_group()
        self._packs = bool(self._library.packing_pays()) if packs is None else packs
        self._arena = Arena()
        self._recording: list[tuple[bytes, tuple[_Argument, ...]]] | None = None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.zeros(shape, dtype)

    def paged_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Leave a gap after each block, if one head's parts of all the blocks would compete for the same cache sets."""
        size = math.prod(shape[2:])
        gap = 0 if size * dtype.itemsize % _CROWDED_STRIDE else _BLOCK_GAP // dtype.itemsize
        return self.zeros((*shape[:2], size + gap), dtype)[..., :size].unflatten(2, shape[2:])

    def arrange(self, matrix: Tensor) -> Tensor:
        """Pack a matrix into panels, as a tensor [planes, elements of a plane]. See panels.h."""
        storage, dtype = _STORAGE[matrix.dtype], matrix.dtype
        if dtype == torch.int8:  # several inputs to an element
            matrix = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % self._int8_group)).contiguous()
            matrix = matrix.view(torch.int32 if self._int8_group == 4 else torch.int16)
        size = self._library.plane_bytes(storage, *matrix.shape)
        planes = self.zeros((self._library.plane_count(storage), size // dtype.itemsize), dtype)
        self.call("pack", matrix.contiguous(), planes, storage, *matrix.shape, size)
        return planes

    def arrange_bfloat16(self, matrix: Tensor, bias: Tensor | None, rounds: bool) -> Weight:
        """Store a matrix in stretches, if it can be packed or is for bfloat16 activations. See stretches.h."""
        packing = self._plan_packing(matrix := matrix.contiguous())
        if not (packing or rounds):
            return super().arrange_bfloat16(matrix, bias, rounds)
        storage = _PACKED if packing else _UNPACKED
        shape = self._library.plane_count(storage), self._library.plane_bytes(storage, *matrix.shape)
        planes = self.zeros(shape, torch.uint8)
        weight = Weight(planes, None, bias, matrix.shape[0], matrix.shape[1], rounds=rounds, packing=packing)
        self.call("store_stretches", *self._weight(weight), matrix)
        return weight

    def _plan_packing(self, matrix: Tensor) -> tuple[Tensor, Tensor] | None:
        """Make the panels' headers and room for their exceptions, unless there are too many of those."""
        if not self._packs:
            return None
        headers = torch.empty(-(-len(matrix) // self._panel), 2, dtype=torch.int32)
        self.call("survey", matrix, headers, *matrix.shape)
        lengths = headers[:, 0].long()
        if lengths.sum() - len(lengths) > _MOST_EXCEPTIONS * matrix.numel():
            return None
        headers[:, 0] = lengths.cumsum(0) - lengths
        return headers, self.zeros((int(lengths.sum()), 2), torch.int32)

    def arrange_quantized(self, matrix: Quantized) -> tuple[Tensor, Tensor, Tensor | None]:
        """Pack a quantised matrix into panels.

        With 4 bits, a byte holds two columns half a panel apart. Each zero point is stored as the offset -zero * scale.
        """

        def in_panels(rows: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % self._panel))
            return padded.view(-1, self._panel, rows.shape[1]).transpose(1, 2)

        def held(part: Tensor) -> Tensor:
            return self.zeros(part.shape, part.dtype).copy_(part)

        values = in_panels(matrix.values)
        if BITS[matrix.quant_type] == 4:
            low, high = values.chunk(2, dim=2)
            values = low | high << 4
        scales = in_panels(matrix.scales if matrix.quant_type == "fp4" else matrix.scales.float())
        return held(values), held(scales), None if matrix.zeros is None else held(-scales * in_panels(matrix.zeros))

    def copy(self, source: Tensor, out: Tensor) -> None:
        self.call("copy_rows", source, out[0], *source.shape, out.stride(0))

    def add_low_rank(self, terms: LowRank, x: Tensor, adapters: Tensor, out: Tensor) -> None:
        sizes = *x.shape, out.shape[1], len(terms.widths), _STORAGE[terms.dtype]
        self.call("add_low_rank", terms.table, terms.edges, x, adapters, out, *sizes)

    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        self.call("expert_linear", *self._weight(weight), x, chosen, out, *out.shape, len(out) // len(x), experts)

    def route(self, logits: Tensor, normalise: bool, scales: Tensor | None, chosen: Tensor, shares: Tensor) -> None:
        self.call("route", logits, scales, chosen, shares, *logits.shape, chosen.shape[1], normalise)

    def mix(self, parts: Tensor, shares: Tensor, shared: Tensor | None, gates: Tensor | None, out: Tensor) -> None:
        self.call("mix_experts", parts, shares, shared, gates, out, *shares.shape, out.shape[1])

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        self.call("norm_heads", qkv, weights, *qkv.shape, *weights.shape, float(epsilon))

    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        self.call("embed", *self._weight(weight), tokens, out, len(out), first_token)

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        self.call("linear", *self._weight(weight), x, out, len(x))

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        self.call("add_and_norm", residual, update, weight, out, *residual.shape, float(epsilon))

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        numbers = map(float, (activation.slope, activation.cubic, activation.shift, activation.limit))
        self.call("activate", gate[0], up[0], out, *out.shape, gate.stride(0), up.stride(0), activation.bare, *numbers)

    def rescale(self, factor: float, cap: float, x: Tensor) -> None:
        self.call("rescale", x, *x.shape, float(factor), float(cap))

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, layout: AttentionMetadata) -> None:
        self.call("rope_and_store", *_paged(qkv, cache, layout), rotations, rotations.shape[1])

    def attention(
        self, qkv: Tensor, cache: KVCache, layout: AttentionMetadata, reach: AttentionParameters, out: Tensor
    ) -> None:
        numbers = reach.window, reach.lowest, float(reach.scale), float(reach.cap)
        self.call("attention", *_paged(qkv, cache, layout), out, reach.sinks, *numbers)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        state: RecurrentState,
        layout: AttentionMetadata,
        out: Tensor,
    ) -> None:
        given = qkv, gates, weights.taps, weights.rates, weights.biases, *state.tensors()
        places = layout.positions, layout.offsets, layout.table_starts, layout.tables
        self.call("delta_rule", *given, *places, out, *qkv.shape, state.rows.shape[1], *state.shape)

    def move_slots(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        self.call("move_slots", *_cache(cache.layer(0)), sources, destinations, len(sources), *cache.keys.shape[:2])

    def sample_into(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        self.call("sample", logits, draws, out, *logits.shape)

    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        self.call("summarise", logits, out, *logits.shape)

    def likeliest(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        tokens, shares = torch.empty(len(scores), count, dtype=torch.int64), torch.empty(len(scores), count)
        self.call("likeliest", scores, tokens, shares, *scores.shape, count)
        return tokens, shares

    def record(self, steps: Callable[[], None], rows: int) -> Callable[[], None]:
        recording = self._recording = []
        try:
            steps()
        finally:
            self._recording = None
        program = b"".join(operation for operation, _ in recording)
        # The closure holds `recording`, and with it every tensor that the program points into.
        return lambda: self._run(program, len(recording))

    def _weight(self, weight: Weight) -> tuple[_Argument, ...]:
        tensors = weight.data, weight.scales, weight.bias, weight.zeros, weight.order, *(weight.packing or (None, None))
        in_stretches = _PACKED if weight.packing else _UNPACKED
        storage = _GROUPED[weight.quant_type] if weight.quant_type else _STORAGE.get(weight.data.dtype, in_stretches)
        width = -(-weight.inputs // self._int8_group) if weight.data.dtype == torch.int8 else weight.width
        plane_bytes = 0 if weight.group_size else weight.data.stride(0) * weight.data.itemsize
        return *tensors, storage, weight.outputs, weight.inputs, width, weight.group_size, plane_bytes, weight.rounds

    def _run(self, program: bytes, operations: int) -> None:
        began = time.perf_counter()
        self._library.run(program, operations, self.threads)
        self.seconds += time.perf_counter() - began

    def call(self, kernel: str, *arguments: _Argument) -> None:
        """Run or record a C function, whose one argument is a struct of these fields."""
        exported = _Kernel.in_dll(self._library, f"{kernel}_kernel")
        if len(arguments) != exported.fields:
            raise TypeError(f"the C kernel {kernel} takes {exported.fields} arguments, and was given {len(arguments)}")
        operation = b"".join(map(_field, (ctypes.addressof(exported), *arguments)))
        if self._recording is None:
            self._run(operation, 1)
        else:
            self._recording.append((operation, arguments))


def _field(argument: _Argument) -> bytes:
    if isinstance(argument, Tensor):
        if not argument.is_contiguous():
            raise ValueError("the native kernels take contiguous tensors")
        argument = argument.data_ptr()
    return struct.pack("d", argument) if isinstance(argument, float) else struct.pack("q", argument or 0)


def _cache(cache: KVCache) -> tuple[_Argument, ...]:
    """Describe one layer's cache. Only a block is contiguous."""
    keys, values = cache.keys, cache.values
    strides = keys.stride(0) * keys.itemsize, values.stride(0) * values.itemsize
    return keys[0], values[0], *strides, _STORAGE[keys.dtype], *keys.shape[1:3], values.shape[-1]


def _paged(qkv: Tensor, cache: KVCache, layout: AttentionMetadata) -> tuple[_Argument, ...]:
    places = layout.positions, layout.tree_masks, layout.table_starts, layout.tables
    heads, *_, in_row = cache.shape_for(qkv)
    return *_cache(cache), qkv, *places, len(qkv), heads, in_row
