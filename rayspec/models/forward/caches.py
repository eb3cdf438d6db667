"""The tensors that hold one rank's KV cache and recurrent state, allocated as each layer's `KVCacheSpec` says."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, RecurrentState
from rayspec.kernels.kv_cache import KVCache
from rayspec.models.specs.kv_cache_spec import BlockKind, CacheTensor, KVCacheSpec, layer_cache_specs
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.sharding import Shard


class Caches:
    """Every layer's cache on one rank.

    There are `blocks` full-attention blocks. Window blocks and state slots have ids of their own, and there are
    `hybrid_blocks` of those ids.
    """

    def __init__(self, spec: ModelSpec, kernels: Kernels, shard: Shard, blocks: int, hybrid_blocks: int) -> None:
        self.blocks = blocks
        self.hybrid_blocks = hybrid_blocks

        # A layer finds its own cache here, by its index.
        self.kv: dict[int, KVCache] = {}
        self.recurrent: dict[int, RecurrentState] = {}

        # Each of these caches holds all the layers that have one spec, with the layers as its first dimension.
        self.full: list[KVCache] = []
        self.windowed: list[KVCache] = []

        self._tensors: dict[BlockKind, list[Tensor]] = {kind: [] for kind in BlockKind}

        layers_by_spec = defaultdict(list)
        for layer_index, cache_spec in layer_cache_specs(spec, shard).items():
            layers_by_spec[cache_spec].append(layer_index)
        for cache_spec, layer_indices in layers_by_spec.items():
            self._allocate_layers(kernels, cache_spec, layer_indices)

        for layer_index, attention in spec.attention_layers.items():
            if attention.source is not None:
                self.kv[layer_index] = self.kv[attention.source].as_borrowed()

    def by_block(self) -> list[Tensor]:
        """Every tensor that the ids of full-attention blocks index, as [blocks, layers, ...]."""
        return [tensor.transpose(0, 1) for tensor in self._tensors[BlockKind.FULL_ATTENTION]]

    def by_hybrid_block(self) -> list[Tensor]:
        """Every tensor that the ids of window blocks or state slots index, as [hybrid_blocks, layers, ...]."""
        tensors = self._tensors[BlockKind.WINDOW] + self._tensors[BlockKind.STATE_SLOT]
        return [tensor.transpose(0, 1) for tensor in tensors]

    def _allocate_layers(self, kernels: Kernels, cache_spec: KVCacheSpec, layer_indices: list[int]) -> None:
        """Allocate one cache for all these layers, and give each layer its view of that cache."""
        kind = cache_spec.block_kind
        num_blocks = self.hybrid_blocks
        if kind is BlockKind.FULL_ATTENTION:
            num_blocks = self.blocks

        tensors = allocate_cache(kernels, cache_spec, num_layers=len(layer_indices), num_blocks=num_blocks)
        self._tensors[kind].extend(tensors.values())

        if kind is BlockKind.STATE_SLOT:
            state = RecurrentState(**tensors)
            for position, layer_index in enumerate(layer_indices):
                self.recurrent[layer_index] = state.layer(position)
            return

        cache = KVCache(borrowed=False, **tensors)
        for position, layer_index in enumerate(layer_indices):
            self.kv[layer_index] = cache.layer(position)
        if kind is BlockKind.WINDOW:
            self.windowed.append(cache)
        else:
            self.full.append(cache)


def allocate_cache(kernels: Kernels, cache_spec: KVCacheSpec, num_layers: int, num_blocks: int) -> dict[str, Tensor]:
    """Allocate a spec's tensors, by their names. Each is zeroed, and is [num_layers, num_blocks, *block_shape]."""
    return {tensor.name: _allocate_tensor(kernels, tensor, num_layers, num_blocks) for tensor in cache_spec.tensors()}


def _allocate_tensor(kernels: Kernels, tensor: CacheTensor, num_layers: int, num_blocks: int) -> Tensor:
    num_padded_blocks = math.ceil(num_blocks / tensor.block_alignment) * tensor.block_alignment
    shape = (num_layers, num_padded_blocks, *tensor.block_shape)
    dtype = getattr(torch, tensor.dtype)

    if tensor.allows_gaps:
        return kernels.paged_zeros(shape, dtype)[:, :num_blocks]
    return kernels.zeros(shape, dtype)[:, :num_blocks]
