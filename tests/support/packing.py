"""Writes quantised checkpoints by the rules of their makers' packers, each beside a plain copy of the same values."""

import json
import re
from pathlib import Path

import numpy
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tiny

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
PLAIN_ORDER = list(range(8))


def pack_columns(values, order):
    """Nibble i of word c holds column 8c + order[i]."""
    words = numpy.zeros((values.shape[0], values.shape[1] // 8), numpy.uint32)
    for word in range(words.shape[1]):
        for nibble, column in enumerate(order):
            words[:, word] |= values[:, 8 * word + column].numpy().astype(numpy.uint32) << 4 * nibble
    return torch.from_numpy(words.view(numpy.int32))


def save_quantized(model, folder, layout, group_size=32, reordered=False):
    """Saves a random 4-bit model, and beside it the same one as plain float32. Returns both folders."""
    folder = Path(folder)
    plain, packed = (Path(tiny.save(model, folder / name, torch.float32)) for name in ("plain", "packed"))
    tensors = load_file(plain / "model.safetensors")
    stored = {}
    for name, tensor in list(tensors.items()):
        if not name.endswith("_proj.weight"):
            stored[name] = tensor
            continue
        outputs, inputs = tensor.shape
        prefix = name.removesuffix(".weight")
        size = group_size if group_size > 0 else inputs
        groups = (
            torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if reordered else torch.arange(inputs)
        ) // size
        values = torch.randint(16, (inputs, outputs))
        zeros = torch.randint(5, 11, (inputs // size, outputs))
        scales = (0.01 + torch.rand(zeros.shape) / 50).half()
        tensors[name] = ((values - zeros[groups]) * scales[groups].float()).T.contiguous()
        stored[f"{prefix}.scales"] = scales
        if layout == "awq":
            stored |= {
                f"{prefix}.qweight": pack_columns(values, AWQ_ORDER),
                f"{prefix}.qzeros": pack_columns(zeros, AWQ_ORDER),
            }
        else:
            stored[f"{prefix}.qweight"] = pack_columns(values.T, PLAIN_ORDER).T.contiguous()
            stored[f"{prefix}.qzeros"] = pack_columns(zeros - int(layout == "gptq"), PLAIN_ORDER)
            stored[f"{prefix}.g_idx"] = groups.int()
    for path, content in (plain, tensors), (packed, stored):
        save_file({name: each.clone() for name, each in content.items()}, folder / "new", {"format": "pt"})
        (folder / "new").replace(path / "model.safetensors")
    scheme = (
        {"quant_method": "awq", "version": "GEMM"}
        if layout == "awq"
        else {"quant_method": "gptq", "checkpoint_format": layout}
    )
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(
        json.dumps(config | {"quantization_config": scheme | {"bits": 4, "group_size": group_size}})
    )
    return str(packed), str(plain)


def _words(codes, bits):
    """Pack the rows' codes into int32 words, lowest bits first."""
    each = 32 // bits
    padded = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % each)).unflatten(1, (-1, each))
    return (padded << bits * torch.arange(each)).sum(2).int()


def _scaled(name, shape, kind, block, asymmetric=False, reordered=False, scale_name="weight_scale"):
    """A random matrix with a scale for each block. Returns its tensors, and its values as float32."""
    rows, columns = (size or whole for size, whole in zip(block, shape, strict=True))
    groups = torch.arange(shape[1]) // columns
    groups = groups[torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))] if reordered else groups
    scales = (
        (1 + torch.rand(-(-shape[0] // rows), -(-shape[1] // columns))) / (60 if kind == "int4" else 900)
    ).bfloat16()
    bits = 4 if kind == "int4" else 8
    zeros = torch.randint(-2, 3, scales.shape) * asymmetric
    codes = torch.randint(-(1 << bits - 1), 1 << bits - 1, shape)
    codes = (
        (torch.randn(shape) * 70 * (torch.rand(shape) > 0.1) + torch.randn(shape) / 99).to(torch.float8_e4m3fn)
        if kind == "fp8"
        else codes
    )
    at = (torch.arange(shape[0]) // rows)[:, None], groups
    stored = {f"{name}.{scale_name}": scales if any(block) else scales.flatten()}
    if kind in ("int4", "packed int8"):
        stored |= {
            f"{name}.weight_packed": _words(codes + (1 << bits - 1), bits),
            f"{name}.weight_shape": torch.tensor(shape),
        }
    else:
        stored[f"{name}.weight"] = codes if kind == "fp8" else codes.to(torch.int8)
    stored |= {f"{name}.weight_zero_point": _words(zeros.T + 8, 4).T.contiguous()} if asymmetric else {}
    stored |= {f"{name}.weight_g_idx": groups.int()} if reordered else {}
    return stored, (codes.float() - zeros[at]) * scales.float()[at]


def _compressed(layout, kind, bits, strategy, **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True} | weights}}
    ignored = ["lm_head", "re:.*in_proj_[ab]$", "re:.*gate$"]
    return {
        "quant_method": "compressed-tensors",
        "format": f"{layout}-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
    }


_INVERSE = {"scale_name": "weight_scale_inv"}
SCALED = {  # the config, the kind of code, the block (0 is all), and options
    "fp8_block": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, "fp8", (16, 32), _INVERSE),
    "fp8_tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8", (0, 0), {}),
    "fp8_channel": (_compressed("float", "float", 8, "channel"), "fp8", (1, 0), {}),
    "fp8_tiles": (_compressed("float", "float", 8, "block", block_structure=[16, 32]), "fp8", (16, 32), {}),
    "int8_channel": (_compressed("int", "int", 8, "channel"), "int8", (1, 0), {}),
    "int8_packed": (_compressed("pack", "int", 8, "group", group_size=32), "packed int8", (1, 32), {}),
    "int4_packed": (_compressed("pack", "int", 4, "group", group_size=32), "int4", (1, 32), {}),
    "int4_asymmetric": (
        _compressed("pack", "int", 4, "group", group_size=32, symmetric=False),
        "int4",
        (1, 32),
        {"asymmetric": True},
    ),
    "int4_reordered": (_compressed("pack", "int", 4, "group", group_size=32), "int4", (1, 32), {"reordered": True}),
}


def _rewrite(model, folder, scheme, quantise):
    """Save a model twice. `quantise(name, tensor)` gives what stands for a tensor and its new values, or None."""
    plain, packed = (Path(tiny.save(model, Path(folder) / name, torch.float32)) for name in ("plain", "packed"))
    tensors = {name: each.clone() for name, each in load_file(plain / "model.safetensors").items()}
    stored = {}
    for name, tensor in tensors.items():
        own, tensors[name] = quantise(name, tensor) or ({name: tensor}, tensor)
        stored |= own
    for path, content in (plain, tensors), (packed, stored):
        save_file(content, path / "model.safetensors", {"format": "pt"})
    tiny.edit_json(packed / "config.json", quantization_config=scheme)
    return str(packed), str(plain)


def save_scaled(model, folder, layout):
    """Like `save_quantized`, for one of `SCALED`."""
    scheme, kind, block, options = SCALED[layout]

    def quantise(name, tensor):
        if not name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            return None
        stored, values = _scaled(name := name.removesuffix(".weight"), tensor.shape, kind, block, **options)
        return stored | ({f"{name}.input_scale": torch.ones(1)} if layout == "fp8_tensor" else {}), values

    return _rewrite(model, folder, scheme, quantise)


def save_mixed(model, folder, formats):
    """Saves a model whose config names one scheme. `formats` has a code and a block for patterns of names' ends."""

    def quantise(name, tensor):
        own = next((each for end, each in formats.items() if re.search(rf"{end}\.weight$", name)), None)
        return own and _scaled(name.removesuffix(".weight"), tensor.shape, *own)

    return _rewrite(model, folder, SCALED["int8_channel"][0], quantise)[0]


def save_mxfp4(model, folder):
    """Like `save_quantized`, for gpt-oss. transformers decodes the plain copy."""

    def quantise(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    return _rewrite(model, folder, {"quant_method": "mxfp4"}, quantise)
