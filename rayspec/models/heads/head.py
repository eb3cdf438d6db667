"""What draft heads share.

The row for token p reads the target's hidden states at the position before, and sits at position p. RoPE sees only
differences of positions. With this shift, a block of the head's cache depends on no token past the block, so the
prefix cache can share the block. Position 0 has no hidden state before it, and is never attended to.
"""

import dataclasses

import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.kernels.weight import Weight
from rayspec.models.forward.caches import allocate_cache
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.specs.kv_cache_spec import HiddenStateSpec
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.weights.checkpoint import Checkpoint, Tensors
from rayspec.models.weights.loader import WeightLoader, embedding_names
from rayspec.models.weights.projection import Projection


def carried(model: PagedModel, prepared: Pass) -> Tensor:
    """Return the buffer [rows, hidden_size] from which a head's pass reads its input hidden states.

    Before the pass, the caller puts there the target's hidden states, or the head's own from its previous pass.
    """
    return model.workspace.buffer("input_hidden_states", *prepared.hidden_states.shape)


def allocate_target_states(head: PagedModel) -> Tensor:
    """Allocate the cache [blocks, BLOCK_SIZE, hidden_size] in which a head keeps its target's hidden states."""
    cache_spec = HiddenStateSpec(head.spec.hidden_size)
    tensors = allocate_cache(head.kernels, cache_spec, num_layers=1, num_blocks=head.caches.blocks)
    return tensors["hidden_states"][0]


def skip_position_zero(attention: SelfAttention) -> SelfAttention:
    """Return the same attention, which attends to no position below 1."""
    parameters = dataclasses.replace(attention.parameters, lowest=1)
    return dataclasses.replace(attention, parameters=parameters)


def load_own_or_target_matrix(loader: WeightLoader, name: str, rows: range | None = None) -> Weight:
    """Load the head's matrix `embed_tokens` or `lm_head`. If the head lacks that matrix, load its target's."""
    spec = loader.spec
    load = loader.embedding if name == "embed_tokens" else loader.weight
    if f"{name}.weight" in loader.checkpoint:
        return load(Projection(name, spec.vocab_size, spec.hidden_size, rows=rows))

    assert spec.target is not None
    target_checkpoint = Checkpoint.of(spec.target)
    target_names = embedding_names(target_checkpoint, spec.target)
    target_name = target_names.embedding
    if name == "lm_head":
        target_name = target_names.lm_head

    projection = Projection(target_name, spec.target.vocab_size, spec.hidden_size, rows, tensors=target_checkpoint)
    return load(projection)


class Projector:
    """A head's `fc`, which projects the target's auxiliary hidden states to the head's hidden size.

    It runs beside the target, so that several times less data crosses to the drafter.
    """

    def __init__(self, tensors: Tensors, spec: ModelSpec, kernels: Kernels) -> None:
        assert spec.target is not None
        self._kernels = kernels
        self._norm_epsilon = spec.norm_epsilon

        loader = WeightLoader.whole(tensors, spec, kernels)
        input_size = len(spec.aux_layers) * spec.target.hidden_size
        self._fc = loader.weight(Projection("fc", spec.hidden_size, input_size))

        # This has a row for each run of the input that is normed by itself.
        self._norms: Tensor | None = None
        if spec.eagle is not None and spec.eagle.fc_norm:
            norms = [loader.vector(name, spec.target.hidden_size) for name in fc_norm_names(spec)]
            self._norms = torch.stack(norms)
        elif spec.eagle is not None and spec.eagle.norm_before_fc:
            self._norms = loader.vector("input_norm.weight", input_size)[None]

    def project(self, aux_hidden_states: Tensor) -> Tensor:
        """Project [rows, auxiliary layers * the target's hidden size] to [rows, the head's hidden size]."""
        num_rows = len(aux_hidden_states)
        if self._norms is not None:
            runs = aux_hidden_states.view(num_rows, *self._norms.shape)
            normed = torch.nn.functional.rms_norm(runs, self._norms.shape[1:], eps=self._norm_epsilon)
            aux_hidden_states = (normed * self._norms).flatten(1)

        projected = aux_hidden_states.new_empty(num_rows, self._fc.outputs)
        self._kernels.linear(self._fc, aux_hidden_states, projected)
        return projected


def fc_norm_names(spec: ModelSpec) -> list[str]:
    """Return the names of the weights of an EAGLE-3 head's norms, one for each auxiliary hidden state."""
    return [f"fc_norm.{index}.weight" for index in range(len(spec.aux_layers))]
