"""An EAGLE-3 head (arXiv 2503.01840): one layer that reads a token and the target's features before it."""

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.models.decoder import Decoder, Weights
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.families import family_class
from rayspec.models.forward.paged_model import Pass
from rayspec.models.heads.head import carried, from_position_one, own_or_targets
from rayspec.models.layers.activations import Activations
from rayspec.models.specs.model_spec import Eagle, ModelSpec
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.loader import Projection, WeightLoader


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
        loader, hidden, prefix = WeightLoader.whole(tensors, spec, kernels, int8), spec.hidden_size, eagle.prefix
        embedding = own_or_targets(loader, "embed_tokens")
        head = loader.weight(Projection("lm_head", eagle.draft_vocab_size, hidden))
        family = family_class(spec.family)(loader)
        attention = family.attention(f"{prefix}.self_attn", 0, 2 * hidden)
        self._attention = from_position_one(attention)
        self._mlp = family.feed_forward(prefix, 0)
        self._embedding_norm, self._carried_norm, self._mlp_norm = (
            family.norm(f"{prefix}.{name}") for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        weights = Weights(embedding, [], family.norm("norm"), head, loader.operand)
        super().__init__(spec, weights, kernels, spec.vocab_size, Ranks(), blocks, positions)
        self._eagle = eagle
        self.target_ids = torch.arange(eagle.draft_vocab_size)
        if eagle.draft_vocab_size != spec.vocab_size:
            self.target_ids += tensors.read("d2t", (eagle.draft_vocab_size,))  # it holds offsets
        self.target_ids = self.target_ids.to(kernels.device)
        norms = ["input_norm.weight"] * eagle.norms_all_features
        norms += [f"fc_norm.{index}.weight" for index in range(len(spec.aux_layers))] * eagle.norms_each_feature
        tensors.require_all_read(harmless=("d2t", "t2d", "fc.weight", "fc.bias", *norms))

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Compute logits over the draft vocabulary, which `target_ids` maps to the target's."""
        if not self._eagle.norms_state:
            state, hidden = hidden, torch.empty_like(hidden)
            self.kernels.add_and_norm(state, None, self.weights.final_norm, self.spec.norm_epsilon, hidden)
        return super().logits(hidden)

    def _compute(self, prepared: Pass) -> None:
        flow, kernels, eagle = Activations(self, prepared, self.weights.operand), self.kernels, self._eagle
        both = flow.buffer("both", 2 * flow.width)
        self._embed(prepared, flow.residual)
        kernels.copy(flow.normed(self._embedding_norm, prepared.hidden), both[:, : flow.width])
        kernels.copy(carried(self, prepared), flow.residual)
        kernels.copy(flow.normed(self._carried_norm, prepared.hidden), both[:, flow.width :])
        if eagle.norms_residual:
            kernels.copy(prepared.hidden, flow.residual)
        flow.add_partial(self._attention.run(flow, both))
        flow.add_partial(self._mlp.run(flow, flow.normed(self._mlp_norm)))
        if eagle.norms_state:
            flow.normed(self.weights.final_norm, prepared.hidden)
        else:
            kernels.copy(flow.current(), prepared.hidden)
