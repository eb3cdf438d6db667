"""Models with random weights."""

import dataclasses
import zlib

import torch
from torch import Tensor

from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.interface import Kernels
from rayspec.models.collectives import Ranks
from rayspec.models.decoder import Decoder
from rayspec.models.loading import decoder_from
from rayspec.models.plan import ModelPlan
from rayspec.models.spec import Experts, ModelSpec, Quantization


class RandomTensors:
    """A checkpoint whose tensors depend on their names alone. If `packed`, the layers are AWQ."""

    def __init__(self, device: torch.device, packed: bool) -> None:
        self._device = device
        self._packed = packed

    def __contains__(self, tensor: str) -> bool:
        return self._packed and tensor.endswith("_proj.qweight")

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        values = torch.empty(shape, device=self._device)
        if self._device.type != "meta":
            values.normal_(generator=torch.Generator(self._device).manual_seed(zlib.crc32(tensor.encode())))
        if tensor.endswith(("qweight", "qzeros")):
            values = values.view(torch.int32) * 0x2545F491
        elif len(shape) == 1:
            values = 1 + values / 10
        elif "embed" not in tensor:
            values *= 0.01 if tensor.endswith("scales") else shape[1] ** -0.5
        return values[tuple(slice(None) if part is None else slice(part.start, part.stop) for part in parts or [None])]

    def require_all_read(self, harmless: tuple[str, ...]) -> None:
        """Do nothing, since this checkpoint has only the tensors that are asked for."""


def shaped(
    dtype: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, size: int, vocabulary: int
) -> ModelSpec:
    frequencies = tuple(10000 ** (-2 * index / size) for index in range(size // 2))
    return ModelSpec(
        "random", None, dtype, layers, hidden, inner, heads, kv_heads, size, vocabulary, 8192, 1e-5, frequencies
    )


def small_models(device: torch.device) -> dict[str, ModelSpec]:
    on_gpu = device.type == "cuda"
    dense = (
        shaped("bfloat16", 3, 1024, 2048, 32, 8, 128, 5000) if on_gpu else shaped("bfloat16", 1, 32, 48, 4, 2, 16, 60)
    )
    dense = dense if on_gpu else dataclasses.replace(dense, max_positions=24)
    sparse = dataclasses.replace(
        dense,
        dtype="float16",
        experts=Experts(4, 2, 128 if on_gpu else 32, True, frozenset([0])),
        quantization=Quantization("awq", 128),
        head_norms=True,
        windows=(9,) * dense.layers,
    )
    return {"dense": dense, "4-bit MoE": sparse}


def kernels_on(device: torch.device) -> TritonKernels:
    """The back end as an engine has it, or for the interpreter, with limits that toy sizes reach."""
    kernels = TritonKernels(device)
    if device.type == "cpu":
        kernels.graph_rows, kernels.max_tree_rows = (1, 4, 8, 16), 8
    return kernels


def random_decoder(spec: ModelSpec, kernels: Kernels, blocks: int, ranks: Ranks | None = None) -> Decoder:
    plan = ModelPlan(spec, kernels.device.type, 1, spec.vocab_size, spec.max_positions, ranks.size if ranks else 1)
    return decoder_from(RandomTensors(kernels.device, spec.quantization is not None), plan, kernels, blocks, ranks)
