"""An EAGLE-3 head (arXiv 2503.01840): one layer that reads a token, and the target's hidden states before it."""

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.models.decoder import Decoder, DecoderWeights
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.families import family_class
from rayspec.models.forward.context import ForwardContext
from rayspec.models.forward.paged_model import Pass
from rayspec.models.heads.head import carried, fc_norm_names, load_own_or_target_matrix, skip_position_zero
from rayspec.models.specs.model_spec import Eagle, ModelSpec
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.loader import WeightLoader
from rayspec.models.weights.projection import Projection


class EagleDecoder(Decoder):
    """The EAGLE-3 head's one decoder layer, with its embedding and output head."""

    def __init__(
        self,
        tensors: Tensors,
        spec: ModelSpec,
        eagle: Eagle,
        kernels: Kernels,
        int8: bool,
        blocks: int,
        positions: int,
    ) -> None:
        self._eagle = eagle
        loader = WeightLoader.whole(tensors, spec, kernels, int8)
        family = family_class(spec.family)(loader)
        embed_tokens = load_own_or_target_matrix(loader, "embed_tokens")
        lm_head = loader.weight(Projection("lm_head", eagle.draft_vocab_size, spec.hidden_size))

        # The attention reads the token's embedding and the hidden state side by side.
        prefix = eagle.prefix
        self_attn = family.load_attention(f"{prefix}.self_attn", layer_index=0, input_size=2 * spec.hidden_size)
        self._self_attn = skip_position_zero(self_attn)
        self._mlp = family.load_feed_forward(prefix, layer_index=0)
        self._input_layernorm = family.load_norm(f"{prefix}.input_layernorm")
        self._hidden_norm = family.load_norm(f"{prefix}.hidden_norm")
        self._post_attention_layernorm = family.load_norm(f"{prefix}.post_attention_layernorm")

        weights = DecoderWeights(
            embed_tokens, layers=[], norm=family.load_norm("norm"), lm_head=lm_head, operand_dtype=loader.operand_dtype
        )
        super().__init__(spec, weights, kernels, spec.vocab_size, Ranks(), blocks, positions)

        # This has the target's token id for each id of the draft vocabulary. d2t holds the differences.
        target_ids = torch.arange(eagle.draft_vocab_size)
        if eagle.draft_vocab_size != spec.vocab_size:
            target_ids += tensors.read("d2t", (eagle.draft_vocab_size,))
        self.target_ids = target_ids.to(kernels.device)

        tensors.require_all_read(harmless=("d2t", "t2d", *_projector_tensors(spec, eagle)))

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Compute logits over the draft vocabulary, which `target_ids` maps to the target's vocabulary."""
        if self._eagle.norm_output:
            return super().logits(hidden)

        normed = torch.empty_like(hidden)
        self.kernels.add_and_norm(hidden, None, self.weights.norm, self.spec.norm_epsilon, normed)
        return super().logits(normed)

    def _compute(self, prepared: Pass) -> None:
        context = ForwardContext(self, prepared, self.weights.operand_dtype)
        attention_input = context.buffer("embedding_and_hidden_state", 2 * context.hidden_size)
        embedding_half, hidden_half = attention_input.chunk(2, dim=1)
        # A norm cannot write half of a wider matrix, so it writes to the pass's output buffer, which is still free.
        normed = prepared.hidden_states

        self._embed_tokens(context)
        context.norm_residual(self._input_layernorm, out=normed)
        self.kernels.copy(normed, embedding_half)

        # The residual stream starts again, from the input hidden states.
        self.kernels.copy(carried(self, prepared), context.residual)
        context.norm_residual(self._hidden_norm, out=normed)
        self.kernels.copy(normed, hidden_half)
        if self._eagle.norm_before_residual:
            self.kernels.copy(normed, context.residual)

        hidden_states = self._self_attn.forward(context, attention_input)
        context.all_reduce_to_residual(hidden_states)

        hidden_states = context.norm_residual(self._post_attention_layernorm)
        hidden_states = self._mlp.forward(context, hidden_states)
        context.all_reduce_to_residual(hidden_states)

        if self._eagle.norm_output:
            context.norm_residual(self.weights.norm, out=prepared.hidden_states)
        else:
            self.kernels.copy(context.current_residual(), prepared.hidden_states)


def _projector_tensors(spec: ModelSpec, eagle: Eagle) -> list[str]:
    """Return the names of the head's tensors that its `Projector` reads, beside the target."""
    names = ["fc.weight", "fc.bias"]
    if eagle.norm_before_fc:
        names.append("input_norm.weight")
    if eagle.fc_norm:
        names += fc_norm_names(spec)
    return names
