"""Says which part of a checkpoint's matrix a rank loads, and reads that part in the matrix's own format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.errors import ModelError
from rayspec.kernels.interface import Matrix
from rayspec.kernels.quantized import Quantized
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.formats import find_reader
from rayspec.models.weights.formats.stored import StoredMatrix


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
    # `target.quantize` leaves the matrix at least this many bits. Embeddings keep 8, and routers all of theirs.
    least_bits: int = 4

    @property
    def local_rows(self) -> range:
        return self.rows or range(self.outputs)

    @property
    def local_columns(self) -> range:
        return self.columns or range(self.inputs)


def read_matrix(checkpoint: Tensors, projection: Projection, spec: ModelSpec, device: torch.device) -> Matrix:
    """Read a projection's part of a matrix. A quantised checkpoint can leave some of its matrices unquantised."""
    dtype = getattr(torch, spec.dtype)
    quantization = spec.quantization
    if quantization is None and spec.target is not None:
        quantization = spec.target.quantization  # A draft head can borrow its target's matrices.

    # Files are read in runs of adjacent rows, so a range with a step is thinned out afterwards.
    rows = projection.local_rows
    adjacent_rows = range(rows.start, rows[-1] + 1)

    read_quantized = find_reader(checkpoint, projection.name)
    if quantization is None or read_quantized is None:
        shape = (projection.outputs, projection.inputs)
        matrix = checkpoint.read(f"{projection.name}.weight", shape, adjacent_rows, projection.local_columns)
        # Each tensor of a quantised GGUF file has a type of its own, and the CPU can multiply each as it is.
        if spec.quantization and spec.quantization.layout == "gguf" and device.type == "cpu":
            dtype = matrix.dtype
        return matrix[:: rows.step].to(dtype)

    stored = StoredMatrix(
        checkpoint=checkpoint,
        name=projection.name,
        quantization=quantization,
        output_size=projection.outputs,
        input_size=projection.inputs,
        rows=adjacent_rows,
        columns=projection.local_columns,
        dtype=dtype,
        device=device,
    )
    return read_quantized(stored)[:: rows.step]


def read_vocabulary_matrix(checkpoint: Tensors, name: str, spec: ModelSpec) -> Tensor:
    """Read a model's whole embedding or output head, as a dense matrix of its own on the CPU."""
    matrix = read_matrix(checkpoint, Projection(name, spec.vocab_size, spec.hidden_size), spec, torch.device("cpu"))
    if isinstance(matrix, Tensor):
        return matrix.clone()
    if isinstance(matrix, Quantized):
        raise ModelError(f"{name} is quantised in {spec.source}. Use a checkpoint in which it is not.")
    return matrix.dequantised().to(matrix.dtype)
