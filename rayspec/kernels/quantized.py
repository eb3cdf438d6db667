"""Quantised matrices, and the regrouping that gives every back end whole, equal groups."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BITS = {"int4": 4, "fp4": 4, "int8": 8, "fp8": 8}  # by coding. FP4 is E2M1, and FP8 is E4M3.
FP4_GROUP = 32

_GROUP_SIZES = (128, 64, 32, 16)
_GROUP_COST = 12  # a group's scale and zero, in 4-bit weights
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(slots=True, frozen=True)
class Quantized:
    """Element [o, i] is (the number that values[o, i] codes - zeros[o, g]) * scales[o, g], where g = groups[i].

    Only int4 has zeros. The scales of fp4 are powers of two, stored as float32's exponent bits.
    """

    values: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # [outputs, groups]: for int4 in the model's dtype, for fp4 uint8, and otherwise float32
    zeros: Tensor | None  # uint8 [outputs, groups]
    groups: Tensor  # int64 [inputs], on the CPU
    quant_type: str = "int4"
    dtype: torch.dtype | None = None  # the model's, if its scales have another

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @classmethod
    def stacked(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """Stack matrices along their outputs. They must have one coding, and equal `groups`."""
        joined: dict[str, Any] = {
            name: torch.cat([getattr(each, name) for each in parts]) for name in parts[0]._by_row()
        }
        return dataclasses.replace(parts[0], **joined)

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return dataclasses.replace(self, **{name: each[rows] for name, each in self._by_row().items()})

    def _by_row(self) -> dict[str, Any]:
        return {"values": self.values, "scales": self.scales} | ({} if self.zeros is None else {"zeros": self.zeros})

    def regrouped(self) -> tuple["Quantized", int, Tensor | None]:
        """Reorder the inputs into equal groups. Returns the matrix, its group size, and the order (None if unchanged).

        Activation order scatters a group's inputs, and a rank's slice can cut through groups. So inputs are sorted
        by group, and each group is cut into pieces of one size, the last padded. In the order, -1 is padding.
        """
        counts = torch.bincount(self.groups)
        sizes = (FP4_GROUP,) if self.quant_type == "fp4" else _GROUP_SIZES
        size = min(sizes, key=lambda size: int((-(-counts // size)).sum()) * (size + _GROUP_COST))
        pieces = -(-counts // size)
        by_group = self.groups.argsort(stable=True)
        shifts = (pieces.cumsum(0) - pieces) * size - (counts.cumsum(0) - counts)
        order = torch.full((int(pieces.sum()) * size,), -1)
        order[torch.arange(len(by_group)) + shifts[self.groups[by_group]]] = by_group
        same = torch.equal(order, torch.arange(len(by_group)))
        sources = torch.repeat_interleave(pieces).to(self.values.device)
        values = self.values if same else self.values[:, order.clamp_min(0).to(self.values.device)]
        scales, zeros = self.scales[:, sources], None if self.zeros is None else self.zeros[:, sources]
        matrix = Quantized(values, scales, zeros, torch.arange(len(order)) // size, self.quant_type, self.dtype)
        return matrix, size, None if same else order.int()


def decoded(quant_type: str, values: Tensor) -> Tensor:
    """The numbers that uint8 codes stand for, before their zeros and scales."""
    if quant_type == "fp4":
        magnitudes = torch.tensor(_FP4_MAGNITUDES, device=values.device)
        return torch.cat([magnitudes, -magnitudes])[values.long()]
    return values.view({"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}[quant_type]).float()


def nibbles(words: Tensor) -> Tensor:
    """Unpack each integer of the last dimension into its 4-bit values, lowest first."""
    pairs = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def words_of(values: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    return (values[..., 0::2] | values[..., 1::2] << 4).flatten().view(torch.int32).view(*values.shape[:-1], -1)
