"""What one worker is to load. Needs no torch, so that the coordinator can hold it."""

from dataclasses import dataclass

from rayspec.models.specs.length_file import LengthFile
from rayspec.models.specs.model_spec import Attention, DeltaNet, ModelSpec
from rayspec.models.specs.sharding import Shard, shards
from rayspec.protocol import BLOCK_SIZE, ProposerSpec, Vocabulary

LEAST_STATES = 3  # pages of recurrent state, which a GPU's warm-up needs
_QUANTIZED_BYTES = {4: 0.57, 8: 1.04}  # by its bits: a weight, with its share of the scales


@dataclass(slots=True, frozen=True)
class HybridCachePlan:
    """How many pages a target's sliding windows or recurrent state get, for a given number of blocks."""

    least: int
    most: int  # more would not be used
    per_block: float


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
    hybrid_cache: HybridCachePlan | None = (
        None  # without it, sliding windows keep all their tokens, in pages numbered as the blocks
    )
    adapters_in_graphs: bool = False  # on a GPU, from the first LoRA adapter on

    @property
    def shards(self) -> list[Shard]:
        return shards(self.spec, self.ranks, self.vocab_size)

    def weight_bytes(self) -> int:
        """An estimate of the memory that one rank's weights take."""
        spec, element = self.spec, 1 if self.int8 else self.spec.element_bytes
        if spec.fallback:  # The weights that our matmul does not take are held in float32.
            shape = spec.fallback_shape
            expert_element = element if self.device == "cpu" else 4
            linear_bytes = shape.linear_parameters * element + shape.expert_parameters * expert_element
            return linear_bytes + shape.other_parameters * 4
        layers, scheme = spec.layer_parameters(), spec.quantization
        packed = 0 if not scheme else spec.expert_parameters() if scheme.layout == "mxfp4" else layers
        plain = (layers - packed + spec.embedding_parameters) * element
        return int(plain + packed * _QUANTIZED_BYTES[scheme.bits if scheme else 8]) // self.ranks

    def hybrid_blocks_for(self, blocks: int) -> int:
        hybrid_cache = self.hybrid_cache
        return (
            max(hybrid_cache.least, min(hybrid_cache.most, int(blocks * hybrid_cache.per_block))) if hybrid_cache else 0
        )

    def cache_bytes(self, blocks: int, rank: int) -> int:
        """The memory that one rank's cache takes, with its pages."""
        windowed, hybrid_blocks = self._attention_bytes(rank, True), self.hybrid_blocks_for(blocks) or blocks
        full = self.kv_bytes_per_token(rank) - windowed
        return BLOCK_SIZE * (blocks * full + hybrid_blocks * windowed) + hybrid_blocks * self.state_bytes(rank)

    def kv_bytes_per_token(self, rank: int) -> int:
        """One rank's cache bytes for each token in all layers. A draft head also stores the target's hidden state."""
        states = 2 * self.spec.hidden_size * bool(self.spec.target)
        return self._attention_bytes(rank, False) + self._attention_bytes(rank, True) + states

    def state_bytes(self, rank: int) -> int:
        """One rank's bytes for a request's recurrent state."""
        shard, mixers = self.shards[rank], (each.mixer for each in self.spec.stack)
        return 4 * sum(each.state_values(*map(len, shard.heads(each))) for each in mixers if isinstance(each, DeltaNet))

    def _attention_bytes(self, rank: int, windowed: bool) -> int:
        shard, mixers = self.shards[rank], (each.mixer for each in self.spec.stack)
        layers = (each for each in mixers if isinstance(each, Attention) and bool(each.window) == windowed)
        return self.spec.element_bytes * sum(each.cached_values(len(shard.heads(each)[1])) for each in layers)
