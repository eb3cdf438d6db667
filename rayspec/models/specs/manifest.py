"""The tensors of a loaded model, without their values. Later weights and adapters are checked against this list."""

from dataclasses import dataclass
from typing import NamedTuple


class TensorMetadata(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # This is torch's name for the type, such as "bfloat16".


@dataclass(slots=True, frozen=True)
class TensorManifest:
    tensors: dict[str, TensorMetadata]  # The keys are the tensors' names.
    tied: bool  # The embedding is also the output head.
    matrices: dict[str, tuple[int, int]]  # Each matrix that an adapter can change has its (outputs, inputs) here.
