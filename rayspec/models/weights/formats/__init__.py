"""How quantised checkpoints store a matrix. To add a format, write its reader and name the reader in `READERS`."""

from collections.abc import Callable

from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.quantized import Quantized
from rayspec.models.weights.checkpoint import Tensors
from rayspec.models.weights.formats.awq_gptq import read_awq_or_gptq
from rayspec.models.weights.formats.gguf import GGUF_READERS
from rayspec.models.weights.formats.mxfp4 import read_mxfp4
from rayspec.models.weights.formats.scaled import read_eight_bit, read_packed
from rayspec.models.weights.formats.stored import StoredMatrix

Reader = Callable[[StoredMatrix], Quantized | BlockMatrix]

# A matrix's format shows in its tensors, since a checkpoint can mix formats. Each key is the suffix of such a tensor.
READERS: dict[str, Reader] = {
    "qweight": read_awq_or_gptq,
    "weight_packed": read_packed,
    "weight_scale": read_eight_bit,
    "weight_scale_inv": read_eight_bit,
    "blocks": read_mxfp4,
    **GGUF_READERS,
}


def find_reader(checkpoint: Tensors, matrix_name: str) -> Reader | None:
    """Return the reader of a matrix's format, or None if the matrix is not quantised."""
    for suffix, reader in READERS.items():
        if f"{matrix_name}.{suffix}" in checkpoint:
            return reader
    return None
