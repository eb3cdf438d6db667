"""The collective operations of tensor-parallel ranks. Every sum is taken in rank order, so its bits never vary."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from rayspec.errors import EngineError
from rayspec.kernels.interface import Kernels

# A tensor with this many elements is summed by a reduce-scatter and an all-gather. A smaller one is gathered whole.
_REDUCE_SCATTER_ELEMENTS = 1 << 18
_HOST = torch.device("cpu")
_WRONG_ORDER = "The ranks' all-gather returns its parts in the wrong order. Unset NCCL_ALGO and NCCL_NVLS_ENABLE."

# torch 2.13 renamed this function.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


@dataclass(frozen=True)
class Ranks:
    """One rank's view of its tensor-parallel group.

    This class exchanges through torch.distributed: NCCL for tensors on GPUs, and gloo for all that is on the host.
    """

    rank: int = 0
    size: int = 1

    @property
    def in_kernels(self) -> bool:
        """Whether `sum` does nothing but call kernels, so that a recorded pass can hold it."""
        return self.size == 1

    def join(self, rendezvous: str, device: str, timeout_seconds: float) -> None:
        """Connect the ranks. On a GPU, each rank uses its current device."""
        if self.size == 1:
            return

        timeout = timedelta(seconds=timeout_seconds)
        if device != "cuda":
            dist.init_process_group("gloo", rendezvous, timeout, self.size, self.rank)
            return

        # NVLS can gather in the wrong order (https://github.com/NVIDIA/nccl/issues/1906). It speeds up NCCL's own
        # sums, which we do not use.
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        device_id = torch.device("cuda", torch.cuda.current_device())
        dist.init_process_group("cpu:gloo,cuda:nccl", rendezvous, timeout, self.size, self.rank, device_id=device_id)

    def verify(self, device: torch.device) -> None:
        """Gather known values, in a small and a large message. If one is misplaced, every rank raises an error."""
        if self.size == 1:
            return

        expected = torch.arange(self.size, device=device)[:, None]
        problem = None
        for length in (8, 8 * _REDUCE_SCATTER_ELEMENTS):
            gathered = self.stack(torch.full((length,), self.rank, device=device))
            if (gathered != expected).any():
                problem = _WRONG_ORDER
        self.require_none(problem)

    def broadcast(self, message: bytes) -> bytes:
        """Return rank 0's message on every rank. This does not wait for the device."""
        messages = [message]
        dist.broadcast_object_list(messages, src=0, device=_HOST)
        return messages[0]

    def share(self, tensor: Tensor) -> None:
        """Broadcast rank 0's tensor into every other rank's tensor."""
        if self.size > 1:
            dist.broadcast(tensor, src=0)

    def require_none(self, problem: str | None) -> None:
        """Raise EngineError on every rank if any rank has a problem, so that no rank goes on alone."""
        if self.size == 1:
            if problem:
                raise EngineError(problem)
            return

        problems: list[str | None] = [problem] * self.size
        dist.all_gather_object(problems, problem)
        for rank, rank_problem in enumerate(problems):
            if rank_problem:
                raise EngineError(f"On rank {rank}: {rank_problem}")

    def sum(self, partial: Tensor) -> None:
        """All-reduce a tensor in place, adding in rank order.

        torch's all-reduce would not do, because its order of summation depends on where in the batch a row sits.
        """
        if self.size == 1:
            return

        flat = partial.view(-1)
        if len(flat) < _REDUCE_SCATTER_ELEMENTS or len(flat) % self.size != 0:
            self._add_in_rank_order(self.stack(partial), out=partial)
        else:
            self._reduce_scatter_and_gather(flat, share_shape=(-1,))

    def summands(self, partial: Tensor) -> Tensor:
        """Return what `Kernels.add_and_norm` takes as the ranks' sum of a matrix. This may overwrite the matrix."""
        self.sum(partial)
        return partial

    def stack(self, own: Tensor) -> Tensor:
        """All-gather a tensor. Every rank gets [ranks, *shape]."""
        gathered = own.new_empty(self.size, *own.shape)
        _all_gather(gathered.view(-1), own.view(-1))
        return gathered

    def gather_columns(self, columns: Tensor, widths: list[int]) -> Tensor | None:
        """Gather every rank's columns side by side on rank 0. Returns None on the other ranks.

        `widths` has each rank's number of columns.
        """
        if self.size == 1:
            return columns

        padded = torch.nn.functional.pad(columns, (0, max(widths) - columns.shape[1]))
        gathered = self._gather_on_rank_zero(padded.contiguous())
        if gathered is None:
            return None

        unpadded = [part[:, :width] for part, width in zip(gathered, widths, strict=True)]
        return torch.cat(unpadded, dim=1)

    def check(self) -> None:
        """Raise an error if an exchange in the last pass failed. torch.distributed raises its errors at once."""

    def _gather_on_rank_zero(self, local: Tensor) -> Tensor | None:
        """Return every rank's tensor as [ranks, *shape] on rank 0, and None on the other ranks."""
        if self.rank != 0:
            dist.gather(local, None, dst=0)
            return None

        gathered = local.new_empty(self.size, *local.shape)
        dist.gather(local, list(gathered), dst=0)
        return gathered

    def _reduce_scatter_and_gather(self, flat: Tensor, share_shape: tuple[int, ...]) -> None:
        """All-reduce in place by having each rank sum one share. That gives the same bits, for less traffic."""
        received = torch.empty_like(flat)
        dist.all_to_all_single(received, flat)

        share = flat.new_empty(len(flat) // self.size)
        self._add_in_rank_order(received.view(self.size, *share_shape), out=share.view(share_shape))
        _all_gather(flat, share)

    def _add_in_rank_order(self, parts: Tensor, out: Tensor) -> None:
        torch.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out += part


@dataclass(frozen=True, kw_only=True)
class DeviceRanks(Ranks):
    """GPU ranks. They exchange 16-bit matrices, which a kernel adds up in float32."""

    kernels: Kernels

    def summands(self, partial: Tensor) -> Tensor:
        """For few rows, return the ranks' parts [ranks, rows, width], which the norm that follows adds up itself."""
        if partial.numel() < _REDUCE_SCATTER_ELEMENTS or partial.shape[1] % self.size != 0:
            return self.stack(partial)

        self._reduce_scatter_and_gather(partial.view(-1), share_shape=(len(partial), -1))
        return partial

    def sum(self, partial: Tensor) -> None:
        summands = self.summands(partial)
        if summands is not partial:
            self._add_in_rank_order(summands, out=partial)

    def _add_in_rank_order(self, parts: Tensor, out: Tensor) -> None:
        self.kernels.add_parts(parts, out)


def _all_gather(gathered: Tensor, local: Tensor) -> None:
    getattr(dist, _ALL_GATHER)(gathered, local)
