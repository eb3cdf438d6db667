"""The operations that the trainable drafters share. Unlike the engine's kernels, they have gradients."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def apply_rope(heads: Tensor, rotations: Tensor) -> Tensor:
    """Rotate `heads` [..., rows, head_size] by their rows of the RoPE table, which hold cosines and then sines."""
    cosine, sine = rotations.chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine], -1)


def gated_mlp(mlp: nn.ModuleDict, x: Tensor) -> Tensor:
    return mlp["down_proj"](functional.silu(mlp["gate_proj"](x)) * mlp["up_proj"](x))
