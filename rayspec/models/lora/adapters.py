"""Holds one rank's slices of a model's LoRA adapters."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor

from rayspec.kernels.low_rank import Factors, LowRank
from rayspec.kernels.weight import Weight
from rayspec.models.weights.loader import LoadedMatrix
from rayspec.models.weights.projection import Projection


@dataclass(slots=True, frozen=True)
class _Module:
    """One linear layer of the checkpoint within a fused weight, such as k_proj within qkv. It has its own factors."""

    projections: list[Projection]  # These are adjacent in the weight, and differ only in their rows.

    @property
    def name(self) -> str:
        return self.projections[0].name

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and the inputs of the whole layer, over all ranks."""
        return self.projections[0].outputs, self.projections[0].inputs

    def local_rows(self) -> Tensor:
        """Return the indices of the outputs that this rank computes, in their order in the weight."""
        ranges = [projection.local_rows for projection in self.projections]
        return torch.cat([torch.arange(rows.start, rows.stop, rows.step) for rows in ranges])

    def read_factors(self, file: safe_open) -> Factors:
        """Read this rank's slices of the module's factors: down [inputs, rank] and up [rank, outputs]."""
        down = file.get_tensor(f"{self.name}.down")
        up = file.get_tensor(f"{self.name}.up")
        columns = self.projections[0].local_columns
        return down[columns.start : columns.stop], up[:, self.local_rows()]


@dataclass(slots=True)
class _AdaptableWeight:
    weight: Weight
    modules: list[_Module]
    terms: LowRank | None = None  # The table of the adapters' factors is allocated when it is first needed.


class Adapters:
    """The loaded adapters' factors for each of a model's weights, sliced among the ranks as that weight is.

    Where ranks split a matrix's inputs, each rank adds its share of the adapter's term to its share of the product.
    So the sum that the ranks make anyway is the only exchange.
    """

    def __init__(
        self, matrices: Sequence[LoadedMatrix] = (), dtype: torch.dtype = torch.float32, in_every_pass: bool = False
    ) -> None:
        """With `in_every_pass`, a batch without adapters runs the LoRA kernels too, so one set of graphs serves all."""
        self.in_every_pass = in_every_pass
        self._dtype = dtype
        self._files: dict[int, str] = {}  # This has the file of each loaded adapter, by the adapter's number.

        self._weights: dict[int, _AdaptableWeight] = {}  # The key is the `id` of the weight.
        for matrix in matrices:
            self._weights[id(matrix.weight)] = _AdaptableWeight(matrix.weight, _modules_of(matrix.projections))

        # Nothing that lasts can be allocated while a graph is captured, so the tables are allocated beforehand.
        if in_every_pass:
            for matrix in matrices:
                self.terms_of(matrix.weight)

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and the inputs of each linear layer that an adapter can change, by the layer's name."""
        shapes = {}
        for adaptable in self._weights.values():
            for module in adaptable.modules:
                shapes[module.name] = module.shape
        return shapes

    def terms_of(self, weight: Weight) -> LowRank:
        """Return the table of all the adapters' factors for one of the model's weights."""
        adaptable = self._weights[id(weight)]
        if adaptable.terms is None:
            output_sizes = [len(module.local_rows()) for module in adaptable.modules]
            adaptable.terms = LowRank(weight.inputs, output_sizes, self._dtype, weight.data.device)
        return adaptable.terms

    def load_only(self, files: dict[int, str]) -> None:
        """Load these adapters, and unload all others. Each adapter's number maps to a file of `PeftAdapter.factors`."""
        for adapter_id in self._files.keys() - files.keys():
            self._unload(adapter_id)
        for adapter_id, path in files.items() - self._files.items():
            self._load(adapter_id, path)
        self._files = dict(files)

    def _load(self, adapter_id: int, path: str) -> None:
        with safe_open(path, framework="pt") as file:
            names = set(file.keys())
            for adaptable in self._weights.values():
                factors_by_module = {}
                for index, module in enumerate(adaptable.modules):
                    if f"{module.name}.up" in names:
                        factors_by_module[index] = module.read_factors(file)
                self.terms_of(adaptable.weight).put(adapter_id, factors_by_module)

    def _unload(self, adapter_id: int) -> None:
        for adaptable in self._weights.values():
            if adaptable.terms is not None:
                adaptable.terms.put(adapter_id, {})


def _modules_of(projections: Sequence[Projection]) -> list[_Module]:
    """Group a weight's adjacent projections by the linear layer that they come from."""
    groups = itertools.groupby(projections, key=lambda projection: projection.name)
    return [_Module(list(group)) for _, group in groups]
