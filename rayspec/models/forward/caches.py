"""The tensors that hold one rank's KV cache and recurrent state."""

from collections import defaultdict

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, KVCache, RecurrentState
from rayspec.models.specs.model_spec import Attention, DeltaNet, ModelSpec
from rayspec.models.specs.sharding import Shard


class Caches:
    """Full attention has `blocks`. Window blocks and state slots are `hybrid_blocks`, and have their own ids."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, shard: Shard, blocks: int, hybrid_blocks: int) -> None:
        self.blocks, self.hybrid_blocks = blocks, hybrid_blocks
        self.kv: dict[int, KVCache] = {}  # by layer
        self.recurrent: dict[int, RecurrentState] = {}
        self.full: list[KVCache] = []  # each holds the layers of one shape
        self.windowed: list[KVCache] = []
        self._states: list[Tensor] = []

        mixers, alike = [each.mixer for each in spec.stack], defaultdict(list)
        for index, mixer in enumerate(mixers):
            if isinstance(mixer, Attention) and mixer.source is None:
                alike[bool(mixer.window), len(shard.heads(mixer)[1]), mixer.head_size].append(index)
        for (windowed, kv_heads, size), layers in alike.items():
            cache = kernels.kv_cache(
                len(layers), hybrid_blocks if windowed else blocks, kv_heads, size, getattr(torch, spec.kv_dtype)
            )
            (self.windowed if windowed else self.full).append(cache)
            self.kv |= {index: cache.layer(place) for place, index in enumerate(layers)}
        for index, mixer in enumerate(mixers):
            if isinstance(mixer, Attention) and mixer.source is not None:
                self.kv[index] = KVCache(self.kv[mixer.source].keys, self.kv[mixer.source].values, borrowed=True)

        if recurrent := {index: mixer for index, mixer in enumerate(mixers) if isinstance(mixer, DeltaNet)}:
            (mixer,) = set(recurrent.values())
            heads, key_heads = map(len, shard.heads(mixer))
            state = kernels.recurrent_state(
                len(recurrent), hybrid_blocks, key_heads, heads, mixer.key_size, mixer.value_size
            )
            self.recurrent = {index: state.layer(place) for place, index in enumerate(recurrent)}
            self._states = state.tensors()

    def by_block(self) -> list[Tensor]:
        """Every tensor that block ids index, with those as its first dimension."""
        return _ids_first(self.full, [])

    def by_hybrid_block(self) -> list[Tensor]:
        return _ids_first(self.windowed, self._states)


def _ids_first(caches: list[KVCache], others: list[Tensor]) -> list[Tensor]:
    return [each.transpose(0, 1) for each in (*(t for cache in caches for t in (cache.keys, cache.values)), *others)]
