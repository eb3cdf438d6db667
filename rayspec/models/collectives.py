"""What tensor-parallel ranks exchange."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

_LARGE = 1 << 18  # elements


@dataclass(frozen=True)
class Ranks:
    """Exchanges through torch.distributed: NCCL on GPUs, and gloo on CPUs."""

    rank: int = 0
    size: int = 1

    @property
    def in_kernels(self) -> bool:
        """Whether `sum` does nothing but call kernels."""
        return self.size == 1

    def join(self, rendezvous: str, device: str, timeout_seconds: float) -> None:
        if self.size > 1:
            backend, timeout = "nccl" if device == "cuda" else "gloo", timedelta(seconds=timeout_seconds)
            dist.init_process_group(backend, rendezvous, timeout, self.size, self.rank)

    def broadcast(self, message: bytes) -> bytes:
        """Return rank 0's message on every rank."""
        dist.broadcast_object_list(box := [message], src=0)
        return box[0]

    def sum(self, partial: Tensor) -> None:
        """Sum a tensor over the ranks, in place and in rank order.

        An all-reduce would not do: its order of summation depends on where in the batch a row sits.
        """
        if self.size == 1:
            return
        flat = partial.view(-1)
        if len(flat) < _LARGE or len(flat) % self.size:
            dist.all_gather_into_tensor(parts := flat.new_empty(self.size * len(flat)), flat)
            _add_in_order(parts.view(self.size, -1), flat)
        else:  # each rank sums one share: the same bits, for less traffic and one more exchange
            dist.all_to_all_single(parts := torch.empty_like(flat), flat)
            _add_in_order(parts.view(self.size, -1), share := flat.new_empty(len(flat) // self.size))
            dist.all_gather_into_tensor(flat, share)

    def gather_columns(self, columns: Tensor, widths: list[int]) -> Tensor | None:
        """Gather every rank's columns side by side on rank 0. Returns None on the other ranks."""
        if self.size == 1:
            return columns
        padded = torch.nn.functional.pad(columns, (0, max(widths) - columns.shape[1]))
        parts = self._gather(padded.contiguous(), wanted=self.rank == 0)
        return None if self.rank else torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def check(self) -> None:
        """Raise an error if an exchange in the last pass failed. torch.distributed has done so already."""

    def _gather(self, own: Tensor, wanted: bool) -> Tensor:
        """Stack every rank's tensor on rank 0, the only one that wants them."""
        parts = own.new_empty(self.size * wanted, *own.shape)
        dist.gather(own, list(parts) if wanted else None, dst=0)
        return parts


def _add_in_order(parts: Tensor, out: Tensor) -> None:
    torch.add(parts[0], parts[1], out=out)
    for part in parts[2:]:
        out += part
