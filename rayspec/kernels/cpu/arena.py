"""Allocates zeroed memory on huge pages. A page becomes resident only when it is first touched."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_REGION_BYTES = 64 << 20
_CACHE_LINE = 64


class Arena:
    """Places tensors side by side in large regions, so that small matrices share huge pages too.

    Streaming weights from 4 KiB pages costs a TLB miss for every 64 cache lines. A region is unmapped once its last
    tensor is gone.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)  # This is the unused end of the latest region.

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes > len(self._free):
            self._free = _map_region(max(num_bytes, _REGION_BYTES))

        memory = self._free[:num_bytes]
        padding = -num_bytes % _CACHE_LINE
        self._free = self._free[num_bytes + padding :]
        return memory.view(dtype).view(shape)


def _map_region(num_bytes: int) -> Tensor:
    region = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages are only a hint, and not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
