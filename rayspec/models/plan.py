"""What one worker is to load. Needs no torch, so that the coordinator can hold it."""

from dataclasses import dataclass

from rayspec.models.length_file import LengthFile
from rayspec.models.sharding import Shard, shards
from rayspec.models.spec import ModelSpec
from rayspec.protocol import ProposerSpec, Vocabulary

_INT4_BYTES = 0.57  # a weight, with its share of the scales


@dataclass(slots=True, frozen=True)
class Drafter:
    """A draft checkpoint, and the proposer that runs it."""

    spec: ModelSpec
    proposer: ProposerSpec
    vocabulary: Vocabulary | None = None  # its own, if its tokenizer is not the target's


@dataclass(slots=True, frozen=True)
class Models:
    """The models that an engine's settings name, before they are given devices."""

    target: ModelSpec
    drafter: Drafter | None
    vocab_size: int  # the ids that both the tokenizer and the target know
    length_head: LengthFile | None = None
    reward: ModelSpec | None = None


@dataclass(slots=True, frozen=True)
class ModelPlan:
    spec: ModelSpec
    device: str
    threads: int
    vocab_size: int  # ids from here on are padding, and are never sampled
    max_positions: int
    ranks: int = 1
    int8: bool = False
    cublas: bool = False
    kernels: str = "auto"  # on a GPU: see `target.kernels`
    max_rows: int = 2560  # in one pass on a GPU; a larger step is cut into several
    max_sequences: int = 128  # that a draft model on a GPU is warmed up to draft for at once
    activations: str = "float32"  # on the CPU, as they multiply bfloat16 weights
    length_head: str | None = None  # the file of a length head that reads this model's state
    learns_lengths: bool = False  # a probe learns from this model's state, since there is no length head
    drafter: Drafter | None = None  # in a draft model's own plan, and in the plan of a target that it reads

    @property
    def shards(self) -> list[Shard]:
        return shards(self.spec, self.ranks, self.vocab_size)

    def weight_bytes(self) -> int:
        """An estimate of the memory that one rank's weights take."""
        spec, element = self.spec, 1 if self.int8 else self.spec.element_bytes
        if spec.fallback:  # all but its linear layers are held in float32
            linear, other = spec.fallback_parameters
            return linear * element + other * 4
        layer_element = _INT4_BYTES if spec.quantization else element
        return int(spec.layer_parameters() * layer_element + spec.embedding_parameters * element) // self.ranks

    def kv_bytes_per_token(self, rank: int) -> int:
        """One rank's cache bytes for each token. A draft model that reads the target also stores a hidden state."""
        stores_states = self.drafter and self.drafter.proposer.reads_target and self.spec == self.drafter.spec
        return self.spec.kv_bytes_per_token(len(self.shards[rank].kv_heads)) + 2 * self.spec.hidden_size * bool(
            stores_states
        )
