"""Models with random weights."""

import zlib
from dataclasses import replace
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
        raise NotImplementedError  # Only the formats that this checkpoint never makes ask for a shape.

    def read(self, tensor: str, shape: tuple[int, ...], *parts: range | None) -> Tensor:
        values = torch.empty(shape, device=self._device)
        if self._device.type != "meta":
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(tensor.encode()))
            values.normal_(generator=generator)

        if tensor.endswith(("qweight", "qzeros")):
            values = values.view(torch.int32) * 0x2545F491  # The product spreads the bits over all the codes.
        elif len(shape) == 1 or tensor.endswith("_bias"):
            is_factor = "norm" in tensor or "scal" in tensor
            values = float(is_factor) + values / 10
        elif tensor.endswith("scales") and "embed" not in tensor:
            values *= 0.01
        elif "embed" not in tensor:
            values *= shape[-1] ** -0.5

        slices = [slice(None) if part is None else slice(part.start, part.stop) for part in parts]
        return values[tuple(slices)]

    def require_all_read(self, harmless: tuple[str, ...], under: str = "") -> None:
        """Do nothing, since this checkpoint has only the tensors that are asked for."""


def random_matrix(
    quant_type: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Tensor | Quantized:
    """Return a matrix of this quantisation type, or a dense matrix if the type is empty."""
    num_outputs, num_inputs = shape
    if not quant_type:
        return (torch.randn(shape, device=device) / num_inputs**0.5).to(dtype)

    # FP8 has two NaNs. The code 255 is never drawn, and the code 127 is replaced.
    values = torch.randint(min(255, 2 ** BITS[quant_type]), shape, dtype=torch.uint8, device=device)
    values[values == 127] = 1

    group_size = FP4_GROUP if quant_type == "fp4" else 128
    groups = torch.arange(num_inputs) // group_size
    scales = torch.randn(num_outputs, num_inputs // group_size, device=device) / 999
    one_code_per_group = values[:, ::group_size]
    if quant_type == "int4":
        return Quantized(values, scales.to(dtype), one_code_per_group, groups)
    if quant_type == "fp4":
        scales = 115 + one_code_per_group // 4  # These scales are biased exponents.
    return Quantized(values, scales, None, groups, quant_type, dtype)


def llama_spec(
    dtype: str, *, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, head_size: int, vocab: int
) -> ModelSpec:
    layer = LayerSpec(Attention(heads, kv_heads, head_size, Rope.plain(head_size)), mlp)
    return ModelSpec("random", None, dtype, "llama", (layer,) * layers, hidden, vocab, 8192, 1e-5)


def small_models(device: torch.device) -> dict[str, ModelSpec]:
    """Return small models, by name, that between them have every kind of layer."""
    if device.type == "cuda":
        dense = llama_spec("bfloat16", layers=3, hidden=1024, mlp=2048, heads=32, kv_heads=8, head_size=128, vocab=5000)
        experts = Experts(4, 2, 128)
    else:
        dense = llama_spec("bfloat16", layers=1, hidden=32, mlp=48, heads=4, kv_heads=2, head_size=16, vocab=60)
        dense = replace(dense, max_positions=24)
        experts = Experts(4, 2, 32)

    def with_experts(family: str, mixers: list[Attention | DeltaNet], has_mlp: bool, **changes: Any) -> ModelSpec:
        mlp_size = dense.stack[0].mlp_size if has_mlp else 0
        stack = tuple(LayerSpec(mixer, mlp_size, sparse=True) for mixer in mixers)
        return replace(dense, family=family, stack=stack, experts=experts, **changes)

    plain = dense.attention
    head_size = plain.head_size
    frequencies = plain.rope.frequencies
    windowed = replace(plain, window=9)
    capped = replace(windowed, cap=20.0)
    narrow = Attention(16, 2, head_size // 2, Rope(frequencies[::2]), 128)
    wide = Attention(8, 1, 4 * head_size, plain.rope, keys_are_values=True, scale=0.05)
    gated = Attention(4, 1, 2 * head_size, Rope(frequencies[: head_size // 4]), gated=True)
    return {
        "dense": dense,
        "4-bit MoE": with_experts(
            "qwen3_moe", [windowed], has_mlp=False, dtype="float16", quantization=Quantization("awq", 128)
        ),
        "gpt-oss": with_experts("gpt_oss", [narrow], has_mlp=False, activation=Activation(1.7, 0, 1, 7)),
        "Gemma 4": with_experts(
            "gemma4_text",
            [capped, wide, replace(capped, source=0)],
            has_mlp=True,
            activation=GELU,
            layer_input_size=head_size,
            logit_cap=30.0,
        ),
        "Qwen3.5": with_experts("qwen3_5_moe_text", [DeltaNet(4, 2, head_size, head_size), gated], has_mlp=True),
    }


def kernels_on(device: torch.device) -> TritonKernels:
    """Return the back end as an engine has it. In the interpreter, its limits are low enough for toy sizes to reach."""
    kernels = TritonKernels(device)
    if device.type == "cpu":
        kernels.graph_rows = (1, 4, 8, 16)
        kernels.max_tree_rows = 8
    return kernels


def random_decoder(spec: ModelSpec, kernels: Kernels, blocks: int, ranks: Ranks | None = None) -> Decoder:
    num_ranks = ranks.size if ranks else 1
    plan = ModelPlan(spec, kernels.device.type, 1, spec.vocab_size, spec.max_positions, num_ranks)
    checkpoint = RandomTensors(kernels.device, packed=spec.quantization is not None)
    return decoder_from(checkpoint, plan, kernels, blocks, ranks)
