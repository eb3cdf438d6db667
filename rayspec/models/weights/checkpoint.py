"""Reads slices of a model's tensors by name, from whichever of its weight files has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rayspec.errors import ModelError
from rayspec.models.hub.preflight import text_name, weight_files_of
from rayspec.models.hub.weight_files import WeightFile
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.tensor_names import MTP_PREFIX, is_ignored_tensor

# The files are closed and opened again after this many bytes, because a mapped page stays resident until then.
_MAX_MAPPED_BYTES = 256 << 20
# A tensor that holds all the experts has this suffix in place of a linear layer's. Any other suffix follows a "_".
_STACKED_SUFFIXES = {"weight": "", "weight_scale_inv": "_scale_inv"}


class Tensors(Protocol):
    """What a loader needs of a checkpoint. `Checkpoint` explains each method."""

    def __contains__(self, tensor: str) -> bool: ...

    def shape(self, tensor: str) -> tuple[int, ...]: ...

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor: ...

    def require_all_read(self, harmless: tuple[str, ...], under: str = "") -> None: ...


@dataclass(slots=True, frozen=True)
class _StoredTensor:
    file: WeightFile
    key: str  # This is the tensor's name in the file.


class Checkpoint:
    """The tensors of some weight files. A tensor that several files have comes from the last of those files.

    The text decoder of a multimodal model has the tensor names that a text-only model would have.
    """

    def __init__(self, name: str, files: list[WeightFile], multimodal: bool = False) -> None:
        self.name = name
        self._files = files
        self._mapped_bytes = 0

        self._tensors: dict[str, _StoredTensor] = {}
        for file in files:
            for key in file.names():
                self._tensors[text_name(key)] = _StoredTensor(file, key)

        # A multimodal model's other parts, such as its vision tower, are not expected to be read.
        self._unread: set[str] = set()
        for tensor, stored in self._tensors.items():
            is_in_text_decoder = not multimodal or tensor != stored.key
            if is_in_text_decoder or tensor.startswith(MTP_PREFIX):
                self._unread.add(tensor)

    @classmethod
    def of(cls, spec: ModelSpec) -> "Checkpoint":
        """Open a model's weights, with its updates. The weights are downloaded if this node lacks them."""
        return cls(spec.source, weight_files_of(spec), spec.multimodal)

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._tensors

    def items(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor with its name in its file. Each tensor may be a view of the file."""
        for stored in self._tensors.values():
            yield stored.key, stored.file.read(stored.key)

    def shape(self, tensor: str) -> tuple[int, ...]:
        stored = self._find(tensor)
        return stored.file.shape(stored.key)

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        """Check that a tensor has this shape, and read the given part of each of its first dimensions.

        A part of None is the whole dimension. The result may be a view of the file, so copy what you keep.
        """
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            for file in self._files:
                file.close()
            self._mapped_bytes = 0

        stored_shape = self.shape(tensor)
        if stored_shape != shape:
            raise ModelError(
                f"{tensor} in {self.name} has shape {list(stored_shape)}, but config.json implies {list(shape)}. "
                "Use the config that was saved with these weights."
            )

        stored = self._find(tensor)
        values = stored.file.read(stored.key, tuple(_as_slice(part) for part in parts))
        self._unread.discard(tensor)
        self._mapped_bytes += values.nbytes
        return values

    def require_all_read(self, harmless: tuple[str, ...], under: str = "") -> None:
        """Refuse a checkpoint that has an unread weight whose name begins with `under`.

        An unused weight means that the model computes something that the decoder does not. A weight is excused if
        its name begins or ends with an entry of `harmless`.
        """
        unused = []
        for tensor in sorted(self._unread):
            is_excused = tensor.startswith(harmless) or tensor.endswith(harmless) or is_ignored_tensor(tensor)
            if tensor.startswith(under) and not is_excused:
                unused.append(tensor)

        if unused:
            raise ModelError(
                f"{self.name} has {len(unused)} tensors that its architecture does not use, such as {unused[0]}. "
                "Check that config.json belongs to these weights."
            )

    def _find(self, tensor: str) -> _StoredTensor:
        if tensor not in self._tensors:
            raise ModelError(f"{self.name} lacks the tensor {tensor}. Check that the checkpoint is whole.")
        return self._tensors[tensor]


@dataclass(slots=True, frozen=True)
class ExpertView:
    """Presents one expert's part of the tensors that hold all the experts, as if the expert were a linear layer."""

    checkpoint: Tensors
    expert_index: int
    num_experts: int
    is_transposed: bool = False  # Each unquantised matrix is stored as [inputs, outputs].

    def __contains__(self, tensor: str) -> bool:
        return _stacked_name(tensor) in self.checkpoint

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.checkpoint.shape(_stacked_name(tensor))[1:]

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        name = _stacked_name(tensor)
        this_expert = range(self.expert_index, self.expert_index + 1)

        if self.is_transposed and tensor.endswith(".weight"):
            stacked_shape = (self.num_experts, *reversed(shape))
            transposed = self.checkpoint.read(name, stacked_shape, this_expert, *reversed(parts))[0]
            return transposed.T

        return self.checkpoint.read(name, (self.num_experts, *shape), this_expert, *parts)[0]

    def require_all_read(self, harmless: tuple[str, ...], under: str = "") -> None:
        self.checkpoint.require_all_read(harmless, under)


def is_finite(tensor: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Return whether a tensor would have no NaN or infinity in `dtype`. This makes no copy and no mask."""
    if tensor.numel() == 0:
        return True

    if tensor.dtype == torch.float8_e4m3fn:
        # torch cannot reduce this type. Its only values that are not finite are the NaNs 0x7F and 0xFF.
        return bool(tensor.view(torch.int8).max() < 0x7F and tensor.view(torch.uint8).max() < 0xFF)

    # Such a tensor holds integer codes, or scales that are powers of two.
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return True

    return all(extreme.to(dtype).isfinite() for extreme in tensor.aminmax())


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name under which `torch` has a dtype, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def _as_slice(part: range | None) -> slice:
    if part is None:
        return slice(None)
    return slice(part.start, part.stop)


def _stacked_name(tensor: str) -> str:
    """Turn a name such as experts.down_proj.bias into experts.down_proj_bias, which holds it for all the experts."""
    matrix, _, suffix = tensor.rpartition(".")
    return matrix + _STACKED_SUFFIXES.get(suffix, f"_{suffix}")
