"""Zeroed, lazily resident memory on huge pages."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_REGION_BYTES = 64 << 20
_CACHE_LINE = 64


class Arena:
    """Places tensors side by side, so that small matrices share huge pages too.

    Streaming weights from 4 KiB pages costs a TLB miss every 64 cache lines. A region is unmapped
    once its last tensor is gone.
    """

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(shape)
