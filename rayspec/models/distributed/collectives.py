"""What tensor-parallel ranks exchange."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from rayspec.errors import EngineError
from rayspec.kernels.interface import Kernels

_LARGE = 1 << 18  # elements
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"  # before 2.13
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Ranks:
    """Exchanges through torch.distributed: NCCL for tensors on GPUs, and gloo for all that is on the host."""

    rank: int = 0
    size: int = 1

    @property
    def in_kernels(self) -> bool:
        """Whether `sum` does nothing but call kernels."""
        return self.size == 1

    def join(self, rendezvous: str, device: str, timeout_seconds: float) -> None:
        """Connect the ranks. On a GPU, each uses the current device."""
        if self.size == 1:
            return
        timeout = timedelta(seconds=timeout_seconds)
        if device != "cuda":
            dist.init_process_group("gloo", rendezvous, timeout, self.size, self.rank)
            return
        # It can gather in the wrong order (https://github.com/NVIDIA/nccl/issues/1906), and we need no sum of NCCL's.
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        own = torch.device("cuda", torch.cuda.current_device())
        dist.init_process_group("cpu:gloo,cuda:nccl", rendezvous, timeout, self.size, self.rank, device_id=own)

    def verify(self, device: torch.device) -> None:
        """Gather known values, in a small and a large message. If any is misplaced, every rank raises an error."""
        expected, wrong = torch.arange(self.size, device=device)[:, None], False
        for length in (8, 8 * _LARGE) if self.size > 1 else ():
            wrong |= bool((self.stack(torch.full((length,), self.rank, device=device)) != expected).any())
        self.require_none(
            "The ranks' all-gather returns its parts in the wrong order. Unset NCCL_ALGO and NCCL_NVLS_ENABLE." * wrong
        )

    def broadcast(self, message: bytes) -> bytes:
        """Return rank 0's message on every rank. It does not wait for the device."""
        dist.broadcast_object_list(box := [message], src=0, device=_HOST)
        return box[0]

    def share(self, tensor: Tensor) -> None:
        """Give every rank's tensor the values of rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, src=0)

    def require_none(self, problem: str | None) -> None:
        """Raise EngineError on every rank if any has a problem, so that none goes on alone."""
        problems: list[str | None] = [problem] * self.size
        if self.size > 1:
            dist.all_gather_object(problems, problem)
        for rank, each in enumerate(problems):
            if each:
                raise EngineError(f"On rank {rank}: {each}" if self.size > 1 else each)

    def sum(self, partial: Tensor) -> None:
        """Sum a tensor over the ranks, in place and in rank order.

        An all-reduce would not do: its order of summation depends on where in the batch a row sits.
        """
        if self.size == 1:
            return
        flat = partial.view(-1)
        if len(flat) < _LARGE or len(flat) % self.size:
            self._add_in_order(self.stack(partial), partial)
        else:
            self._sum_by_shares(flat, (-1,))

    def summands(self, partial: Tensor) -> Tensor:
        """Return what `Kernels.add_and_norm` takes as the ranks' sum of a matrix, which it may overwrite."""
        self.sum(partial)
        return partial

    def stack(self, own: Tensor) -> Tensor:
        """Stack every rank's tensor, on every rank."""
        getattr(dist, _ALL_GATHER)((parts := own.new_empty(self.size, *own.shape)).view(-1), own.view(-1))
        return parts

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

    def _sum_by_shares(self, flat: Tensor, shape: tuple[int, ...]) -> None:
        """Have each rank sum one share, in this shape. That gives the same bits, for less traffic."""
        dist.all_to_all_single(parts := torch.empty_like(flat), flat)
        share = flat.new_empty(len(flat) // self.size)
        self._add_in_order(parts.view(self.size, *shape), share.view(shape))
        getattr(dist, _ALL_GATHER)(flat, share)

    def _add_in_order(self, parts: Tensor, out: Tensor) -> None:
        torch.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out += part


@dataclass(frozen=True, kw_only=True)
class DeviceRanks(Ranks):
    """GPU ranks. They exchange 16-bit matrices, which a kernel adds up in float32: for few rows, the norm itself."""

    kernels: Kernels

    def summands(self, partial: Tensor) -> Tensor:
        if partial.numel() < _LARGE or partial.shape[1] % self.size:
            return self.stack(partial)
        self._sum_by_shares(partial.view(-1), (len(partial), -1))
        return partial

    def sum(self, partial: Tensor) -> None:
        if (parts := self.summands(partial)) is not partial:
            self._add_in_order(parts, partial)

    def _add_in_order(self, parts: Tensor, out: Tensor) -> None:
        self.kernels.add_parts(parts, out)
