"""Reads slices of tensors from safetensors and torch files."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rayspec.errors import ModelError
from rayspec.models.hub.preflight import files_of, text_name
from rayspec.models.specs.leftovers import is_leftover
from rayspec.models.specs.model_spec import ModelSpec

_MAPPED_BYTES = 256 << 20  # a mapped page stays resident until its file is closed
_STACKED_SUFFIXES = {"weight": "", "weight_scale_inv": "_scale_inv"}


class Tensors(Protocol):
    """What a loader needs of a checkpoint."""

    def __contains__(self, tensor: str) -> bool: ...

    def shape(self, tensor: str) -> tuple[int, ...]: ...

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor: ...

    def require_all_read(self, harmless: tuple[str, ...], under: str = "") -> None: ...


class _Pickled(dict[str, Tensor]):
    """A torch file, read as `safe_open` reads its own. Nothing in it but tensors is unpickled."""

    def __init__(self, path: Path) -> None:
        super().__init__(torch.load(path, "cpu", weights_only=True, mmap=True))

    def get_slice(self, name: str) -> Tensor:
        return self[name]


class Checkpoint:
    """The tensors of some weight files. One that several files have comes from the last.

    The text decoder of a multimodal model has the tensor names that it would have by itself.
    """

    def __init__(self, name: str, files: list[Path], multimodal: bool = False) -> None:
        self.name = name
        self._mapped: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self._stored = {text_name(key): (path, key) for path in files for key in self._open(path).keys()}  # noqa: SIM118
        self._unread = {
            new for new, (_, key) in self._stored.items() if new != key or not multimodal or key.startswith("mtp.")
        }

    @classmethod
    def of(cls, spec: ModelSpec) -> "Checkpoint":
        return cls(spec.source, files_of(spec), spec.multimodal)

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._stored

    def items(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor with its name in the file. Each may be a view of the file."""
        return ((key, self._slice(name)[...]) for name, (_, key) in self._stored.items())

    def shape(self, tensor: str) -> tuple[int, ...]:
        stored = self._slice(tensor)
        return tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        """Read the given part of each dimension. The result may be a view of the file: copy what you keep."""
        if self._mapped_bytes > _MAPPED_BYTES:
            self._mapped, self._mapped_bytes = {}, 0
        if (actual := self.shape(tensor)) != shape:
            raise ModelError(
                f"{tensor} in {self.name} has shape {list(actual)}, but config.json implies {list(shape)}. "
                "Use the config that was saved with these weights."
            )
        self._unread.discard(tensor)
        slices = tuple(slice(None) if each is None else slice(each.start, each.stop) for each in parts)
        found: Tensor = self._slice(tensor)[slices or ...]
        self._mapped_bytes += found.nbytes
        return found

    def require_all_read(self, harmless: tuple[str, ...], under: str = "") -> None:
        """Refuse a checkpoint with weights that were not read, unless `harmless` has their beginnings or their ends.

        An unused weight means that the model computes something that the decoder does not.
        """
        unread = [each for each in self._unread if each.startswith(under) and not is_leftover(each)]
        if unused := sorted(each for each in unread if not (each.startswith(harmless) or each.endswith(harmless))):
            raise ModelError(
                f"{self.name} has {len(unused)} tensors that its architecture does not use, such as {unused[0]}. "
                "Check that config.json belongs to these weights."
            )

    def _slice(self, tensor: str) -> Any:
        if tensor not in self._stored:
            raise ModelError(f"{self.name} lacks the tensor {tensor}. Check that the checkpoint is whole.")
        path, key = self._stored[tensor]
        return self._open(path).get_slice(key)

    def _open(self, path: Path) -> Any:
        if path not in self._mapped:
            try:
                self._mapped[path] = _Pickled(path) if path.suffix == ".bin" else safe_open(path, framework="pt")
            except (SafetensorError, OSError, RuntimeError, pickle.UnpicklingError) as error:
                raise ModelError(f"Cannot read {path} ({error}). Delete it and download it again.") from error
        return self._mapped[path]


@dataclass(slots=True, frozen=True)
class OneExpert:
    """Presents one expert's part of tensors that hold all the experts, as if it were a linear layer."""

    whole: Tensors
    index: int
    count: int
    transposed: bool = False  # an unquantised matrix is stored as [inputs, outputs]

    def __contains__(self, tensor: str) -> bool:
        return _stacked_name(tensor) in self.whole

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.whole.shape(_stacked_name(tensor))[1:]

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        name, own = _stacked_name(tensor), range(self.index, self.index + 1)
        if self.transposed and tensor.endswith(".weight"):
            return self.whole.read(name, (self.count, *shape[::-1]), own, *parts[::-1])[0].T
        return self.whole.read(name, (self.count, *shape), own, *parts)[0]

    def require_all_read(self, harmless: tuple[str, ...], under: str = "") -> None:
        self.whole.require_all_read(harmless, under)


def is_finite(tensor: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether a tensor has no NaN or infinity once it is converted to `dtype`. It makes no copy and no mask."""
    if not tensor.numel():
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # torch cannot reduce it, and its only such codes are 0x7F and 0xFF
        return bool(tensor.view(torch.int8).max() < 0x7F and tensor.view(torch.uint8).max() < 0xFF)
    if not tensor.is_floating_point() or tensor.itemsize == 1:  # codes, or scales that are powers of two
        return True
    return all(extreme.to(dtype).isfinite() for extreme in tensor.aminmax())


def _stacked_name(tensor: str) -> str:
    name, _, kind = tensor.rpartition(".")
    return name + _STACKED_SUFFIXES.get(kind, f"_{kind}")
