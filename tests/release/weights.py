"""Weights that are the same bits on every machine and with every library version.

Each tensor is made from a hash of its name. Its values are small multiples of a power of two, so nothing is rounded.
"""

import hashlib

import numpy
import torch
from safetensors.torch import load_file, save_file

_GROUP_SIZE = 32


def replace_weights(path):
    """Give every tensor of a safetensors file its fixed values."""
    tensors = {name: _fixed_tensor(name, like) for name, like in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


def _fixed_tensor(name, like):
    data = hashlib.shake_128(name.encode()).digest(4 * like.numel())
    words = torch.from_numpy(numpy.frombuffer(data, "<i4").copy()).view(like.shape)
    if like.dtype == torch.float8_e4m3fn:
        return _fp8_codes(words)
    if like.is_floating_point():
        return _real_values(name, words).to(like.dtype)
    if name.endswith("weight_shape"):
        return like.clone()
    return _integer_codes(name, words).to(like.dtype)


def _fp8_codes(words):
    codes = (words & 255).to(torch.uint8)
    codes[(codes & 127) == 127] = 0  # These two codes are NaN.
    return codes.view(torch.float8_e4m3fn)


def _integer_codes(name, words):
    if name.endswith("g_idx"):
        shuffled_channels = (torch.arange(len(words)) * 37) % len(words)
        return shuffled_channels // _GROUP_SIZE
    if name.endswith(("qzeros", "weight_zero_point")):
        return words & 0x11111111 | 0x66666666
    if name.endswith("_scales"):  # MXFP4's scales are exponents, with a bias of 127.
        return 120 + (words & 3)
    return words


def _real_values(name, words):
    centred = (words & 127).float() - 64
    if name.endswith("scales"):
        return (centred + 160) / 8192
    if name.endswith(("weight_scale", "weight_scale_inv")):
        return (centred + 160) / 32768
    if "norm" in name or name.endswith(("scale", "layer_scalar")):
        return 1 + centred / 128
    if ".lora_" in name:
        return centred / 1024
    return centred / 256
