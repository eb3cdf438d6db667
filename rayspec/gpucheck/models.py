"""Models with random weights."""

import dataclasses
import zlib
from typing import Any

import torch
from torch import Tensor

from rayspec.kernels.activation import GELU, Activation
from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.interface import Kernels
from rayspec.kernels.quantized import BITS, FP4_GROUP, Quantized
from rayspec.models.decoder import Decoder
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.loading.build import decoder_from
from rayspec.models.specs.model_spec import Attention, DeltaNet, Experts, LayerSpec, ModelSpec, Quantization, Rope
from rayspec.models.specs.plan import ModelPlan


class RandomTensors:
    """A checkpoint whose tensors depend on their names alone. If `packed`, the layers are AWQ."""

    def __init__(self, device: torch.device, packed: bool) -> None:
        self._device = device
        self._packed = packed

    def __contains__(self, tensor: str) -> bool:
        return self._packed and tensor.endswith("_proj.qweight")

    def shape(self, tensor: str) -> tuple[int, ...]:
        raise NotImplementedError  # only formats that it does not make ask

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        values = torch.empty(shape, device=self._device)
        if self._device.type != "meta":
            values.normal_(generator=torch.Generator(self._device).manual_seed(zlib.crc32(tensor.encode())))
        if tensor.endswith(("qweight", "qzeros")):
            values = values.view(torch.int32) * 0x2545F491
        elif len(shape) == 1 or tensor.endswith("_bias"):
            values = ("norm" in tensor or "scal" in tensor) + values / 10
        elif "embed" not in tensor:
            values *= 0.01 if tensor.endswith("scales") else shape[-1] ** -0.5
        return values[tuple(slice(None) if part is None else slice(part.start, part.stop) for part in parts or [None])]

    def require_all_read(self, harmless: tuple[str, ...], under: str = "") -> None:
        """Do nothing, since this checkpoint has only the tensors that are asked for."""


def random_matrix(
    quant_type: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Tensor | Quantized:
    """A dense matrix, or one in this coding."""
    if not quant_type:
        return (torch.randn(shape, device=device) / shape[1] ** 0.5).to(dtype)
    size = FP4_GROUP if quant_type == "fp4" else 128
    values = torch.randint(min(255, 2 ** BITS[quant_type]), shape, dtype=torch.uint8, device=device)
    values[values == 127] = 1  # FP8's other NaN
    scales, groups = torch.randn(shape[0], shape[1] // size, device=device) / 999, torch.arange(shape[1]) // size
    if quant_type == "int4":
        return Quantized(values, scales.to(dtype), values[:, ::size], groups)
    return Quantized(
        values, 115 + values[:, ::size] // 4 if quant_type == "fp4" else scales, None, groups, quant_type, dtype
    )


def shaped(
    dtype: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, size: int, vocabulary: int
) -> ModelSpec:
    stack = (LayerSpec(Attention(heads, kv_heads, size, Rope.plain(size)), inner),) * layers
    return ModelSpec("random", None, dtype, "llama", stack, hidden, vocabulary, 8192, 1e-5)


def small_models(device: torch.device) -> dict[str, ModelSpec]:
    """Small models, by name, that between them have every kind of layer."""
    on_gpu = device.type == "cuda"
    dense = (
        shaped("bfloat16", 3, 1024, 2048, 32, 8, 128, 5000) if on_gpu else shaped("bfloat16", 1, 32, 48, 4, 2, 16, 60)
    )
    dense = dense if on_gpu else dataclasses.replace(dense, max_positions=24)
    plain, size, experts = dense.attention, dense.attention.head_size, Experts(4, 2, 128 if on_gpu else 32)
    rope, like = plain.rope.frequencies, dataclasses.replace

    def model(family: str, mixers: list[Attention | DeltaNet], mlp: bool = True, **changes: Any) -> ModelSpec:
        stack = tuple(LayerSpec(each, dense.stack[0].mlp_size * mlp, sparse=True) for each in mixers)
        return like(dense, family=family, stack=stack, experts=experts, **changes)

    local = like(plain, window=9, cap=20.0)
    wide = Attention(8, 1, 4 * size, plain.rope, keys_are_values=True, scale=0.05)
    gated = Attention(4, 1, 2 * size, Rope(rope[: size // 4]), gated=True)
    return {
        "dense": dense,
        "4-bit MoE": model(
            "qwen3_moe", [like(plain, window=9)], False, dtype="float16", quantization=Quantization("awq", 128)
        ),
        "gpt-oss": model(
            "gpt_oss", [Attention(16, 2, size // 2, Rope(rope[::2]), 128)], False, activation=Activation(1.7, 0, 1, 7)
        ),
        "Gemma 4": model(
            "gemma4_text", [local, wide, like(local, source=0)], activation=GELU, layer_input_size=size, logit_cap=30.0
        ),
        "Qwen3.5": model("qwen3_5_moe_text", [DeltaNet(4, 2, size, size), gated]),
    }


def kernels_on(device: torch.device) -> TritonKernels:
    """The back end as an engine has it, or for the interpreter, with limits that toy sizes reach."""
    kernels = TritonKernels(device)
    if device.type == "cpu":
        kernels.graph_rows, kernels.max_tree_rows = (1, 4, 8, 16), 8
    return kernels


def random_decoder(spec: ModelSpec, kernels: Kernels, blocks: int, ranks: Ranks | None = None) -> Decoder:
    plan = ModelPlan(spec, kernels.device.type, 1, spec.vocab_size, spec.max_positions, ranks.size if ranks else 1)
    return decoder_from(RandomTensors(kernels.device, spec.quantization is not None), plan, kernels, blocks, ranks)
