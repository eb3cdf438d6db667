"""A target's own multi-token prediction head (arXiv 2412.19437), in Qwen3.5's layout.

The head joins a token's embedding with the target's final hidden state before that token, and runs one attention
layer of the target's family.
"""

import dataclasses

from torch import Tensor

from rayspec.errors import ModelError
from rayspec.kernels.interface import Kernels
from rayspec.models.decoder import Decoder, DecoderWeights
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.families import family_class
from rayspec.models.forward.context import ForwardContext
from rayspec.models.forward.paged_model import Pass
from rayspec.models.heads.head import carried, skip_position_zero
from rayspec.models.hub.sources.source import ModelSource
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.layers.layer import PreNormLayer
from rayspec.models.specs.model_spec import Attention, ModelSpec
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.specs.sharding import shards
from rayspec.models.specs.tensor_names import MTP_PREFIX
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.models.weights.loader import WeightLoader
from rayspec.models.weights.projection import Projection


def has_mtp(target: ModelSpec, source: ModelSource) -> bool:
    """Return whether the target has an MTP head. Quantising or fine-tuning can drop a head that the config names."""
    if target.mtp_layers != 1:
        return False

    tensor_names = source.tensor_names()
    if tensor_names is None:
        return True  # Until the weights are downloaded, only the config can tell.
    return any(name.startswith("mtp.fc.") for name in tensor_names)


def describe_mtp(target: ModelSpec, source: ModelSource) -> ModelSpec:
    """Describe a target's MTP head as a model of one layer, with the target's own files."""
    if not has_mtp(target, source):
        raise ModelError(
            f"draft.model is mtp, but {target.source} has no MTP head of one layer in Qwen3.5's layout. "
            "Name a draft model or a draft head, or use ngram."
        )
    attention_layer = next(layer for layer in target.stack if isinstance(layer.mixer, Attention))
    return dataclasses.replace(target, stack=(attention_layer,), target=target)


class MtpDecoder(Decoder):
    """The MTP head's one decoder layer, with the target's embedding and output head."""

    def __init__(self, plan: ModelPlan, kernels: Kernels, blocks: int) -> None:
        spec = plan.spec
        checkpoint = Checkpoint.of(spec)
        (shard,) = shards(spec, ranks=1, vocab_size=plan.vocab_size)
        loader = WeightLoader(checkpoint, spec, shard, kernels, plan.int8)
        family = family_class(spec.family)(loader)

        embed_tokens, lm_head = loader.embedding_and_lm_head()
        self._pre_fc_norm_embedding = family.load_norm("mtp.pre_fc_norm_embedding")
        self._pre_fc_norm_hidden = family.load_norm("mtp.pre_fc_norm_hidden")
        self._fc = loader.weight(Projection("mtp.fc", spec.hidden_size, 2 * spec.hidden_size))

        layer = family.load_layer("mtp.layers.0", layer_index=0)
        assert isinstance(layer, PreNormLayer) and isinstance(layer.mixer, SelfAttention)
        layer = dataclasses.replace(layer, mixer=skip_position_zero(layer.mixer))

        weights = DecoderWeights(embed_tokens, [layer], family.load_norm("mtp.norm"), lm_head, loader.operand_dtype)
        checkpoint.require_all_read(harmless=(), under=MTP_PREFIX)
        super().__init__(spec, weights, kernels, plan.vocab_size, Ranks(), blocks, plan.max_positions)

    def _compute(self, prepared: Pass) -> None:
        context = ForwardContext(self, prepared, self.weights.operand_dtype)
        fc_input = context.buffer("embedding_and_hidden_state", 2 * context.hidden_size)
        embedding_half, hidden_half = fc_input.chunk(2, dim=1)

        self._embed_tokens(context)
        self._norm_into_half(context, context.residual, self._pre_fc_norm_embedding, embedding_half)
        self._norm_into_half(context, carried(self, prepared), self._pre_fc_norm_hidden, hidden_half)

        self.kernels.linear(self._fc, fc_input, context.residual)
        self._run_layers(context)

    def _norm_into_half(self, context: ForwardContext, x: Tensor, weight: Tensor, half: Tensor) -> None:
        """A norm cannot write half of a wider matrix, so it writes to the pass's output buffer, which is still free."""
        normed = context.rms_norm(x, weight, out=context.prepared.hidden_states)
        self.kernels.copy(normed, half)
