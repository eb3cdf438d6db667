"""Loads one rank's slice of a checkpoint's matrices into the layout of a kernel back end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rayspec.kernels.interface import EXPERT_ALIGNMENT, Kernels, Weight
from rayspec.kernels.quantized import Quantized
from rayspec.models.hub.preflight import quantised_embedding, unlike_parts
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.sharding import Shard
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.formats.awq_gptq import read_awq_or_gptq
from rayspec.models.weights.formats.mxfp4 import read_mxfp4
from rayspec.models.weights.formats.scaled import read_eight_bits, read_packed
from rayspec.models.weights.formats.stored import Stored

_COMPARED_ROWS = 4096
# By the tensor that shows the format. A checkpoint can mix formats, and leave some matrices unquantised.
_READERS = {
    "qweight": read_awq_or_gptq,
    "weight_packed": read_packed,
    "weight_scale": read_eight_bits,
    "weight_scale_inv": read_eight_bits,
    "blocks": read_mxfp4,
}


@dataclass(slots=True, frozen=True)
class Projection:
    """A stored matrix, and this rank's part of it."""

    name: str
    outputs: int
    inputs: int
    rows: range | None = None  # it can have a step
    columns: range | None = None
    tensors: Tensors | None = None  # if they are not the loader's own


@dataclass(slots=True)
class WeightLoader:
    checkpoint: Tensors
    spec: ModelSpec
    shard: Shard
    kernels: Kernels
    int8: bool = False
    operand: torch.dtype = torch.float32  # the type of what multiplies the last matrix with split columns
    matrices: list[tuple[Weight, Sequence[Projection]]] = field(default_factory=list)  # that `weight` has loaded
    _staging: Tensor = field(default_factory=lambda: torch.empty(0))

    @classmethod
    def whole(cls, checkpoint: Tensors, spec: ModelSpec, kernels: Kernels, int8: bool = False) -> "WeightLoader":
        """A loader for a model on one rank."""
        return cls(checkpoint, spec, Shard(0, 1, range(spec.vocab_size)), kernels, int8)

    def weight(self, *projections: Projection) -> Weight:
        """Load the projections as one matrix, with their rows one after another."""
        self.matrices.append((weight := self.stacked([projections], alignment=1), projections))
        return weight

    def stacked(self, experts: Sequence[Sequence[Projection]], alignment: int = EXPERT_ALIGNMENT) -> Weight:
        """Load each expert's projections in turn, as one matrix."""
        matrices, biases, first = list[Tensor | Quantized](), list[Tensor](), experts[0][0]
        # Ranks that split the columns sum their results, so only the first adds the bias.
        shared = first.columns is not None and first.columns.start > 0
        for projections in experts:
            matrices += (own := [self._matrix(each) for each in projections])
            padding = -sum(each.shape[0] for each in own) % alignment
            matrices += [own[0][torch.zeros(padding, dtype=torch.int64)]] if padding else []
            if f"{first.name}.bias" in (first.tensors or self.checkpoint):
                biases += [*map(self._bias, projections)]
                biases.append(biases[-1].new_zeros(padding))
        bias = torch.cat(biases) if biases and not shared else None
        weight = self.kernels.weight(self._joined(matrices, first.name), bias, int8=self.int8)
        self.operand = self.operand if first.columns is None else self.kernels.operand_dtype(weight)
        return weight

    def vector(self, name: str, size: int, part: range | None = None) -> Tensor:
        return self.checkpoint.read(name, (size,), part).to(self.kernels.device, torch.float32, copy=True)

    def embedding(self, name: str, width: int) -> Weight:
        weight = self._by_token(name, width)
        if weight.quant_type:
            raise quantised_embedding(self.spec)
        return weight

    def embedding_and_head(self) -> tuple[Weight, Weight]:
        (name, head), spec = embedding_names(self.checkpoint, self.spec), self.spec
        embedding = self.embedding(name, spec.hidden_size)
        if head == name:
            return embedding, embedding
        return embedding, self._by_token(head, spec.hidden_size)

    def _by_token(self, name: str, width: int) -> Weight:
        return self.stacked([[Projection(name, self.spec.vocab_size, width, self.shard.vocabulary)]], alignment=1)

    def _matrix(self, projection: Projection) -> Tensor | Quantized:
        name = projection.name
        shape = projection.outputs, projection.inputs
        tensors = projection.tensors or self.checkpoint
        rows, columns = projection.rows or range(shape[0]), projection.columns or range(shape[1])
        dtype, scheme, run = getattr(torch, self.spec.dtype), self.spec.quantization, range(rows.start, rows[-1] + 1)
        read = next((read for kind, read in _READERS.items() if f"{name}.{kind}" in tensors), None)
        if scheme and read:
            return read(Stored(tensors, name, scheme, *shape, run, columns, dtype, self.kernels.device))[:: rows.step]
        return tensors.read(f"{name}.weight", shape, run, columns)[:: rows.step].to(dtype)

    def _bias(self, projection: Projection) -> Tensor:
        rows = projection.rows or range(projection.outputs)
        bias = (projection.tensors or self.checkpoint).read(f"{projection.name}.bias", (projection.outputs,))
        return bias[rows.start : rows.stop : rows.step]

    def _joined(self, matrices: list[Any], name: str) -> Tensor | Quantized:
        """Concatenate the parts.

        Reuses one buffer: faulting in fresh pages for each layer would double the loading time.
        """
        first = matrices[0]
        if len(matrices) == 1:
            return first
        if any(isinstance(each, Quantized) for each in matrices):
            alike = all(isinstance(each, Quantized) and each.quant_type == first.quant_type for each in matrices)
            if not (alike and all(torch.equal(each.groups, first.groups) for each in matrices)):
                raise unlike_parts(self.spec, name)
            return Quantized.stacked(matrices)
        size = sum(matrix.numel() for matrix in matrices)
        if size > len(self._staging) or (self._staging.dtype, self._staging.device) != (first.dtype, first.device):
            self._staging = first.new_empty(size)
        return torch.cat(matrices, out=self._staging[:size].view(-1, first.shape[1]))


def embedding_names(checkpoint: Tensors, spec: ModelSpec) -> tuple[str, str]:
    """The matrices to load as the embedding and as the output head.

    As in transformers, the checkpoint outranks `tie_word_embeddings`: two matrices that differ are not tied.
    """
    embedding, head, shape = "model.embed_tokens", "lm_head", (spec.vocab_size, spec.hidden_size)
    if not spec.tied_embeddings:
        return embedding, head
    if f"{head}.weight" not in checkpoint:
        return embedding, embedding
    if f"{embedding}.weight" not in checkpoint:
        return head, head
    for start in range(0, spec.vocab_size, _COMPARED_ROWS):
        rows = range(start, min(start + _COMPARED_ROWS, spec.vocab_size))
        if not torch.equal(*(checkpoint.read(f"{name}.weight", shape, rows) for name in (embedding, head))):
            return embedding, head
    return embedding, embedding
