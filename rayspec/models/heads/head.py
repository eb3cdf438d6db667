"""What draft heads share.

The row for token p reads the target's features at the position before, and sits at position p. RoPE sees only
differences, and this way a block of the head's cache depends on no token past the block, so the prefix cache can share
it. Position 0 is never read.
"""

import dataclasses

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels, Weight
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.weights.checkpoint import Checkpoint, Tensors
from rayspec.models.weights.loader import Projection, WeightLoader, embedding_names


def carried(model: PagedModel, prepared: Pass) -> Tensor:
    """Where each row's features, or the state from the previous draft pass, are to be put before a pass."""
    return model.workspace.buffer("carried", *prepared.hidden.shape)


def from_position_one(layer: SelfAttention) -> SelfAttention:
    return dataclasses.replace(layer, reach=dataclasses.replace(layer.reach, lowest=1))


def own_or_targets(loader: WeightLoader, name: str, rows: range | None = None) -> Weight:
    """Load the head's `embed_tokens` or `lm_head`, or if it has none, its target's."""
    spec, target = loader.spec, loader.spec.target
    assert target is not None
    if f"{name}.weight" in loader.checkpoint:
        return loader.weight(Projection(name, spec.vocab_size, spec.hidden_size, rows))
    theirs = embedding_names(tensors := Checkpoint.of(target), target)[name == "lm_head"]
    return loader.weight(Projection(theirs, target.vocab_size, spec.hidden_size, rows, tensors=tensors))


class Projector:
    """Projects the target's features to the head's width.

    It runs beside the target, so that several times less data crosses to the drafter.
    """

    def __init__(self, tensors: Tensors, spec: ModelSpec, kernels: Kernels) -> None:
        assert spec.target is not None
        loader, width, count = WeightLoader.whole(tensors, spec, kernels), spec.target.hidden_size, len(spec.aux_layers)
        self._kernels, self._epsilon = kernels, spec.norm_epsilon
        self._weight = loader.weight(Projection("fc", spec.hidden_size, count * width))
        self._norms = None
        if spec.eagle and spec.eagle.norms_each_feature:
            self._norms = torch.stack([loader.vector(f"fc_norm.{index}.weight", width) for index in range(count)])
        elif spec.eagle and spec.eagle.norms_all_features:
            self._norms = loader.vector("input_norm.weight", count * width)[None]

    def project(self, aux_layers: Tensor) -> Tensor:
        if self._norms is not None:
            aux_layers = torch.nn.functional.rms_norm(
                aux_layers.view(len(aux_layers), *self._norms.shape), self._norms.shape[1:], eps=self._epsilon
            )
            aux_layers = (aux_layers * self._norms).flatten(1)
        self._kernels.linear(
            self._weight, aux_layers, out := aux_layers.new_empty(len(aux_layers), self._weight.outputs)
        )
        return out
