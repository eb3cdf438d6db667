"""The tensors of a KV cache, as the kernels take them.

A cache holds floats or integers. A *quantised* cache holds integers, with a scale for each token of each head:

1. After RoPE, each head's query, key and value are multiplied by one orthonormal Hadamard matrix. That leaves the
   scores as they were, and spreads a large dimension over the others, so that one scale suits them all.
2. The key and the value are each scaled so that their largest magnitude is the highest code, and rounded.
3. Attention multiplies its result by the same matrix, which is its own inverse.

A pass reads its own new tokens from the cache too, and no scale spans two tokens. So the bits do not depend on how a
prompt is chunked.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The highest code of each type of integer. An int16 code has 12 bits, so that sums of products fit in 32 bits.
MAX_CODES = {torch.int8: 127, torch.int16: 2047}

# A head with a smaller peak is scaled as if it had this peak, so that its scale can be inverted.
SMALLEST_PEAK = 1e-30

_MAX_HADAMARD_ORDER = 64


def hadamard_order(head_size: int) -> int:
    """Return how many neighbouring dimensions of a head are transformed together. It is a power of two."""
    lowest_set_bit = head_size & -head_size
    return min(_MAX_HADAMARD_ORDER, lowest_set_bit)


class HeadShape(NamedTuple):
    """The heads of one attention layer."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    value_width: int  # This is the head size with the padding that the cache gives each value.
    heads_per_row: int  # This counts the heads of the queries, the keys and the values in a row of qkv.


@dataclass(slots=True, frozen=True)
class KVCache:
    """One layer's cache. A cache of several layers has the layer as the first dimension of each tensor."""

    keys: Tensor  # [blocks, kv_heads, head_size, BLOCK_SIZE]
    values: Tensor  # [blocks, kv_heads, BLOCK_SIZE, value_width]
    # Only a quantised cache has scales, which are float32 [blocks, kv_heads, BLOCK_SIZE].
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    # An earlier layer writes a borrowed cache, so the qkv of the layer that borrows it has only queries.
    borrowed: bool = False

    @property
    def is_quantized(self) -> bool:
        return self.key_scales is not None

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that this cache has, by the names of their fields."""
        tensors = {"keys": self.keys, "values": self.values}
        if self.key_scales is not None and self.value_scales is not None:
            tensors["key_scales"] = self.key_scales
            tensors["value_scales"] = self.value_scales
        return tensors

    def map(self, function: Callable[[Tensor], Tensor]) -> "KVCache":
        """Return the cache that has this function's result in place of each tensor."""
        tensors = {name: function(tensor) for name, tensor in self.tensors().items()}
        return KVCache(**tensors, borrowed=self.borrowed)

    def layer(self, index: int) -> "KVCache":
        return self.map(lambda tensor: tensor[index])

    def as_borrowed(self) -> "KVCache":
        return dataclasses.replace(self, borrowed=True)

    def shape_for(self, qkv: Tensor) -> HeadShape:
        _, num_kv_heads, head_size, _ = self.keys.shape
        value_width = self.values.shape[-1]
        heads_per_row = qkv.shape[1] // head_size

        num_heads = heads_per_row
        if not self.borrowed:
            num_heads -= 2 * num_kv_heads
        return HeadShape(num_heads, num_kv_heads, head_size, value_width, heads_per_row)
