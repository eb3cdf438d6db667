"""What the readers of all formats share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.quantized import nibbles
from rayspec.models.specs.model_spec import Quantization
from rayspec.models.weights.checkpoint import Tensors


@dataclass(slots=True, frozen=True)
class Stored:
    """A quantised matrix in a checkpoint, and the part of it to read. It is unpacked on `device`, which is faster."""

    tensors: Tensors
    name: str
    scheme: Quantization
    outputs: int
    inputs: int
    rows: range
    columns: range
    dtype: torch.dtype
    device: torch.device

    def has(self, kind: str) -> bool:
        return f"{self.name}.{kind}" in self.tensors

    def shape(self, kind: str) -> tuple[int, ...]:
        return self.tensors.shape(f"{self.name}.{kind}")

    def read(self, kind: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        return self.tensors.read(f"{self.name}.{kind}", shape, *parts).to(self.device)

    def groups(self, size: int, listed: str = "") -> Tensor:
        """The group of each column: in the tensor `listed` if there is one, and otherwise by its place."""
        if listed and self.has(listed):
            return self.tensors.read(f"{self.name}.{listed}", (self.inputs,), self.columns).long()
        return torch.arange(self.columns.start, self.columns.stop) // size


def covering(part: range, size: int) -> range:
    """The pieces of this size that hold a part."""
    return range(part.start // size, -(-part.stop // size))


def cut(values: Tensor, part: range, size: int) -> Tensor:
    """Cut the columns of `part` out of the whole pieces that hold them."""
    return values[:, part.start % size : part.start % size + len(part)]


def nibbles_of(words: Tensor, part: range) -> Tensor:
    return cut(nibbles(words), part, 8)
