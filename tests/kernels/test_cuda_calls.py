"""What rayspec asks of CUDA and NCCL, with stand-ins for torch's calls."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import torch

from rayspec import EngineError
from rayspec.files.cache_folder import cache_folder
from rayspec.kernels.gpu import launcher
from rayspec.kernels.selection import gpu_kernels
from rayspec.kernels.stream import CudaStream
from rayspec.models.distributed import collectives
from rayspec.models.distributed.collectives import Ranks


@pytest.fixture
def cuda(monkeypatch):
    """Replaces functions of torch.cuda, whose current device is 2. Changes to the environment are undone."""

    def replace(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)

    unset = "NCCL_NVLS_ENABLE", "TRITON_CACHE_DIR"
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in unset})
    replace(current_device=lambda: 2)
    return replace


def test_nccl_connects_at_once_on_the_ranks_own_gpu_without_nvls(cuda, monkeypatch):
    calls = []

    def connect(*arguments, device_id):
        calls.append((device_id, os.environ["NCCL_NVLS_ENABLE"]))

    monkeypatch.setattr(collectives.dist, "init_process_group", connect)
    Ranks(2, 4).join("file:///ranks", "cuda", 60)
    assert calls == [(torch.device("cuda", 2), "0")]


@pytest.mark.parametrize("large", [False, True])
def test_a_gather_that_misplaces_ranks_at_one_size_stops_the_start(large, monkeypatch):
    def gather_in(order):
        def stack(_, own):
            return torch.tensor(order if (len(own) > 1000) == large else [0, 1, 2])[:, None].expand(3, len(own))

        monkeypatch.setattr(Ranks, "stack", stack)
        Ranks(0, 3).verify(torch.device("cpu"))

    monkeypatch.setattr(collectives.dist, "all_gather_object", lambda *_: None)  # every rank finds what this one does
    gather_in([0, 1, 2])
    with pytest.raises(EngineError, match="all-gather returns its parts in the wrong order"):
        gather_in([0, 2, 1])


def test_each_gpu_compiles_into_a_folder_of_its_own_unless_the_user_names_one(cuda, monkeypatch):
    cuda(get_device_properties=lambda device: SimpleNamespace(uuid=f"GPU-{device.index}"))
    monkeypatch.setattr("rayspec.kernels.selection._start_triton", lambda: None)
    monkeypatch.setattr(launcher, "TritonKernels", lambda *_, **__: os.environ["TRITON_CACHE_DIR"])
    assert gpu_kernels("auto", False, 2560)[0] == str(cache_folder() / "triton/GPU-2")
    os.environ["TRITON_CACHE_DIR"] = "/scratch"
    assert gpu_kernels("auto", False, 2560)[0] == "/scratch"


def test_a_capture_that_fails_to_end_leaves_the_stream_as_it_was(cuda):
    streams = ["serving"]

    @contextlib.contextmanager
    def graph(*_, **__):
        streams.append("capturing")
        yield
        raise RuntimeError("the capture was invalidated")

    cuda(graph=graph, CUDAGraph=object, graph_pool_handle=object)
    cuda(current_stream=lambda _: streams[-1], set_stream=streams.append)
    with pytest.raises(RuntimeError, match="invalidated"):
        CudaStream(torch.device("cuda", 2)).capture(lambda: None)
    assert streams == ["serving", "capturing", "serving"]
