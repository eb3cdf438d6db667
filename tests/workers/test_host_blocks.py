"""Swapping and KV transfer copy the right bytes, and take little of the device's memory to do so."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rayspec.workers.host_blocks import HostBlocks

MEGABYTE = 1 << 20


class DeviceMemory(TorchDispatchMode):
    """Measures the peak memory of new tensors on the meta device, which stands in for a GPU."""

    def __init__(self):
        super().__init__()
        self.peak_bytes = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.ops.aten._to_copy.default and options["device"].type == "cpu":
            return torch.empty(arguments[0].shape, dtype=arguments[0].dtype)  # A meta tensor has no values to copy.
        result = function(*arguments, **options)
        allocates = function._schema.returns[0].alias_info is None
        if allocates and result.is_meta:
            self._storages.add(result.untyped_storage())
            self.peak_bytes = max(self.peak_bytes, sum(each.nbytes() for each in self._storages))
        return result


def host_blocks(by_block, by_hybrid_block):
    """The tensors are given as a cache stores them, with the layers first."""
    host = HostBlocks()
    host.by_block = [each.transpose(0, 1) for each in by_block]
    host.by_hybrid_block = [each.transpose(0, 1) for each in by_hybrid_block]
    return host


@pytest.mark.parametrize(("blocks", "hybrid_blocks"), [(128, 0), (0, 1)])
def test_a_copy_takes_at_most_64_megabytes_of_the_device(blocks, hybrid_blocks):
    keys = torch.empty(36, 128, 8, 128, 16, dtype=torch.float16, device="meta")  # 2,048 tokens of Qwen3-8B take 144 MB.
    states = torch.empty(48, 1, 48, 128, 128, device="meta")  # So does one recurrent state of Qwen3.5-27B.
    host = host_blocks([keys], [states])

    with DeviceMemory() as saving:
        host.save("request", list(range(blocks)), list(range(hybrid_blocks)))
    with DeviceMemory() as loading:
        host.load("request", 0, list(range(blocks)), list(range(hybrid_blocks)))

    assert 32 * MEGABYTE < saving.peak_bytes <= 64 * MEGABYTE
    assert 32 * MEGABYTE < loading.peak_bytes <= 64 * MEGABYTE


@pytest.mark.parametrize("piece_bytes", [1, 70, 400, MEGABYTE])
def test_kv_reaches_another_worker_unchanged_whatever_the_size_of_the_pieces(piece_bytes, monkeypatch):
    monkeypatch.setattr("rayspec.workers.host_blocks._PIECE_BYTES", piece_bytes)
    keys = torch.randn(5, 9, 2, 8).bfloat16()
    states = torch.randn(3, 4, 7)
    new_keys = torch.zeros_like(keys)
    new_states = torch.zeros_like(states)
    sender = host_blocks([keys], [states])
    receiver = host_blocks([new_keys], [new_states])

    sender.save("request", [7, 2, 8, 0, 5, 3], [3, 1])
    receiver.put("request", sender.take("request", 0))
    receiver.load("request", 2, [6, 1, 4], [0, 2])

    assert torch.equal(new_keys[:, [6, 1, 4]], keys[:, [8, 0, 5]])
    assert torch.equal(new_states[:, [0, 2]], states[:, [3, 1]])
    assert not new_keys[:, [0, 2, 3, 5, 7, 8]].any()
    assert not new_states[:, [1, 3]].any()
