"""Loads one rank's slice of a checkpoint's matrices into the layout of a kernel back end."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.conversions import round_as_asked
from rayspec.kernels.interface import EXPERT_ALIGNMENT, Kernels, Matrix
from rayspec.kernels.quantized import Quantized
from rayspec.kernels.weight import FusedWeight, Weight
from rayspec.models.hub.preflight import mixed_formats_error, quantized_embedding_error
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.sharding import Shard
from rayspec.models.specs.tensor_names import EMBEDDING, EMBEDDING_WEIGHT, LM_HEAD, LM_HEAD_WEIGHT
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.projection import Projection, read_matrix

_COMPARED_ROWS = 4096  # The embedding and the output head are compared this many rows at a time.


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
    int8: bool = False  # See `ModelPlan.int8`.
    quantize: str = "none"  # This is the setting `target.quantize`.
    # The model keeps its matmuls' inputs in this type, which the kernels chose for the last row-parallel matrix.
    operand_dtype: torch.dtype = torch.float32
    matrices: list[LoadedMatrix] = field(default_factory=list)  # Adapters can change these.
    _staging: Tensor = field(default_factory=lambda: torch.empty(0))

    @classmethod
    def whole(cls, checkpoint: Tensors, spec: ModelSpec, kernels: Kernels, int8: bool = False) -> "WeightLoader":
        """Return a loader for a model that runs on one rank."""
        shard = Shard(rank=0, ranks=1, vocabulary=range(spec.vocab_size))
        return cls(checkpoint, spec, shard, kernels, int8)

    def weight(self, *projections: Projection) -> Weight:
        """Load projections that have one format as one matrix, with their rows one after another."""
        return self._weight_of(projections, [self._read_matrix(projection) for projection in projections])

    def fused_weight(self, *projections: Projection) -> FusedWeight:
        """Load projections that multiply the same input. Neighbours that have one format become one matrix."""
        matrices = [self._read_matrix(projection) for projection in projections]
        return tuple(self._weight_of(projections[run], matrices[run]) for run in _runs_of_one_format(matrices))

    def expert_weights(self, experts: Sequence[Sequence[Projection]]) -> FusedWeight:
        """Load each expert's projections in turn, all as one matrix, or as one for each run of one format."""
        matrices = [[self._read_matrix(projection) for projection in expert] for expert in experts]
        weights = []
        for run in _runs_of_one_format(matrices[0]):
            run_matrices = [of_expert[run] for of_expert in matrices]
            weights.append(self._join([expert[run] for expert in experts], run_matrices, EXPERT_ALIGNMENT))
        return tuple(weights)

    def vector(self, name: str, size: int, part: range | None = None) -> Tensor:
        """Load a vector, or a part of it, onto the device as float32."""
        values = self.checkpoint.read(name, (size,), part)
        return values.to(self.kernels.device, torch.float32, copy=True)

    def embedding(self, projection: Projection) -> Weight:
        """Load a matrix whose rows are looked up."""
        matrix = self._read_matrix(projection)
        if isinstance(matrix, Quantized):
            raise quantized_embedding_error(self.spec)
        if isinstance(matrix, BlockMatrix) and not self.kernels.has_block_types:
            matrix = matrix.dequantised().to(matrix.dtype)
        return self._join([[projection]], [[matrix]])

    def embedding_and_lm_head(self) -> tuple[Weight, Weight]:
        """Load this rank's rows of the embedding and of the output head. If the two are tied, they are one object."""
        names = embedding_names(self.checkpoint, self.spec)
        embedding = self.embedding(self.vocab_parallel(names.embedding, self.spec.hidden_size))
        if names.is_tied:
            return embedding, embedding

        lm_head = self.vocab_parallel(names.lm_head, self.spec.hidden_size)
        return embedding, self._join([[lm_head]], [[self._read_matrix(lm_head)]])

    def vocab_parallel(self, name: str, input_size: int) -> Projection:
        """Describe this rank's rows of a matrix that has a row for each token."""
        return Projection(name, self.spec.vocab_size, input_size, rows=self.shard.vocabulary, least_bits=8)

    def _weight_of(self, projections: Sequence[Projection], matrices: Sequence[Matrix]) -> Weight:
        weight = self._join([projections], [matrices])
        self.matrices.append(LoadedMatrix(weight, projections))
        return weight

    def _join(
        self, groups: Sequence[Sequence[Projection]], matrices: Sequence[Sequence[Matrix]], alignment: int = 1
    ) -> Weight:
        """Make one weight of groups of projections. Each group is padded to a multiple of `alignment` rows."""
        first = groups[0][0]
        has_bias = f"{first.name}.bias" in self._checkpoint_of(first)

        parts: list[Matrix] = []
        biases: list[Tensor] = []
        for projections, group_matrices in zip(groups, matrices, strict=True):
            parts += group_matrices

            num_rows = sum(matrix.shape[0] for matrix in group_matrices)
            num_padding_rows = -num_rows % alignment
            if num_padding_rows > 0:
                # The padding repeats the group's first row, which is valid in any format.
                first_row = torch.zeros(num_padding_rows, dtype=torch.int64)
                parts.append(group_matrices[0][first_row])

            if has_bias:
                biases += [self._read_bias(projection) for projection in projections]
                biases.append(biases[-1].new_zeros(num_padding_rows))

        # Ranks that split the columns sum their results, so only the rank with the first columns adds the bias.
        bias = None
        if has_bias and first.local_columns.start == 0:
            bias = torch.cat(biases)

        weight = self.kernels.weight(self._concatenate(parts, first.name), bias, int8=self.int8)
        if first.columns is not None:
            self.operand_dtype = self.kernels.operand_dtype(weight)
        return weight

    def _checkpoint_of(self, projection: Projection) -> Tensors:
        if projection.tensors is None:
            return self.checkpoint
        return projection.tensors

    def _read_matrix(self, projection: Projection) -> Matrix:
        """Read this rank's part of a matrix, and round it if `quantize` asks for that."""
        matrix = read_matrix(self._checkpoint_of(projection), projection, self.spec, self.kernels.device)
        if isinstance(matrix, Tensor):
            return round_as_asked(matrix, self.quantize, projection.least_bits)
        return matrix

    def _read_bias(self, projection: Projection) -> Tensor:
        bias = self._checkpoint_of(projection).read(f"{projection.name}.bias", (projection.outputs,))
        rows = projection.local_rows
        return bias[rows.start : rows.stop : rows.step]

    def _concatenate(self, matrices: list[Matrix], name: str) -> Matrix:
        """Join matrices of one format along their rows."""
        first = matrices[0]
        if len(matrices) == 1:
            return first
        if not all(_have_one_format(first, matrix) for matrix in matrices):
            raise mixed_formats_error(self.spec, name)

        parts: list[Any] = matrices  # They all have the class of the first.
        if isinstance(first, Tensor):
            return self._concatenate_dense(parts)
        return type(first).stacked(parts)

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


def _have_one_format(matrix: Matrix, other: Matrix) -> bool:
    if isinstance(matrix, Tensor) and isinstance(other, Tensor):
        return matrix.dtype == other.dtype
    if isinstance(matrix, Quantized) and isinstance(other, Quantized):
        return matrix.has_format_of(other)
    return isinstance(matrix, BlockMatrix) and isinstance(other, BlockMatrix) and matrix.has_format_of(other)


def _runs_of_one_format(matrices: Sequence[Matrix]) -> list[slice]:
    starts = [0]
    for index in range(1, len(matrices)):
        if not _have_one_format(matrices[index - 1], matrices[index]):
            starts.append(index)
    return [slice(start, end) for start, end in itertools.pairwise([*starts, len(matrices)])]
