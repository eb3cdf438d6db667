"""Rounds float32 values to a tensor's type."""

import triton
import triton.language as tl


@triton.jit
def rounded(values, like):
    """Convert to the type that `like` points to. What is too large for float16 saturates, and a NaN stays a NaN."""
    if like.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -65504.0, 65504.0, tl.PropagateNan.ALL)
    return values.to(like.dtype.element_ty)
