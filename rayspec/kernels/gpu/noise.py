"""The Gumbel noise, with the bits of kernels/noise.py: divisions are correctly rounded, and nothing is fused."""

import triton
import triton.language as tl


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _log_ratio(s):
    square = s * s
    return (s + s) * ((((square * (1 / 9) + 1 / 7) * square + 1 / 5) * square + 1 / 3) * square + 1)


@triton.jit
def _logarithm(x):
    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    return exponent.to(tl.float32) * 0.6931471805599453 + _log_ratio(tl.div_rn(mantissa - 1, mantissa + 1))


@triton.jit
def gumbel(key, tokens):
    """Return the noise of these tokens at the position that `key` stands for."""
    bits = _mix(_mix(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * (1 / 2147483648), 1 - 1 / 16777216)

    # For a small number, 1 - uniform would lose its digits, so -log(1 - uniform) comes from a series.
    is_small = uniform < 0.25
    exponential = tl.where(is_small, _log_ratio(tl.div_rn(uniform, 2 - uniform)), -_logarithm(1 - uniform))
    return -_logarithm(exponential)
