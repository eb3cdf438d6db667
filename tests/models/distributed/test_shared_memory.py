"""The exchange between CPU ranks. Each rank is a thread here, with a copy of the kernels of its own."""

import ctypes
import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rayspec.errors import EngineError
from rayspec.kernels.cpu import native
from rayspec.models.distributed.shared_memory import SharedMemoryRanks


def group(size, folder, monkeypatch, seconds=60):
    library = native.load_library()._name
    copies = (ctypes.CDLL(shutil.copy(library, folder / f"{rank}.so")) for rank in range(size))
    monkeypatch.setattr(native, "load_library", lambda _: next(copies))
    kernels = [native.NativeKernels(1 + rank % 2) for rank in range(size)]
    memory = kernels[0].zeros((size * kernels[0].member_bytes,), torch.uint8)
    return [SharedMemoryRanks(n, size, kernels=each, memory=memory, seconds=seconds) for n, each in enumerate(kernels)]


def test_sums_are_in_rank_order_and_messages_arrive_whole_at_any_size(tmp_path, monkeypatch):
    members = group(3, tmp_path, monkeypatch)
    sizes = [1, 17, 4099, 400_001] * 3
    parts = [torch.randn(3, size) * torch.tensor([[1e6], [1], [1e-3]]) for size in sizes]

    def take_part(ranks):
        results = []
        for each in parts:
            ranks.sum(total := each[ranks.rank].clone())
            message = ranks.broadcast(b"" if ranks.rank else each.numpy().tobytes())
            widths = [each.shape[1], each.shape[1] // 2, 1]
            results.append((total, message, ranks.gather_columns(each[:2, : widths[ranks.rank]], widths)))
        return results

    with ThreadPoolExecutor(3) as threads:
        for rank, results in enumerate(threads.map(take_part, members)):
            for each, (total, message, columns) in zip(parts, results, strict=True):
                assert torch.equal(total, functools.reduce(torch.add, each)) and message == each.numpy().tobytes()
                expected = torch.cat([each[:2], each[:2, : each.shape[1] // 2], each[:2, :1]], 1)
                assert columns is None if rank else torch.equal(columns, expected)


def test_a_rank_that_never_comes_is_an_error(tmp_path, monkeypatch):
    first, _ = group(2, tmp_path, monkeypatch, seconds=0.05)
    first.sum(torch.ones(5))
    for later in first.check, lambda: first.broadcast(b"next"):
        with pytest.raises(EngineError, match=r"no sign for 0\.05 s.*timeouts\.job"):
            later()
