"""Which part of a model each tensor-parallel rank holds."""

from dataclasses import dataclass

from rayspec.errors import ConfigError
from rayspec.models.specs.model_spec import Attention, DeltaNet, ModelSpec


@dataclass(slots=True, frozen=True)
class Shard:
    rank: int
    ranks: int
    vocabulary: range

    def part(self, size: int) -> range:
        return _split(range(size), self.ranks)[self.rank]

    def heads(self, mixer: Attention | DeltaNet) -> tuple[range, range]:
        """Its heads and its KV heads. Those stay whole, so parts can be uneven. With too few, ranks share one."""
        group = mixer.heads // mixer.kv_heads
        if self.ranks <= mixer.kv_heads:
            kv = self.part(mixer.kv_heads)
            return range(kv.start * group, kv.stop * group), kv
        return [
            (heads, range(kv, kv + 1))
            for kv, holders in enumerate(_split(range(self.ranks), mixer.kv_heads))
            for heads in _split(range(kv * group, (kv + 1) * group), len(holders))
        ][self.rank]


def shards(spec: ModelSpec, ranks: int, vocab_size: int) -> list[Shard]:
    if ranks > (heads := min(each.mixer.heads for each in spec.stack)):
        raise ConfigError(
            f"target.tensor_parallel is {ranks}, but {spec.source} has only {heads} attention heads. "
            f"Use at most {heads}."
        )
    if spec.fallback and ranks > 1:
        raise ConfigError(f"{spec.source} runs through transformers, on one device. Set target.tensor_parallel=1.")
    return [Shard(rank, ranks, part) for rank, part in enumerate(_split(range(vocab_size), ranks))]


def scaled(heads: range, size: int, first: int = 0) -> range:
    """The rows of these heads in a matrix whose heads begin at row `first`."""
    return range(first + heads.start * size, first + heads.stop * size)


def _split(whole: range, parts: int) -> list[range]:
    size, extra = divmod(len(whole), parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [whole[edges[part] : edges[part + 1]] for part in range(parts)]
