"""Exchanges between CPU ranks on one machine, which take microseconds in shared memory and a millisecond in gloo."""

import contextlib
import logging
import mmap
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from rayspec.errors import EngineError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.interface import Kernels
from rayspec.models.distributed.collectives import DeviceRanks, Ranks

logger = logging.getLogger("rayspec")

_SHARED_MEMORY_FOLDER = "/dev/shm"


@dataclass(frozen=True, kw_only=True)
class SharedMemoryRanks(Ranks):
    """CPU ranks that share memory. Their sums are calls of the kernels in exchange.c, so a recorded pass holds them."""

    kernels: NativeKernels
    memory: Tensor  # These bytes are mapped by every rank.
    seconds: float  # A rank waits this long for the others in an exchange.
    # The kernel sets this flag if it has waited in vain.
    timed_out: Tensor = field(default_factory=lambda: torch.zeros(1, dtype=torch.int64))

    @property
    def in_kernels(self) -> bool:
        return True

    def sum(self, partial: Tensor) -> None:
        self._exchange("sum_ranks", partial, out=None)

    def broadcast(self, message: bytes) -> bytes:
        lengths = self._all_gather(torch.tensor([len(message)]))

        # Every rank sends as many bytes as rank 0's message has, and only rank 0's bytes are used.
        data = torch.zeros(int(lengths[0]), dtype=torch.uint8)
        data.numpy()[: len(message)] = memoryview(message)
        return self._all_gather(data)[0].numpy().tobytes()

    def check(self) -> None:
        if self.timed_out.item():
            raise EngineError(
                f"Another rank gave no sign for {self.seconds:g} s. If it is only slow, raise timeouts.job."
            )

    def _all_gather(self, local: Tensor) -> Tensor:
        gathered = local.new_empty(self.size, *local.shape)
        self._exchange("gather_ranks", local, out=gathered)
        self.check()
        return gathered

    def _gather_on_rank_zero(self, local: Tensor) -> Tensor | None:
        if self.rank == 0:
            return self._all_gather(local)

        self._exchange("gather_ranks", local, out=None)
        self.check()
        return None

    def _exchange(self, kernel: str, local: Tensor, out: Tensor | None) -> None:
        timeout_ns = int(self.seconds * 1e9)
        self.kernels.call(
            kernel, self.memory, self.timed_out, self.rank, self.size, timeout_ns, local, local.nbytes, out
        )


def fastest_ranks(ranks: Ranks, kernels: Kernels, seconds: float) -> Ranks:
    """Choose how joined ranks exchange. CPU ranks use shared memory if all can map it. Every rank must call this."""
    if ranks.size == 1:
        return ranks
    if kernels.asynchronous:
        return DeviceRanks(ranks.rank, ranks.size, kernels=kernels)
    if kernels.device.type != "cpu":
        return ranks

    memory = _map_shared_memory(ranks, kernels)
    if memory is None:
        return ranks
    assert isinstance(kernels, NativeKernels)
    return SharedMemoryRanks(ranks.rank, ranks.size, kernels=kernels, memory=memory, seconds=seconds)


def _map_shared_memory(ranks: Ranks, kernels: Kernels) -> Tensor | None:
    """Map one file on every rank, or return None on every rank. A rank without the C kernels cannot use the file."""
    # The file loses its name once every rank has mapped it, so a crash leaves nothing behind.
    with contextlib.ExitStack() as stack:
        path = b""
        if ranks.rank == 0 and isinstance(kernels, NativeKernels):
            with _falling_back_to_gloo():
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="rayspec-", dir=_SHARED_MEMORY_FOLDER))
                os.posix_fallocate(file.fileno(), 0, ranks.size * kernels.member_bytes)
                path = os.fsencode(file.name)
        path = ranks.broadcast(path)

        memory = None
        if path and isinstance(kernels, NativeKernels):
            with _falling_back_to_gloo(), open(path, "r+b") as shared_file:
                memory = torch.frombuffer(mmap.mmap(shared_file.fileno(), 0), dtype=torch.uint8)

        num_mapped = torch.tensor(int(memory is not None))
        dist.all_reduce(num_mapped)

    if num_mapped < ranks.size:
        return None
    return memory


@contextlib.contextmanager
def _falling_back_to_gloo() -> Iterator[None]:
    try:
        yield
    except OSError:
        logger.info("The ranks have no shared memory, so they exchange through gloo", exc_info=True)
