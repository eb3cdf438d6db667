"""The terms that LoRA adapters (arXiv 2106.09685) add to a matrix product, as every back end holds them."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rayspec.protocol import MAX_ADAPTERS

Factors = tuple[Tensor, Tensor]  # [inputs, rank] and [rank, outputs]

_OVERREAD = 32  # elements; the C kernel loads whole vectors


class LowRank:
    """The adapters' factors for one `Weight`. Each of its parts, such as the keys in qkv, has its own.

    Kernels find them through a table of addresses. So a recorded pass serves adapters that come later, of any rank.
    Adapter 0 stands for none.
    """

    def __init__(self, inputs: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        """`widths` are the outputs of each part."""
        self.inputs, self.widths, self.dtype = inputs, tuple(widths), dtype
        self.edges = torch.tensor([0, *itertools.accumulate(widths)], device=device)
        # [adapters, parts, 3]: the address of `down`, that of `up`, and the rank, which is zero if it has no factors
        self.table = torch.zeros(1 + MAX_ADAPTERS, len(widths), 3, dtype=torch.int64, device=device)
        self.factors: dict[int, dict[int, Factors]] = {}  # by adapter and by part

    def put(self, adapter: int, factors: dict[int, Factors]) -> None:
        """Replace all of an adapter's factors. It adds nothing to a part that `factors` leaves out."""
        held = {part: (self._padded_copy(down), self._padded_copy(up)) for part, (down, up) in factors.items()}
        entries = torch.zeros(self.table.shape[1:], dtype=torch.int64)
        for part, (down, up) in held.items():
            entries[part] = torch.tensor([down.data_ptr(), up.data_ptr(), len(up)])
        self.table[adapter], self.factors[adapter] = entries.to(self.table.device), held

    def _padded_copy(self, matrix: Tensor) -> Tensor:
        room = torch.zeros(matrix.numel() + _OVERREAD, dtype=self.dtype, device=self.table.device)
        return room[: matrix.numel()].view(matrix.shape).copy_(matrix)
