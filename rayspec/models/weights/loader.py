"""Loads one rank's slice of a checkpoint's matrices into the layout of a kernel back end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rayspec.kernels.interface import EXPERT_ALIGNMENT, Kernels, Weight
from rayspec.kernels.quantized import Quantized
from rayspec.models.hub.preflight import mixed_formats_error, quantized_embedding_error
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.sharding import Shard
from rayspec.models.specs.tensor_names import EMBEDDING, EMBEDDING_WEIGHT, LM_HEAD, LM_HEAD_WEIGHT
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.formats import find_reader
from rayspec.models.weights.formats.stored import StoredMatrix

_COMPARED_ROWS = 4096  # The embedding and the output head are compared this many rows at a time.


@dataclass(slots=True, frozen=True)
class Projection:
    """A linear layer in a checkpoint, whose matrix is [outputs, inputs], and the part of it that this rank loads.

    A column-parallel layer, in vLLM's terms, gives `rows`, and a row-parallel layer gives `columns`.
    """

    name: str
    outputs: int
    inputs: int
    rows: range | None = None  # The range can have a step. None stands for all the rows.
    columns: range | None = None  # None stands for all the columns.
    tensors: Tensors | None = None  # This is set if the layer is not read from the loader's own checkpoint.

    @property
    def local_rows(self) -> range:
        return self.rows or range(self.outputs)

    @property
    def local_columns(self) -> range:
        return self.columns or range(self.inputs)


@dataclass(slots=True, frozen=True)
class LoadedMatrix:
    """A weight, and the projections whose rows it holds, one after another."""

    weight: Weight
    projections: Sequence[Projection]


class EmbeddingNames(NamedTuple):
    """The matrices to load as the embedding and as the output head, without the suffix ".weight"."""

    embedding: str
    lm_head: str

    @property
    def is_tied(self) -> bool:
        return self.embedding == self.lm_head


@dataclass(slots=True)
class WeightLoader:
    """Reads one rank's weights, fuses the matrices that are multiplied together, and hands them to the kernels."""

    checkpoint: Tensors
    spec: ModelSpec
    shard: Shard
    kernels: Kernels
    int8: bool = False  # Unquantised matrices are quantised to int8 as they load.
    # The model keeps its matmuls' inputs in this type, which the kernels chose for the last row-parallel matrix.
    operand_dtype: torch.dtype = torch.float32
    matrices: list[LoadedMatrix] = field(default_factory=list)  # `weight` has loaded these. Adapters can change them.
    _staging: Tensor = field(default_factory=lambda: torch.empty(0))

    @classmethod
    def whole(cls, checkpoint: Tensors, spec: ModelSpec, kernels: Kernels, int8: bool = False) -> "WeightLoader":
        """Return a loader for a model that runs on one rank."""
        shard = Shard(rank=0, ranks=1, vocabulary=range(spec.vocab_size))
        return cls(checkpoint, spec, shard, kernels, int8)

    def weight(self, *projections: Projection) -> Weight:
        """Load the projections as one matrix, with their rows one after another."""
        weight = self._load_groups([projections], alignment=1)
        self.matrices.append(LoadedMatrix(weight, projections))
        return weight

    def expert_weights(self, experts: Sequence[Sequence[Projection]]) -> Weight:
        """Load each expert's projections in turn, all as one matrix."""
        return self._load_groups(experts, alignment=EXPERT_ALIGNMENT)

    def vector(self, name: str, size: int, part: range | None = None) -> Tensor:
        """Load a vector, or a part of it, onto the device as float32."""
        values = self.checkpoint.read(name, (size,), part)
        return values.to(self.kernels.device, torch.float32, copy=True)

    def embedding(self, name: str, embedding_size: int) -> Weight:
        """Load this rank's rows of an embedding."""
        weight = self._load_vocab_parallel(name, embedding_size)
        if weight.quant_type:
            raise quantized_embedding_error(self.spec)
        return weight

    def embedding_and_lm_head(self) -> tuple[Weight, Weight]:
        """Load this rank's rows of the embedding and of the output head. If the two are tied, they are one object."""
        names = embedding_names(self.checkpoint, self.spec)
        embedding = self.embedding(names.embedding, self.spec.hidden_size)
        if names.is_tied:
            return embedding, embedding
        return embedding, self._load_vocab_parallel(names.lm_head, self.spec.hidden_size)

    def _load_vocab_parallel(self, name: str, input_size: int) -> Weight:
        projection = Projection(name, self.spec.vocab_size, input_size, rows=self.shard.vocabulary)
        return self._load_groups([[projection]], alignment=1)

    def _load_groups(self, groups: Sequence[Sequence[Projection]], alignment: int) -> Weight:
        """Load groups of projections as one matrix. Each group is padded to a multiple of `alignment` rows."""
        first = groups[0][0]
        has_bias = f"{first.name}.bias" in self._checkpoint_of(first)

        matrices: list[Tensor | Quantized] = []
        biases: list[Tensor] = []
        for projections in groups:
            group_matrices = [self._read_matrix(projection) for projection in projections]
            matrices += group_matrices

            num_rows = sum(matrix.shape[0] for matrix in group_matrices)
            num_padding_rows = -num_rows % alignment
            if num_padding_rows > 0:
                # The padding repeats the group's first row, which is valid in any format.
                first_row = torch.zeros(num_padding_rows, dtype=torch.int64)
                matrices.append(group_matrices[0][first_row])

            if has_bias:
                biases += [self._read_bias(projection) for projection in projections]
                biases.append(biases[-1].new_zeros(num_padding_rows))

        # Ranks that split the columns sum their results, so only the rank with the first columns adds the bias.
        bias = None
        if has_bias and first.local_columns.start == 0:
            bias = torch.cat(biases)

        weight = self.kernels.weight(self._concatenate(matrices, first.name), bias, int8=self.int8)
        if first.columns is not None:
            self.operand_dtype = self.kernels.operand_dtype(weight)
        return weight

    def _checkpoint_of(self, projection: Projection) -> Tensors:
        if projection.tensors is None:
            return self.checkpoint
        return projection.tensors

    def _read_matrix(self, projection: Projection) -> Tensor | Quantized:
        """Read this rank's part of a matrix. A quantised checkpoint can leave some of its matrices unquantised."""
        checkpoint = self._checkpoint_of(projection)
        dtype = getattr(torch, self.spec.dtype)

        # Files are read in runs of adjacent rows, so a range with a step is thinned out afterwards.
        rows = projection.local_rows
        adjacent_rows = range(rows.start, rows[-1] + 1)

        read_quantized = find_reader(checkpoint, projection.name)
        if self.spec.quantization is None or read_quantized is None:
            shape = (projection.outputs, projection.inputs)
            matrix = checkpoint.read(f"{projection.name}.weight", shape, adjacent_rows, projection.local_columns)
            return matrix[:: rows.step].to(dtype)

        stored = StoredMatrix(
            checkpoint=checkpoint,
            name=projection.name,
            quantization=self.spec.quantization,
            output_size=projection.outputs,
            input_size=projection.inputs,
            rows=adjacent_rows,
            columns=projection.local_columns,
            dtype=dtype,
            device=self.kernels.device,
        )
        return read_quantized(stored)[:: rows.step]

    def _read_bias(self, projection: Projection) -> Tensor:
        bias = self._checkpoint_of(projection).read(f"{projection.name}.bias", (projection.outputs,))
        rows = projection.local_rows
        return bias[rows.start : rows.stop : rows.step]

    def _concatenate(self, matrices: list[Tensor | Quantized], name: str) -> Tensor | Quantized:
        """Join matrices along their rows. They must all be dense, or all be quantised in the same way."""
        if len(matrices) == 1:
            return matrices[0]

        dense = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
        quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
        if not quantized:
            return self._concatenate_dense(dense)

        if dense or not all(_has_same_format(matrix, quantized[0]) for matrix in quantized):
            raise mixed_formats_error(self.spec, name)
        return Quantized.stacked(quantized)

    def _concatenate_dense(self, matrices: list[Tensor]) -> Tensor:
        """Join matrices in a reused buffer. Faulting in fresh pages for each layer would double loading time."""
        first = matrices[0]
        num_elements = sum(matrix.numel() for matrix in matrices)

        has_same_type = self._staging.dtype == first.dtype and self._staging.device == first.device
        if num_elements > len(self._staging) or not has_same_type:
            self._staging = first.new_empty(num_elements)

        out = self._staging[:num_elements].view(-1, first.shape[1])
        return torch.cat(matrices, out=out)


def embedding_names(checkpoint: Tensors, spec: ModelSpec) -> EmbeddingNames:
    """Choose the matrices to load as the embedding and as the output head.

    As in transformers, the checkpoint outranks `tie_word_embeddings`: two matrices that differ are not tied.
    """
    if not spec.tied_embeddings:
        return EmbeddingNames(EMBEDDING, LM_HEAD)
    if LM_HEAD_WEIGHT not in checkpoint:
        return EmbeddingNames(EMBEDDING, EMBEDDING)
    if EMBEDDING_WEIGHT not in checkpoint:
        return EmbeddingNames(LM_HEAD, LM_HEAD)

    shape = (spec.vocab_size, spec.hidden_size)
    for start in range(0, spec.vocab_size, _COMPARED_ROWS):
        rows = range(start, min(start + _COMPARED_ROWS, spec.vocab_size))
        embedding_rows = checkpoint.read(EMBEDDING_WEIGHT, shape, rows)
        lm_head_rows = checkpoint.read(LM_HEAD_WEIGHT, shape, rows)
        if not torch.equal(embedding_rows, lm_head_rows):
            return EmbeddingNames(EMBEDDING, LM_HEAD)
    return EmbeddingNames(EMBEDDING, EMBEDDING)


def _has_same_format(matrix: Quantized, other: Quantized) -> bool:
    return matrix.quant_type == other.quant_type and torch.equal(matrix.groups, other.groups)
