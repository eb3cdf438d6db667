"""The tensors of a loaded model, without their values. Later weights and adapters are checked against them."""

from dataclasses import dataclass


@dataclass(slots=True, frozen=True)
class TensorManifest:
    tensors: dict[str, tuple[tuple[int, ...], str]]  # by name: the shape and the dtype
    tied: bool  # the embedding is also the output head
    matrices: dict[str, tuple[int, int]]  # see `Adapters.shapes`
