"""What one worker is to load, and the memory that this takes. It needs no torch, so the coordinator can keep it."""

from dataclasses import dataclass

from rayspec.models.specs.kv_cache_spec import BlockKind, HiddenStateSpec, KVCacheSpec, layer_cache_specs
from rayspec.models.specs.length_file import LengthFile
from rayspec.models.specs.model_spec import ModelSpec, Quantization
from rayspec.models.specs.sharding import Shard, shards
from rayspec.protocol import BLOCK_SIZE, ProposerSpec, Vocabulary

LEAST_STATES = 3  # A GPU's warm-up needs this many state slots.

# A quantised weight of so many bits takes this many bytes, with its share of the scales.
_QUANTIZED_WEIGHT_BYTES = {4: 0.57, 8: 1.04}
_FLOAT32_BYTES = 4
_GGUF_GROWTH = 1.03  # The C kernels store the 6-bit scales of ggml's K types in whole bytes.
# With `target.quantize`, a weight takes this many bytes. A GPU has wider scales than the CPU, which takes a tenth less.
_ROUNDED_WEIGHT_BYTES = {"int4": 0.625, "int8": 1.125}


@dataclass(slots=True, frozen=True)
class HybridCachePlan:
    """How many window blocks or state slots a target gets, for a given number of full-attention blocks."""

    least: int
    most: int  # The scheduler could not use more than this many.
    per_block: float  # Between those limits, the target gets this many for each full-attention block.


@dataclass(slots=True, frozen=True)
class Drafter:
    """A draft checkpoint, and the proposer that runs it."""

    spec: ModelSpec
    proposer: ProposerSpec
    vocabulary: Vocabulary | None = None  # This is set only if the drafter's tokenizer is not the target's.


@dataclass(slots=True, frozen=True)
class Models:
    """The models that an engine's settings name, before they are given devices."""

    target: ModelSpec
    drafter: Drafter | None
    vocab_size: int  # Both the tokenizer and the target know the token ids below this.
    length_head: LengthFile | None = None
    reward: ModelSpec | None = None


@dataclass(slots=True, frozen=True)
class ModelPlan:
    """A model, with the devices and the options with which its workers run it."""

    spec: ModelSpec
    device: str
    threads: int
    vocab_size: int  # Token ids from here on are padding, and are never sampled.
    max_positions: int
    ranks: int = 1  # This is the tensor-parallel size.
    int8: bool = False  # A drafter's weights are rounded to int8 as they load, with a scale for each output.
    quantize: str = "none"  # This is the setting `target.quantize`.
    cublas: bool = False
    kernels: str = "auto"  # This is the setting `target.kernels`.
    max_rows: int = 2560  # One pass on a GPU has at most this many rows. A larger step is cut into several passes.
    max_sequences: int = 128  # A draft model on a GPU is warmed up to draft for this many sequences at once.
    activations: str = "float32"  # On the CPU, activations have this type as they multiply the weights that allow it.
    length_head: str | None = None  # This file holds a length head that reads this model's hidden state.
    learns_lengths: bool = False  # There is no length head, so a probe learns from this model's hidden state.
    # This is set in a draft model's own plan, and in the plan of a target whose hidden states the drafter reads.
    drafter: Drafter | None = None
    # Without a hybrid cache, sliding windows keep all their tokens, and use the ids of the full-attention blocks.
    hybrid_cache: HybridCachePlan | None = None
    window: int = 0  # A draft model reads at most this many tokens of a request. Zero stands for all of them.
    adapters_in_graphs: bool = False  # On a GPU, every graph has the LoRA kernels from the first adapter on.

    @property
    def shards(self) -> list[Shard]:
        return shards(self.spec, self.ranks, self.vocab_size)

    def weight_bytes(self) -> int:
        """Estimate the memory that one rank's weights take."""
        spec = self.spec
        if spec.fallback:
            return self._fallback_weight_bytes()

        num_parameters = _num_parameters(spec)
        if self.quantize != "none":
            return self._rounded_weight_bytes() // self.ranks
        if spec.quantization is None:
            return int(num_parameters * self._element_bytes) // self.ranks
        if spec.quantization.layout == "gguf":
            return self._gguf_weight_bytes(spec.quantization) // self.ranks

        num_quantized = spec.layer_parameters()
        if spec.quantization.layout == "mxfp4":
            num_quantized = spec.expert_parameters()
        unquantized_bytes = (num_parameters - num_quantized) * self._element_bytes
        quantized_bytes = num_quantized * _QUANTIZED_WEIGHT_BYTES[spec.quantization.bits]
        return int(unquantized_bytes + quantized_bytes) // self.ranks

    def hybrid_blocks_for(self, blocks: int) -> int:
        """Return the number of window blocks or state slots beside so many full-attention blocks.

        The result is zero if the plan has no hybrid cache.
        """
        if self.hybrid_cache is None:
            return 0
        proportional = int(blocks * self.hybrid_cache.per_block)
        return max(self.hybrid_cache.least, min(self.hybrid_cache.most, proportional))

    def cache_specs(self, rank: int) -> list[KVCacheSpec]:
        """List all that one rank caches: a spec for each layer and, in a draft head, the target's hidden states."""
        specs = list(layer_cache_specs(self.spec, self.shards[rank]).values())
        if self.spec.target is not None:
            specs.append(HiddenStateSpec(self.spec.hidden_size))
        return specs

    def cache_bytes(self, blocks: int, rank: int) -> int:
        """Return the memory of one rank's cache, with this many full-attention blocks and their hybrid blocks."""
        num_hybrid_blocks = self.hybrid_blocks_for(blocks) or blocks
        full_attention_bytes = self._block_bytes(rank, BlockKind.FULL_ATTENTION)
        hybrid_bytes = self._block_bytes(rank, BlockKind.WINDOW, BlockKind.STATE_SLOT)
        return blocks * full_attention_bytes + num_hybrid_blocks * hybrid_bytes

    def kv_block_bytes(self, rank: int) -> int:
        """Return the bytes that one rank caches for one block of tokens, in all layers."""
        return self._block_bytes(rank, BlockKind.FULL_ATTENTION, BlockKind.WINDOW)

    def kv_bytes_per_token(self, rank: int) -> int:
        """Return the bytes that one rank caches for each token, in all layers."""
        return self.kv_block_bytes(rank) // BLOCK_SIZE

    def state_bytes(self, rank: int) -> int:
        """Return the bytes of one request's recurrent state on one rank."""
        return self._block_bytes(rank, BlockKind.STATE_SLOT)

    def _block_bytes(self, rank: int, *kinds: BlockKind) -> int:
        """Return the bytes of one block of each of these kinds, in all layers."""
        return sum(spec.block_bytes for spec in self.cache_specs(rank) if spec.block_kind in kinds)

    @property
    def _element_bytes(self) -> float:
        """The bytes in memory of a weight that is unquantised in the checkpoint."""
        if self.int8:
            return 1
        return _ROUNDED_WEIGHT_BYTES.get(self.quantize, self.spec.element_bytes)

    def _rounded_weight_bytes(self) -> int:
        """The embedding and the output head are rounded to int8 on the CPU. A GPU cannot look up such an embedding."""
        embedding_weight_bytes: float = self.spec.element_bytes
        if self.device == "cpu":
            embedding_weight_bytes = _ROUNDED_WEIGHT_BYTES["int8"]
        layer_bytes = self.spec.layer_parameters() * self._element_bytes
        return int(layer_bytes + self.spec.embedding_parameters * embedding_weight_bytes)

    def _gguf_weight_bytes(self, quantization: Quantization) -> int:
        """The C kernels keep a file's types. Other kernels widen most of them to int8, and a GPU its embedding too."""
        spec = self.spec
        if self.device == "cpu" and self.kernels != "torch":
            share_in_use = 1.0
            if spec.target is not None:  # An MTP head loads only a part of its target's file.
                share_in_use = _num_parameters(spec) / _num_parameters(spec.target)
            return int(quantization.stored_bytes * share_in_use * _GGUF_GROWTH)

        layer_bytes = spec.layer_parameters() * _ROUNDED_WEIGHT_BYTES[f"int{quantization.bits}"]
        return int(layer_bytes + spec.embedding_parameters * spec.element_bytes)

    def _fallback_weight_bytes(self) -> int:
        """A fallback model keeps in float32 every weight that our matmul does not take, such as experts on a GPU."""
        shape = self.spec.fallback_shape
        matmul_parameters = shape.linear_parameters
        float32_parameters = shape.other_parameters
        if self.device == "cpu":
            matmul_parameters += shape.expert_parameters
        else:
            float32_parameters += shape.expert_parameters
        return int(matmul_parameters * self._element_bytes) + float32_parameters * _FLOAT32_BYTES


def _num_parameters(spec: ModelSpec) -> int:
    return spec.layer_parameters() + spec.embedding_parameters
