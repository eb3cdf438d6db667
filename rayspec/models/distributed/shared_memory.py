"""Exchanges between CPU ranks on one machine. One takes microseconds in shared memory, and a millisecond in gloo."""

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

_FOLDER = "/dev/shm"


@dataclass(frozen=True, kw_only=True)
class SharedMemoryRanks(Ranks):
    """CPU ranks that share memory. Their sums are kernel calls, so a recorded pass holds them too. See exchange.c."""

    kernels: NativeKernels
    memory: Tensor
    seconds: float
    failed: Tensor = field(default_factory=lambda: torch.zeros(1, dtype=torch.int64))

    @property
    def in_kernels(self) -> bool:
        return True

    def sum(self, partial: Tensor) -> None:
        self._exchange("sum_ranks", partial, None)

    def broadcast(self, message: bytes) -> bytes:
        data = torch.zeros(int(self._gather(torch.tensor([len(message)]), True)[0]), dtype=torch.uint8)
        data.numpy()[: len(message)] = memoryview(message)
        return self._gather(data, True)[0].numpy().tobytes()

    def check(self) -> None:
        if self.failed.item():
            raise EngineError(
                f"Another rank gave no sign for {self.seconds:g} s. If it is only slow, raise timeouts.job."
            )

    def _gather(self, own: Tensor, wanted: bool) -> Tensor:
        self._exchange("gather_ranks", own, parts := own.new_empty(self.size * wanted, *own.shape))
        self.check()
        return parts

    def _exchange(self, kernel: str, own: Tensor, out: Tensor | None) -> None:
        group = self.memory, self.failed, self.rank, self.size, int(self.seconds * 1e9)
        self.kernels.call(kernel, *group, own, own.nbytes, out if out is not None and len(out) else None)


def fastest_ranks(ranks: Ranks, kernels: Kernels, seconds: float) -> Ranks:
    """Choose how joined ranks exchange: on CPUs, in shared memory if all can open it. Every rank must call it."""
    if ranks.size > 1 and kernels.asynchronous:
        return DeviceRanks(ranks.rank, ranks.size, kernels=kernels)
    if ranks.size == 1 or kernels.device.type != "cpu":
        return ranks
    native = kernels if isinstance(kernels, NativeKernels) else None
    with contextlib.ExitStack() as stack:  # the file loses its name once all have mapped it, so a crash leaves nothing
        path, memory = b"", None
        if native and not ranks.rank:
            with _or_gloo():
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="rayspec-", dir=_FOLDER))
                os.posix_fallocate(file.fileno(), 0, ranks.size * native.member_bytes)
                path = os.fsencode(file.name)
        if (path := ranks.broadcast(path)) and native:
            with _or_gloo(), open(path, "r+b") as shared:
                memory = torch.frombuffer(mmap.mmap(shared.fileno(), 0), dtype=torch.uint8)
        dist.all_reduce(mapped := torch.tensor(int(memory is not None)))
    if native is None or memory is None or mapped < ranks.size:
        return ranks
    return SharedMemoryRanks(ranks.rank, ranks.size, kernels=native, memory=memory, seconds=seconds)


@contextlib.contextmanager
def _or_gloo() -> Iterator[None]:
    try:
        yield
    except OSError:
        logger.info("The ranks have no shared memory, so they exchange through gloo", exc_info=True)
