"""Holds one rank's slices of a model's LoRA adapters."""

import itertools
from collections.abc import Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from rayspec.kernels.interface import Weight
from rayspec.kernels.low_rank import Factors, LowRank
from rayspec.models.weights.loader import Projection


class Adapters:
    """The loaded adapters' factors for each of a model's weights, sliced among the ranks as that weight is.

    Where ranks split a matrix's inputs, each adds its share of the term to its share of the product. So the sum that
    they make anyway is the only exchange.
    """

    def __init__(
        self,
        matrices: Sequence[tuple[Weight, Sequence[Projection]]] = (),
        dtype: torch.dtype = torch.float32,
        in_every_pass: bool = False,
    ) -> None:
        """With `in_every_pass`, a batch without adapters runs their kernels too, so one set of graphs serves all."""
        self.in_every_pass = in_every_pass
        self._dtype, self._weights = dtype, {id(weight): weight for weight, _ in matrices}
        self._parts = {  # of each weight: its runs of rows from one stored matrix
            id(weight): [list(run) for _, run in itertools.groupby(projections, lambda each: each.name)]
            for weight, projections in matrices
        }
        self._terms: dict[int, LowRank] = {}
        self._files: dict[int, str] = {}  # by adapter
        if in_every_pass:  # allocate the tables now, as nothing that lasts can be allocated while a graph is captured
            for weight in self._weights.values():
                self.terms_of(weight)

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each stored matrix that an adapter can change."""
        return {first.name: (first.outputs, first.inputs) for parts in self._parts.values() for first, *_ in parts}

    def terms_of(self, weight: Weight) -> LowRank:
        if id(weight) not in self._terms:
            widths = [len(_rows(part)) for part in self._parts[id(weight)]]
            self._terms[id(weight)] = LowRank(weight.inputs, widths, self._dtype, weight.data.device)
        return self._terms[id(weight)]

    def hold(self, files: dict[int, str]) -> None:
        """Hold these adapters and no others. `files` has, by number, what `PeftAdapter.factors` gave for each."""
        for adapter in self._files.keys() - files.keys():
            for terms in self._terms.values():
                terms.put(adapter, {})
        for adapter, path in files.items() - self._files.items():
            self._load(adapter, path)
        self._files = dict(files)

    def _load(self, adapter: int, path: str) -> None:
        with safe_open(path, framework="pt") as file:
            names = set(file.keys())

            def factors(part: list[Projection]) -> Factors:
                down, up = (file.get_tensor(f"{part[0].name}.{kind}") for kind in ("down", "up"))
                columns = part[0].columns or range(part[0].inputs)
                return down[columns.start : columns.stop], up[:, _rows(part)]

            for key, parts in self._parts.items():
                adapted = {index: factors(part) for index, part in enumerate(parts) if f"{part[0].name}.up" in names}
                self.terms_of(self._weights[key]).put(adapter, adapted)


def _rows(part: list[Projection]) -> Tensor:
    runs = (each.rows or range(each.outputs) for each in part)
    return torch.cat([torch.arange(run.start, run.stop, run.step) for run in runs])
