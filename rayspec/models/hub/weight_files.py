"""Files of named tensors: their interface, and the readers of safetensors and of torch's own format.

The router imports this module and needs no torch, so torch is imported only when a tensor is read.
"""

import pickle
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from rayspec.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor


class WeightFile(ABC):
    """A file of tensors, which have the names and the layouts that transformers gives them.

    The file is mapped into memory when it is first used, and again whenever it is used after `close`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def read(self, name: str, slices: tuple[slice, ...] = ()) -> "Tensor":
        """Read a tensor, or these slices of its first dimensions. The result may be a view of the file."""

    @abstractmethod
    def close(self) -> None:
        """Drop the mapping of the file. The tensors that have been read stay valid."""

    def _unreadable_error(self, cause: Exception) -> ModelError:
        return ModelError(f"Cannot read {self.path} ({cause}). Delete it and download it again.")


class SafetensorsFile(WeightFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._mapping: safe_open | None = None

    def names(self) -> list[str]:
        with self._map(framework="numpy") as mapping:  # The framework "pt" would import torch.
            return list(mapping.keys())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._open().get_slice(name).get_shape())

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> "Tensor":
        stored = self._open().get_slice(name)
        if not slices:
            return stored[...]
        return stored[slices]

    def close(self) -> None:
        self._mapping = None

    def _open(self) -> safe_open:
        if self._mapping is None:
            self._mapping = self._map(framework="pt")
        return self._mapping

    def _map(self, framework: str) -> safe_open:
        try:
            return safe_open(self.path, framework=framework)
        except (SafetensorError, OSError, RuntimeError) as error:
            raise self._unreadable_error(error) from error


class TorchFile(WeightFile):
    """A file that `torch.save` wrote. Nothing in the file but tensors is unpickled."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._tensors: dict[str, Tensor] | None = None

    def names(self) -> list[str]:
        return list(self._open())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._open()[name].shape)

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> "Tensor":
        return self._open()[name][slices]

    def close(self) -> None:
        self._tensors = None

    def _open(self) -> dict[str, "Tensor"]:
        import torch

        if self._tensors is None:
            try:
                self._tensors = dict(torch.load(self.path, "cpu", weights_only=True, mmap=True))
            except (OSError, RuntimeError, pickle.UnpicklingError) as error:
                raise self._unreadable_error(error) from error
        return self._tensors


def open_weight_file(path: Path) -> WeightFile:
    """Return the reader for a file that `save_pretrained` wrote."""
    if path.suffix == ".bin":
        return TorchFile(path)
    return SafetensorsFile(path)
