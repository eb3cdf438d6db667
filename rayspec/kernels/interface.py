"""The signature of every operation. Activations are float32 and results go to `out`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.protocol import BLOCK_SIZE, padded_value_width


@dataclass(slots=True, frozen=True)
class Weight:
    """A matrix [outputs, inputs], arranged as its back end likes it."""

    data: Tensor
    scales: Tensor | None  # [outputs], for int8
    bias: Tensor | None  # [outputs]
    outputs: int
    inputs: int


@dataclass(slots=True, frozen=True)
class KVCache:
    """One layer's cache, in float16 or float32. A whole model's has the layers as a first dimension."""

    keys: Tensor  # [blocks, kv_heads, head_size, BLOCK_SIZE]
    values: Tensor  # [blocks, kv_heads, BLOCK_SIZE, head_size padded]

    def layer(self, index: int) -> "KVCache":
        return KVCache(self.keys[index], self.values[index])


@dataclass(slots=True, frozen=True)
class Layout:
    """Where each row sits. A sequence's rows are adjacent and in position order. All are int32."""

    positions: Tensor  # [rows]
    table_starts: Tensor  # [rows], where the row's block table starts in `tables`
    tables: Tensor  # the block tables, end to end


@dataclass(slots=True)
class Draw:
    """How to pick one row's token. Top-k, top-p and min-p apply in that order and keep ties."""

    temperature: float
    top_k: int
    top_p: float
    log_min_p: float
    key: int  # see noise.noise_key


@dataclass(slots=True)
class Summary:
    """A row's softmax. A token's logprob is (logit - peak) - log_total."""

    peak: float
    log_total: float
    entropy: float


class Kernels(ABC):
    name: str

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Long-lived memory."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def weight(self, matrix: Tensor, bias: Tensor | None = None, *, int8: bool = False) -> Weight:
        scales = None
        if int8:
            scales = matrix.abs().amax(1).float().clamp_min(1e-30) / 127
            matrix = (matrix / scales[:, None]).round_().to(torch.int8)
            scales = scales.to(self.device)
        if bias is not None:
            bias = bias.to(self.device, torch.float32, copy=True)
        return Weight(self.arrange(matrix), scales, bias, *matrix.shape)

    def kv_cache(self, layers: int, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVCache:
        return KVCache(
            self.zeros((layers, blocks, kv_heads, head_size, BLOCK_SIZE), dtype),
            self.zeros((layers, blocks, kv_heads, BLOCK_SIZE, padded_value_width(head_size)), dtype),
        )

    def record(self, steps: Callable[[], None]) -> Callable[[], None]:
        """A fast way to repeat `steps`, which may do nothing but call kernels on fixed tensors."""
        return steps

    @abstractmethod
    def arrange(self, matrix: Tensor) -> Tensor:
        """Copy a matrix to the device, in the layout that `linear` and `embed` read."""

    @abstractmethod
    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        """Row `token - first_token` of the weight, or zeros if it has no such row."""

    @abstractmethod
    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        """x @ weight.T + bias."""

    @abstractmethod
    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, out: Tensor
    ) -> None:
        """Add `update` to `residual` in place, then take the RMS norm of the sum."""

    @abstractmethod
    def gated_silu(self, gate_up: Tensor, out: Tensor) -> None:
        """silu(left half) * right half."""

    @abstractmethod
    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, layout: Layout) -> None:
        """Rotate the queries and keys in place, and write keys and values to the cache.

        qkv is [rows, (heads + 2 * kv_heads) * head_size]; rotations is [positions, head_size], cosines first.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, cache: KVCache, layout: Layout, out: Tensor) -> None:
        """Each row's queries attend to the cache up to and including the row's position."""

    @abstractmethod
    def pick(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """Each row's token, or -1 if no score is finite. Leaves the noisy scores in `logits`."""

    @abstractmethod
    def summarise(self, logits: Tensor) -> list[Summary]:
        """Each row's softmax statistics."""
