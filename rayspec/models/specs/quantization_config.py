"""Reads a config's `quantization_config`, and refuses the schemes that the kernels cannot multiply."""

from collections.abc import Callable
from typing import Any

from rayspec.errors import ModelError
from rayspec.models.specs.model_spec import Quantization

QuantizationConfig = dict[str, Any]

_ONE_GROUP = -1  # With this group size, all of an output's inputs share one scale.
# A key is a quantisation method with its name for a packing, and the value is our `Quantization.layout`.
_INT4_LAYOUTS = {("awq", "gemm"): "awq", ("gptq", "gptq"): "gptq", ("gptq", "gptq_v2"): "gptq_v2"}
_COMPRESSED_FORMATS = {"int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"}
_ADVICE = (
    "Use an unquantised checkpoint, or one in FP8, in compressed-tensors (FP8, int8 or int4), or with one 4-bit scheme "
    "throughout: AWQ (gemm, with zero points) or GPTQ."
)


def read_quantization(model: str, config: QuantizationConfig | None) -> Quantization | None:
    """Return a model's quantisation scheme, or None if its config has no `quantization_config`."""
    if config is None:
        return None

    method = str(config.get("quant_method"))
    if method not in _READERS:
        raise _unsupported_error(model, method)
    return _READERS[method](model, config)


def require_no_act_order(model: str, config: QuantizationConfig) -> None:
    """Refuse a model with experts if each of its matrices has its own order of channels.

    All of a layer's experts are loaded as one matrix, which can have only one order.
    """
    has_gptq_order = config.get("desc_act") and not config.get("static_groups") and config.get("group_size") != -1
    schemes = [group["weights"] for group in _weight_groups(config)]
    has_compressed_order = any(scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes)
    if has_gptq_order or has_compressed_order:
        raise ModelError(
            f"{model} has experts, and each is quantised in its own order of channels. "
            "Use a checkpoint without desc_act or actorder."
        )


def _unsupported_error(model: str, scheme: str) -> ModelError:
    return ModelError(f"{model} is quantised with {scheme}. {_ADVICE}")


def _read_awq_or_gptq(model: str, config: QuantizationConfig) -> Quantization:
    method = config["quant_method"]
    if method == "awq":
        packing = config.get("version") or "gemm"
    else:
        packing = config.get("checkpoint_format") or config.get("format") or "gptq"
    packing = str(packing).lower()

    bits = config.get("bits")
    layout = _INT4_LAYOUTS.get((method, packing))
    lacks_zero_points = config.get("zero_point") is False
    has_per_module_schemes = bool(config.get("dynamic"))
    if layout is None or bits != 4 or lacks_zero_points or has_per_module_schemes:
        raise _unsupported_error(model, f"{method} ({bits} bits, {packing} layout)")
    return Quantization(layout, group_size=config.get("group_size", 128))


def _read_fp8(model: str, config: QuantizationConfig) -> Quantization:
    fp8_format = config.get("fmt") or "e4m3"
    if fp8_format != "e4m3":
        raise _unsupported_error(model, f"fp8 ({fp8_format})")

    block_rows, group_size = config.get("weight_block_size") or (1, _ONE_GROUP)
    return Quantization("fp8", group_size=group_size, bits=8, block_rows=block_rows, is_integer=False)


def _read_mxfp4(model: str, config: QuantizationConfig) -> Quantization:
    return Quantization("mxfp4", group_size=32)


def _read_gguf(model: str, config: QuantizationConfig) -> Quantization:
    """A GGUF file has no such config, so its source makes one up."""
    if "stored_bytes" not in config:
        raise _unsupported_error(model, "gguf")
    return Quantization("gguf", group_size=32, bits=config["bits"], stored_bytes=config["stored_bytes"])


def _read_compressed_tensors(model: str, config: QuantizationConfig) -> Quantization:
    """A checkpoint can have several schemes. The result has the largest block and the most bits among them."""
    obstacle = _compressed_tensors_obstacle(config)
    if obstacle is not None:
        raise _unsupported_error(model, f"compressed-tensors ({obstacle})")

    schemes = [group["weights"] for group in _weight_groups(config)]
    block_rows, group_size = max(_block_shape(scheme) for scheme in schemes)
    bits = max(scheme.get("num_bits", 8) for scheme in schemes)
    is_integer = any(scheme.get("type", "int") == "int" for scheme in schemes)
    return Quantization("compressed-tensors", group_size, bits=bits, block_rows=block_rows, is_integer=is_integer)


def _compressed_tensors_obstacle(config: QuantizationConfig) -> str | None:
    """Name the feature of a compressed-tensors config that cannot run, if there is such a feature."""
    groups = _weight_groups(config)
    formats = {section["format"] for section in (config, *groups) if section.get("format")}
    unknown_formats = formats - _COMPRESSED_FORMATS
    if unknown_formats:
        return min(unknown_formats)
    if not groups:
        return "no quantised weights"

    sparsity = config.get("sparsity_config") or {}
    if config.get("transform_config") or sparsity.get("format", "dense") != "dense":
        return "rotated or sparse weights"

    if any("Embedding" in (group.get("targets") or ()) for group in groups):
        return "the embedding too"

    for group in groups:
        scheme = group["weights"]
        weight_type = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
        if scheme.get("symmetric") is False and weight_type != "int4":
            return f"asymmetric {weight_type}"
        if weight_type not in ("float8", "int8", "int4"):
            return weight_type
    return None


def _weight_groups(config: QuantizationConfig) -> list[QuantizationConfig]:
    """Return the groups of modules in a compressed-tensors config whose weights are quantised."""
    groups = config.get("config_groups") or {}
    return [group for group in groups.values() if group.get("weights")]


def _block_shape(scheme: QuantizationConfig) -> tuple[int, ...]:
    """Return the numbers of outputs and of inputs that share a scale in a compressed-tensors scheme."""
    if scheme.get("block_structure"):
        return tuple(scheme["block_structure"])
    return (1, scheme.get("group_size") or _ONE_GROUP)


# The keys are the values of `quant_method`.
_READERS: dict[str, Callable[[str, QuantizationConfig], Quantization]] = {
    "awq": _read_awq_or_gptq,
    "gptq": _read_awq_or_gptq,
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "mxfp4": _read_mxfp4,
    "gguf": _read_gguf,
}
