"""The Python face of the C kernels."""

import ctypes
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rayspec.kernels.cpu.arena import Arena
from rayspec.kernels.cpu.build import load_library
from rayspec.kernels.interface import Draw, Kernels, KVCache, Layout, Summary, Weight

_STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}  # enum Storage
_OPERATION_BYTES = 128  # sizeof(Operation)
_DRAW = struct.Struct("ddddQ")

_Argument = Tensor | int | float | None


class NativeKernels(Kernels):
    """Each row's result is the same bits whatever the other rows and the thread count."""

    name = "native"

    def __init__(self, threads: int, machine_flags: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self.threads = threads
        self._library = load_library(machine_flags)
        self._library.run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
        self._panel: int = self._library.panel_width()
        self._arena = Arena()
        self._recording: list[tuple[bytes, tuple[_Argument, ...]]] | None = None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.zeros(shape, dtype)

    def arrange(self, matrix: Tensor) -> Tensor:
        outputs, inputs = matrix.shape
        panels = self.zeros((-(-outputs // self._panel), inputs, self._panel), matrix.dtype)
        self._call("pack", matrix.contiguous(), panels, _STORAGE[matrix.dtype], outputs, inputs)
        return panels

    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        self._call("embed", *_weight(weight), tokens, out, len(out), first_token)

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        self._call("linear", *_weight(weight), x, out, len(x))

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, out: Tensor
    ) -> None:
        self._call("add_and_norm", residual, update, weight, out, *residual.shape, float(epsilon))

    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        self._call("gated_silu", gate_up, out, *out.shape)

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, layout: Layout) -> None:
        self._call("rope_and_store", *_paged(qkv, cache, layout), rotations)

    def attention(self, qkv: Tensor, cache: KVCache, layout: Layout, out: Tensor) -> None:
        self._call("attention", *_paged(qkv, cache, layout), out)

    def pick(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        packed = b"".join(_DRAW.pack(d.temperature, d.top_k, d.top_p, d.log_min_p, d.key) for d in draws)
        tokens = torch.empty(len(draws), dtype=torch.int64)
        self._call("pick", logits, torch.frombuffer(bytearray(packed), dtype=torch.uint8), tokens, *logits.shape)
        return tokens.tolist()

    def summarise(self, logits: Tensor) -> list[Summary]:
        out = torch.empty(len(logits), 3)
        self._call("summarise", logits, out, *logits.shape)
        return [Summary(*row) for row in out.tolist()]

    def record(self, steps: Callable[[], None]) -> Callable[[], None]:
        recording = self._recording = []
        try:
            steps()
        finally:
            self._recording = None
        program = b"".join(operation for operation, _ in recording)
        # The closure holds `recording`, and with it every tensor that the program points into.
        return lambda: self._library.run(program, len(recording), self.threads)

    def _call(self, kernel: str, *arguments: _Argument) -> None:
        address = ctypes.c_void_p.from_buffer(getattr(self._library, kernel)).value
        operation = b"".join(map(_field, (address, *arguments))).ljust(_OPERATION_BYTES, b"\0")
        if self._recording is None:
            self._library.run(operation, 1, self.threads)
        else:
            self._recording.append((operation, arguments))


def _field(argument: _Argument) -> bytes:
    if isinstance(argument, Tensor):
        if not argument.is_contiguous():
            raise ValueError("the native kernels take contiguous tensors")
        argument = argument.data_ptr()
    return struct.pack("d", argument) if isinstance(argument, float) else struct.pack("q", argument or 0)


def _weight(weight: Weight) -> tuple[_Argument, ...]:
    return weight.data, weight.scales, weight.bias, _STORAGE[weight.data.dtype], weight.outputs, weight.inputs


def _paged(qkv: Tensor, cache: KVCache, layout: Layout) -> tuple[_Argument, ...]:
    _, kv_heads, head_size, _ = cache.keys.shape
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    tensors = qkv, cache.keys, cache.values, layout.positions, layout.table_starts, layout.tables
    return *tensors, _STORAGE[cache.keys.dtype], len(qkv), heads, kv_heads, head_size, cache.values.shape[-1]
