"""Reads a config's `quantization_config`, and refuses what the kernels cannot multiply."""

from typing import Any

from rayspec.errors import ModelError
from rayspec.models.specs.model_spec import Quantization

_PACKINGS = {("awq", "gemm"): "awq", ("gptq", "gptq"): "gptq", ("gptq", "gptq_v2"): "gptq_v2"}
_COMPRESSED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
_ADVICE = (
    "Use an unquantised checkpoint, or one in FP8, in compressed-tensors (FP8, int8 or int4), or with one 4-bit scheme "
    "throughout: AWQ (gemm, with zero points) or GPTQ."
)


def quantization_of(model: str, stated: dict[str, Any] | None) -> Quantization | None:
    if stated is None:
        return None
    method = str(stated.get("quant_method"))
    found = _READERS[method](stated) if method in _READERS else method
    if isinstance(found, str):
        raise ModelError(f"{model} is quantised with {found}. {_ADVICE}")
    return found


def require_one_order(model: str, stated: dict[str, Any]) -> None:
    """Refuse a model with experts if each matrix has its own order of channels. The experts are held as one matrix."""
    schemes = [each.get("weights") or {} for each in (stated.get("config_groups") or {}).values()]
    by_activations = stated.get("desc_act") and not stated.get("static_groups") and stated.get("group_size") != -1
    if by_activations or any(each.get("actorder") in (True, "group", "dynamic") for each in schemes):
        raise ModelError(
            f"{model} has experts, and each is quantised in its own order of channels. "
            "Use a checkpoint without desc_act or actorder."
        )


# Each of these returns the scheme, or a description of one that is not supported.


def _four_bits(stated: dict[str, Any]) -> Quantization | str:
    method, bits = stated["quant_method"], stated.get("bits")
    named = stated.get("version") if method == "awq" else stated.get("checkpoint_format") or stated.get("format")
    packing = str(named or ("gemm" if method == "awq" else "gptq")).lower()
    if (method, packing) not in _PACKINGS or bits != 4 or stated.get("zero_point") is False or stated.get("dynamic"):
        return f"{method} ({bits} bits, {packing} layout)"
    return Quantization(_PACKINGS[method, packing], stated.get("group_size", 128))


def _fp8(stated: dict[str, Any]) -> Quantization | str:
    if (kind := stated.get("fmt") or "e4m3") != "e4m3":
        return f"fp8 ({kind})"
    rows, columns = stated.get("weight_block_size") or (1, -1)
    return Quantization("fp8", columns, 8, rows)


def _compressed(stated: dict[str, Any]) -> Quantization | str:
    groups = [each for each in (stated.get("config_groups") or {}).values() if each.get("weights")]
    formats = {each["format"] for each in (stated, *groups) if each.get("format")} - set(_COMPRESSED_FORMATS)
    if not groups or formats:
        return f"compressed-tensors ({min(formats, default='no quantised weights')})"
    if stated.get("transform_config") or (stated.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "compressed-tensors (rotated or sparse weights)"
    if any("Embedding" in (each.get("targets") or ()) for each in groups):
        return "compressed-tensors (the embedding too)"
    schemes = [each["weights"] for each in groups]
    for each in schemes:
        kind, asymmetric = f"{each.get('type', 'int')}{each.get('num_bits', 8)}", each.get("symmetric") is False
        if kind not in ("float8", "int8", "int4") or (asymmetric and kind != "int4"):
            return f"compressed-tensors ({'asymmetric ' * asymmetric}{kind})"
    blocks = [each.get("block_structure") or (1, each.get("group_size") or -1) for each in schemes]
    rows, columns = max(map(tuple, blocks))
    return Quantization("compressed-tensors", columns, max(each.get("num_bits", 8) for each in schemes), rows)


_READERS = {
    "awq": _four_bits,
    "gptq": _four_bits,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed,
    "mxfp4": lambda _: Quantization("mxfp4", 32),
}
