"""The terms that LoRA adapters (arXiv 2106.09685) add to a matrix product, as every back end stores them."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rayspec.protocol import MAX_ADAPTERS

Factors = tuple[Tensor, Tensor]  # These are `down` [inputs, rank] and `up` [rank, outputs].

# The C kernel loads whole vectors, so it can read this many elements beyond the end of a factor.
_PADDING_ELEMENTS = 32


class LowRank:
    """Every adapter's factors for one `Weight`. Each part of a fused weight, such as the keys in qkv, has its own.

    The kernels find the factors through a table of addresses. So a recorded pass also serves adapters that are loaded
    later, of any rank. Adapter 0 stands for no adapter.
    """

    def __init__(self, inputs: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        """`widths` has the number of outputs of each part."""
        self.inputs = inputs
        self.widths = tuple(widths)
        self.dtype = dtype

        # This has the first output of each part, and then the number of outputs.
        self.part_starts = torch.tensor([0, *itertools.accumulate(widths)], device=device)
        # For each adapter and part, the table has the address of `down`, the address of `up`, and the rank. The rank
        # is zero if the adapter has no factors for that part.
        self.table = torch.zeros(1 + MAX_ADAPTERS, len(widths), 3, dtype=torch.int64, device=device)
        # These are the tensors that the table points to, by adapter and then by part.
        self.factors: dict[int, dict[int, Factors]] = {}

    def put(self, adapter: int, factors: dict[int, Factors]) -> None:
        """Replace all of an adapter's factors. The adapter adds nothing to a part that `factors` leaves out."""
        copies: dict[int, Factors] = {}
        entries = torch.zeros(self.table.shape[1:], dtype=torch.int64)
        for part, (down, up) in factors.items():
            down_copy = self._padded_copy(down)
            up_copy = self._padded_copy(up)
            rank = len(up)
            copies[part] = (down_copy, up_copy)
            entries[part] = torch.tensor([down_copy.data_ptr(), up_copy.data_ptr(), rank])

        self.table[adapter] = entries.to(self.table.device)
        self.factors[adapter] = copies

    def _padded_copy(self, matrix: Tensor) -> Tensor:
        memory = torch.zeros(matrix.numel() + _PADDING_ELEMENTS, dtype=self.dtype, device=self.table.device)
        copy = memory[: matrix.numel()].view(matrix.shape)
        return copy.copy_(matrix)
