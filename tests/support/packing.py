"""Writes 4-bit checkpoints one value at a time, by the rules in AutoAWQ's and AutoGPTQ's packers."""

import json
from pathlib import Path

import numpy
import torch
from safetensors.torch import load_file, save_file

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
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, tensor in list(tensors.items()):
        if not name.endswith("_proj.weight"):
            stored[name] = tensor
            continue
        (outputs, inputs), prefix = tensor.shape, name.removesuffix(".weight")
        size = group_size if group_size > 0 else inputs
        groups = (
            torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if reordered else torch.arange(inputs)
        ) // size
        values, zeros = torch.randint(16, (inputs, outputs)), torch.randint(5, 11, (inputs // size, outputs))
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
