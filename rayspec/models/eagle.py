"""An EAGLE-3 head (arXiv 2503.01840): one layer that reads a token and the target's features at the position before.

The row for token p sits at position p, one later than in the paper. RoPE sees only differences, and this way a block
of the head's cache depends on no token past the block, so the prefix cache can share it. Position 0 is never read.
"""

import dataclasses

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Reach
from rayspec.models.checkpoint import Tensors
from rayspec.models.collectives import Ranks
from rayspec.models.decoder import Decoder, Weights
from rayspec.models.families import family_class
from rayspec.models.layers.activations import Activations
from rayspec.models.paged import Pass
from rayspec.models.spec import Eagle, ModelSpec
from rayspec.models.weights import HARMLESS, Projection, WeightLoader, embedding_names


class Projector:
    """Projects the target's features to the head's width.

    It runs beside the target, so that a third as much data crosses to the drafter.
    """

    def __init__(self, tensors: Tensors, spec: ModelSpec, eagle: Eagle, kernels: Kernels) -> None:
        assert spec.target is not None
        loader, width, count = WeightLoader.whole(tensors, spec, kernels), spec.target.hidden_size, len(spec.taps)
        self._kernels, self._epsilon = kernels, spec.norm_epsilon
        self._weight = loader.weight(Projection("fc", spec.hidden_size, count * width))
        self._norms = None
        if eagle.norms_each_feature:
            self._norms = torch.stack([loader.vector(f"fc_norm.{index}.weight", width) for index in range(count)])
        elif eagle.norms_all_features:
            self._norms = loader.vector("input_norm.weight", count * width)[None]

    def project(self, taps: Tensor) -> Tensor:
        if self._norms is not None:
            taps = torch.nn.functional.rms_norm(
                taps.view(len(taps), *self._norms.shape), self._norms.shape[1:], eps=self._epsilon
            )
            taps = (taps * self._norms).flatten(1)
        self._kernels.linear(self._weight, taps, out := taps.new_empty(len(taps), self._weight.outputs))
        return out


class EagleDecoder(Decoder):
    """The EAGLE-3 head's one decoder layer, with its embedding and output head.

    Before a pass, put each row's features, or the state from the previous draft pass, in `carried(prepared)`.
    """

    def __init__(
        self,
        tensors: Tensors,
        targets_tensors: Tensors,
        spec: ModelSpec,
        eagle: Eagle,
        kernels: Kernels,
        int8: bool,
        blocks: int,
        positions: int,
    ) -> None:
        assert spec.target is not None
        loader, hidden, prefix = WeightLoader.whole(tensors, spec, kernels, int8), spec.hidden_size, eagle.prefix
        if "embed_tokens.weight" in tensors:
            embedding = loader.weight(Projection("embed_tokens", spec.vocab_size, hidden))
        else:
            name = embedding_names(targets_tensors, spec.target)[0]
            embedding = loader.weight(Projection(name, spec.target.vocab_size, hidden, tensors=targets_tensors))
        head, family = (
            loader.weight(Projection("lm_head", eagle.draft_vocab_size, hidden)),
            family_class(spec.family)(loader),
        )
        attention = family.attention(f"{prefix}.self_attn", 0, 2 * hidden)
        self._attention, self._mlp = (
            dataclasses.replace(attention, reach=Reach(lowest=1)),
            family.feed_forward(prefix, 0),
        )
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
        norms += [f"fc_norm.{index}.weight" for index in range(len(spec.taps))] * eagle.norms_each_feature
        tensors.require_all_read(harmless=("d2t", "t2d", "fc.weight", "fc.bias", *HARMLESS, *norms))

    def carried(self, prepared: Pass) -> Tensor:
        return self.workspace.buffer("carried", *prepared.hidden.shape)

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Compute logits over the draft vocabulary, which `target_ids` maps to the target's."""
        if not self._eagle.norms_state:
            state, hidden = hidden, torch.empty_like(hidden)
            self.kernels.add_and_norm(state, None, self.weights.final_norm, self.spec.norm_epsilon, hidden)
        return super().logits(hidden)

    def _compute(self, prepared: Pass) -> None:
        flow, kernels, eagle = Activations(self, prepared, self.weights.operand), self.kernels, self._eagle
        both, carried = flow.buffer("both", 2 * flow.width), self.carried(prepared)
        self._embed(prepared, flow.residual)
        kernels.copy(flow.normed(self._embedding_norm, prepared.hidden), both[:, : flow.width])
        kernels.copy(carried, flow.residual)
        kernels.copy(flow.normed(self._carried_norm, prepared.hidden), both[:, flow.width :])
        if eagle.norms_residual:
            kernels.copy(prepared.hidden, flow.residual)
        flow.add_partial(self._attention.run(flow, both))
        flow.add_partial(self._mlp.run(flow, flow.normed(self._mlp_norm)))
        if eagle.norms_state:
            flow.normed(self.weights.final_norm, prepared.hidden)
        else:
            kernels.copy(flow.current(), prepared.hidden)
