"""What each layer keeps in the cache: the shapes and dtypes of its tensors, and so the bytes of a block.

This is the only description of the cache. `Caches` allocates the tensors that a spec lists, `ModelPlan` sizes the
cache from their bytes, and swapping and KV transfer copy every one of those tensors.
"""

import enum
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from rayspec.models.specs.model_spec import Attention, DeltaNet, ModelSpec
from rayspec.models.specs.sharding import Shard
from rayspec.protocol import BLOCK_SIZE, RECENT_ROWS, padded_value_width

_DTYPE_BYTES = {"float32": 4, "int32": 4, "float16": 2, "bfloat16": 2, "int16": 2, "int8": 1}


class BlockKind(enum.Enum):
    """What one block of a cache holds. Full-attention blocks have one set of ids, and the other kinds share another."""

    FULL_ATTENTION = enum.auto()  # The block holds BLOCK_SIZE tokens, for as long as their request lasts.
    WINDOW = enum.auto()  # The block holds BLOCK_SIZE tokens, until the sliding window has passed them.
    STATE_SLOT = enum.auto()  # The block holds one sequence's recurrent state.


@dataclass(slots=True, frozen=True)
class KVCacheType:
    """How keys and values are stored."""

    dtype: str
    scale_dtype: str | None = None  # A quantised type has a scale of this dtype for each token of each KV head.


# The keys are the values of `ModelSpec.kv_dtype`.
KV_CACHE_TYPES = {
    "float16": KVCacheType("float16"),
    "float32": KVCacheType("float32"),
    "int16": KVCacheType("int16", scale_dtype="float32"),
    "int8": KVCacheType("int8", scale_dtype="float32"),
}


@dataclass(slots=True, frozen=True)
class CacheTensor:
    """One tensor of a layer's cache. It is allocated as [layers, blocks, *block_shape]."""

    name: str  # The kernels' `KVCache` or `RecurrentState` takes the tensor as the field of this name.
    block_shape: tuple[int, ...]
    dtype: str
    allows_gaps: bool = False  # The kernels take the blocks at any stride, so a back end may leave gaps between them.
    block_alignment: int = 1  # Each layer starts at a multiple of this many blocks.

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * _DTYPE_BYTES[self.dtype]


@dataclass(slots=True, frozen=True)
class KVCacheSpec(ABC):
    """One layer's cache on one rank. Layers with equal specs are allocated together."""

    block_kind: ClassVar[BlockKind]

    @abstractmethod
    def tensors(self) -> list[CacheTensor]:
        """List every tensor of the cache."""

    @property
    def block_bytes(self) -> int:
        """The bytes of one block in this layer. vLLM calls this page_size_bytes."""
        return sum(tensor.block_bytes for tensor in self.tensors())


@dataclass(slots=True, frozen=True)
class AttentionSpec(KVCacheSpec):
    """The keys and values of an attention layer, with their scales if they are quantised."""

    num_kv_heads: int
    head_size: int
    cache_type: KVCacheType

    def tensors(self) -> list[CacheTensor]:
        key_shape = (self.num_kv_heads, self.head_size, BLOCK_SIZE)
        value_shape = (self.num_kv_heads, BLOCK_SIZE, padded_value_width(self.head_size))
        tensors = [
            CacheTensor("keys", key_shape, self.cache_type.dtype, allows_gaps=True),
            CacheTensor("values", value_shape, self.cache_type.dtype, allows_gaps=True),
        ]

        scale_dtype = self.cache_type.scale_dtype
        if scale_dtype is not None:
            scale_shape = (self.num_kv_heads, BLOCK_SIZE)
            tensors.append(CacheTensor("key_scales", scale_shape, scale_dtype))
            tensors.append(CacheTensor("value_scales", scale_shape, scale_dtype))
        return tensors


@dataclass(slots=True, frozen=True)
class FullAttentionSpec(AttentionSpec):
    block_kind = BlockKind.FULL_ATTENTION


@dataclass(slots=True, frozen=True)
class SlidingWindowSpec(AttentionSpec):
    block_kind = BlockKind.WINDOW


@dataclass(slots=True, frozen=True)
class RecurrentStateSpec(KVCacheSpec):
    """The state of a delta-rule layer. The kernels' `RecurrentState` explains each tensor."""

    block_kind = BlockKind.STATE_SLOT

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int

    def tensors(self) -> list[CacheTensor]:
        num_channels = 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size
        return [
            CacheTensor("matrices", (self.num_value_heads, self.key_size, self.value_size), "float32"),
            CacheTensor("inputs", (RECENT_ROWS, num_channels), "float32"),
            CacheTensor("rows", (RECENT_ROWS, num_channels + 2 * self.num_value_heads), "float32"),
            # Triton compiles a kernel anew for a tensor that is not aligned to 16 bytes.
            CacheTensor("settled", (1,), "int32", block_alignment=4),
        ]


@dataclass(slots=True, frozen=True)
class HiddenStateSpec(KVCacheSpec):
    """The target's hidden states, which a draft head keeps for every token beside its own keys and values."""

    block_kind = BlockKind.FULL_ATTENTION

    hidden_size: int

    def tensors(self) -> list[CacheTensor]:
        return [CacheTensor("hidden_states", (BLOCK_SIZE, self.hidden_size), "bfloat16")]


def layer_cache_specs(model: ModelSpec, shard: Shard) -> dict[int, KVCacheSpec]:
    """Return one rank's cache spec for each layer, by its index. A layer that shares another's KV has no entry."""
    specs: dict[int, KVCacheSpec] = {}
    for layer_index, layer in enumerate(model.stack):
        if isinstance(layer.mixer, DeltaNet):
            specs[layer_index] = _recurrent_state_spec(layer.mixer, shard)
        elif not layer.mixer.shares_kv:
            specs[layer_index] = _attention_spec(layer.mixer, shard, KV_CACHE_TYPES[model.kv_dtype])
    return specs


def _attention_spec(attention: Attention, shard: Shard, cache_type: KVCacheType) -> AttentionSpec:
    num_kv_heads = len(shard.heads(attention).kv_heads)
    if attention.window:
        return SlidingWindowSpec(num_kv_heads, attention.head_size, cache_type)
    return FullAttentionSpec(num_kv_heads, attention.head_size, cache_type)


def _recurrent_state_spec(delta_net: DeltaNet, shard: Shard) -> RecurrentStateSpec:
    local = shard.heads(delta_net)
    return RecurrentStateSpec(
        num_key_heads=len(local.kv_heads),
        num_value_heads=len(local.heads),
        key_size=delta_net.key_size,
        value_size=delta_net.value_size,
    )
