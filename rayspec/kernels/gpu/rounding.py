"""Rounds float32 values to a tensor's type."""

import triton
import triton.language as tl


@triton.jit
def saturated(values):
    """Convert to float16. What is too large saturates, and a NaN stays a NaN."""
    return tl.clamp(values, -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def rounded(values, like):
    """Convert to the type that `like` points to."""
    if like.dtype.element_ty == tl.float16:
        values = saturated(values)
    return values.to(like.dtype.element_ty)
