"""The shared Gumbel noise, which is a pure function of the seed, the position and the token id.

This file defines what a seed means, so changing any bit of its results changes users' answers. It uses only correctly
rounded float32 operations, which lets every back end reproduce the noise exactly.
"""

import math
from typing import Any

import torch
from torch import Tensor

_MASK_32 = (1 << 32) - 1
_MASK_64 = (1 << 64) - 1


def noise_key(seed: Any, position: Any) -> Any:
    """Return the 64-bit key of the noise that samples the token at `position`, which counts the prompt too.

    The arguments are integers, or arrays of uint64.
    """
    return _splitmix64(_splitmix64(seed) + position)


def gumbel(key: int, width: int, device: torch.device) -> Tensor:
    """Return the noise of the token ids from 0 to width - 1."""
    token_ids = torch.arange(width, device=device)
    first_hash = _hash32(token_ids ^ (key & _MASK_32))
    bits = _hash32((first_hash + (key >> 32)) & _MASK_32)
    uniform = ((bits >> 1).float() + 0.5) * 2.0**-31
    uniform = uniform.clamp_max(1 - 2.0**-24)

    # Both forms are -log(1 - uniform). The first avoids rounding 1 - uniform where `uniform` is small, because those
    # are the numbers that let an unlikely token win.
    if_small = _log_ratio(uniform / (2 - uniform))
    if_large = -_logarithm(1 - uniform)
    return -_logarithm(torch.where(uniform < 0.25, if_small, if_large))


def _splitmix64(x: Any) -> Any:
    x = (x + 0x9E3779B97F4A7C15) & _MASK_64
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK_64
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK_64
    return x ^ x >> 31


def _hash32(x: Tensor) -> Tensor:
    x = ((x ^ x >> 16) * 0x7FEB352D) & _MASK_32
    x = ((x ^ x >> 15) * 0x846CA68B) & _MASK_32
    return x ^ x >> 16


def _log_ratio(s: Tensor) -> Tensor:
    """Return log((1 + s) / (1 - s)), for a small s."""
    square = s * s
    series = square * (1 / 9) + 1 / 7
    series = series * square + 1 / 5
    series = series * square + 1 / 3
    series = series * square + 1
    return (s + s) * series


def _logarithm(x: Tensor) -> Tensor:
    # Split x into 2^exponent * mantissa, with a mantissa between sqrt(1/2) and sqrt(2).
    bits = x.view(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (exponent << 23)).view(torch.float32)
    return exponent.float() * math.log(2) + _log_ratio((mantissa - 1) / (mantissa + 1))
