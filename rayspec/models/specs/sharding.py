"""Which part of a model each tensor-parallel rank holds."""

from dataclasses import dataclass
from typing import NamedTuple

from rayspec.errors import ConfigError
from rayspec.models.specs.model_spec import Attention, DeltaNet, ModelSpec


class LocalHeads(NamedTuple):
    """The indices of the heads and of the KV heads that one rank holds of a layer."""

    heads: range
    kv_heads: range


@dataclass(slots=True, frozen=True)
class Shard:
    """One rank's share of a model."""

    rank: int
    ranks: int
    vocabulary: range  # The rank holds these rows of the embedding and of the output head.

    def partition(self, size: int) -> range:
        """Return this rank's indices in a dimension that is divided as evenly as possible."""
        return _split_evenly(range(size), self.ranks)[self.rank]

    def heads(self, mixer: Attention | DeltaNet) -> LocalHeads:
        """Return this rank's heads. A KV head stays whole, so the ranks can get different numbers of heads."""
        heads_per_kv_head = mixer.heads // mixer.kv_heads
        if self.ranks <= mixer.kv_heads:
            kv_heads = self.partition(mixer.kv_heads)
            heads = range(kv_heads.start * heads_per_kv_head, kv_heads.stop * heads_per_kv_head)
            return LocalHeads(heads, kv_heads)

        # There are more ranks than KV heads. So several ranks replicate each KV head, and divide its query heads.
        heads_by_rank = []
        for kv_head, replicating_ranks in enumerate(_split_evenly(range(self.ranks), mixer.kv_heads)):
            query_heads = range(kv_head * heads_per_kv_head, (kv_head + 1) * heads_per_kv_head)
            for heads in _split_evenly(query_heads, len(replicating_ranks)):
                heads_by_rank.append(LocalHeads(heads, range(kv_head, kv_head + 1)))
        return heads_by_rank[self.rank]


def shards(spec: ModelSpec, ranks: int, vocab_size: int) -> list[Shard]:
    """Return every rank's shard. Raises ConfigError if the model cannot be divided among so many ranks."""
    num_heads = min(layer.mixer.heads for layer in spec.stack)
    if ranks > num_heads:
        raise ConfigError(
            f"target.tensor_parallel is {ranks}, but {spec.source} has only {num_heads} attention heads. "
            f"Use at most {num_heads}."
        )
    if spec.fallback and ranks > 1:
        raise ConfigError(f"{spec.source} runs through transformers, on one device. Set target.tensor_parallel=1.")

    vocabularies = _split_evenly(range(vocab_size), ranks)
    return [Shard(rank, ranks, vocabulary) for rank, vocabulary in enumerate(vocabularies)]


def head_channels(heads: range, head_size: int, offset: int = 0) -> range:
    """Return the channels of these heads, in a dimension in which head 0 begins at `offset`."""
    return range(offset + heads.start * head_size, offset + heads.stop * head_size)


def _split_evenly(indices: range, num_parts: int) -> list[range]:
    """Split a range into consecutive parts. If the parts cannot be equal, the first ones are longer by one."""
    size, remainder = divmod(len(indices), num_parts)
    boundaries = [part * size + min(part, remainder) for part in range(num_parts + 1)]
    return [indices[boundaries[part] : boundaries[part + 1]] for part in range(num_parts)]
