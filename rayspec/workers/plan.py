"""What one worker is to load. Needs no torch, so that the coordinator can hold it."""

from dataclasses import dataclass

from rayspec.models.sharding import Shard, shards
from rayspec.models.spec import ModelSpec


@dataclass(slots=True, frozen=True)
class ModelPlan:
    spec: ModelSpec
    device: str
    threads: int
    vocab_size: int  # ids from here on are padding, and are never picked
    max_positions: int
    ranks: int = 1
    int8: bool = False

    @property
    def shards(self) -> list[Shard]:
        return shards(self.spec, self.ranks, self.vocab_size)

    def weight_bytes(self) -> int:
        """Of one rank, about."""
        return self.spec.parameters * (1 if self.int8 else self.spec.element_bytes) // self.ranks

    def kv_bytes_per_token(self, rank: int) -> int:
        return self.spec.kv_bytes_per_token(len(self.shards[rank].kv_heads))
