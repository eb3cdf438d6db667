"""Reads the tensors of one GGUF file. `views` says how they are presented."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy
from numpy.typing import NDArray

from rayspec.models.hub.gguf.types import FLOAT_TYPES
from rayspec.models.hub.gguf.views import Indices, Stored, TensorView
from rayspec.models.hub.weight_files import WeightFile

if TYPE_CHECKING:
    from torch import Tensor


class GgufFile(WeightFile):
    def __init__(self, path: Path, views: dict[str, TensorView]) -> None:
        super().__init__(path)
        self._views = views
        self._mapping: NDArray[numpy.uint8] | None = None

        # The columns of a quantised matrix cannot be moved, so their order is presented as a further tensor.
        self._input_orders: dict[str, Indices] = {}
        for name, view in views.items():
            if view.input_order is not None and view.type_name not in FLOAT_TYPES:
                matrix, _, _ = name.rpartition(".")
                self._input_orders[f"{matrix}.input_order"] = view.input_order

    def names(self) -> list[str]:
        return [*self._views, *self._input_orders]

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._input_orders:
            return self._input_orders[name].shape
        return self._views[name].shape

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> "Tensor":
        import torch

        if name in self._input_orders:
            return torch.from_numpy(self._input_orders[name])[slices]

        view = self._views[name]
        tensor = self._stored_tensor(view)
        if view.row_order is not None:
            tensor = tensor.index_select(0, torch.from_numpy(view.row_order))
        if view.input_order is not None and view.type_name in FLOAT_TYPES:
            tensor = tensor.index_select(1, torch.from_numpy(view.input_order.argsort()))
        tensor = tensor[slices]

        if view.stored is Stored.PLUS_ONE:
            return tensor.float() - 1
        if view.stored is Stored.MINUS_EXPONENTIAL:
            return (-tensor).double().log().float()  # This is done in float64, so that no maths library changes a bit.
        return tensor

    def close(self) -> None:
        self._mapping = None

    def _stored_tensor(self, view: TensorView) -> "Tensor":
        import torch

        if self._mapping is None:
            try:
                self._mapping = numpy.memmap(self.path, mode="c")  # torch wants memory that could be written to.
            except (OSError, ValueError) as error:
                raise self._unreadable_error(error) from error

        dtype = getattr(torch, FLOAT_TYPES.get(view.type_name, "uint8"))
        num_bytes = math.prod(view.shape) * dtype.itemsize
        stored_bytes = torch.from_numpy(self._mapping[view.offset : view.offset + num_bytes])
        return stored_bytes.view(dtype).view(view.shape)
