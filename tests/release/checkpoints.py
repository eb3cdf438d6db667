"""Tiny checkpoints of each family, whose weights are the same bits on every machine and with every library version."""

import hashlib
import shutil
from pathlib import Path

import numpy
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.packing import save_quantized
from tests.support.rig import SMALL

RECORDED = Path(__file__).parent / "recorded"

_ORIGINAL = {"original_max_position_embeddings": 128, "factor": 4.0}
_LLAMA3 = _ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
_WHOLE_GROUPS = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "head_dim": 16}
_PLAIN = {
    "llama": (torch.bfloat16, {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": (torch.float16, {"sliding_window": 9}),
    "qwen2": (torch.float32, {"rope_parameters": _ORIGINAL | {"rope_type": "yarn"}}),
    "qwen3": (torch.bfloat16, {}),
    "qwen3_moe": (torch.bfloat16, _EXPERTS),
}
MODELS = ["smollm2", *_PLAIN, "awq", "gptq"]


def checkpoint(name, folder):
    """The hub name or the folder of one of `MODELS`."""
    if name == "smollm2":
        return SMALL
    if name in _PLAIN:
        dtype, shape = _PLAIN[name]
        return _fill(tiny.save(tiny.model(family=name, **shape), folder, dtype))
    return _fill(save_quantized(tiny.model(**_WHOLE_GROUPS), folder, name, reordered=name == "gptq")[0])


def narrow_target(folder):
    """The target of the stored files. It is narrow, so that the heads trained for it are small."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    return _fill(tiny.save(tiny.model(**shape, head_dim=8, num_hidden_layers=4), folder))


def _fill(folder):
    path = Path(folder) / "model.safetensors"
    save_file({name: _values(name, like) for name, like in load_file(path).items()}, path, {"format": "pt"})
    shutil.copy(RECORDED / "tokenizer.json", folder)
    return folder


def _values(name, like):
    """Made from a hash of the tensor's name, as multiples of a power of two, so that nothing is rounded."""
    data = hashlib.shake_128(name.encode()).digest(4 * like.numel())
    words = torch.from_numpy(numpy.frombuffer(data, "<i4").copy()).view(like.shape)
    if name.endswith("g_idx"):
        return (((torch.arange(len(like)) * 37) % len(like)) // 32).int()
    if name.endswith("qzeros"):
        return words & 0x11111111 | 0x66666666
    if name.endswith("qweight"):
        return words
    centred = (words & 127).float() - 64
    if name.endswith("scales"):
        return ((centred + 160) / 8192).to(like.dtype)
    return (1 + centred / 128 if "norm" in name else centred / 256).to(like.dtype)
