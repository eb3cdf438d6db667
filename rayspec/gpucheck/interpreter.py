"""Runs Triton's kernels on the CPU, with a dot product that treats all rows alike, as a GPU's does."""

import os
from typing import Any

import numpy as np


def use_interpreter() -> None:
    """Call this before triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_: Any, a: Any, b: Any, sums: Any, *_precisions: Any) -> Any:
        # The interpreter's own dot calls OpenBLAS, whose AVX2 kernel sums a row in an order that depends on its place.
        left, right = (np.ascontiguousarray(each.data, sums.data.dtype) for each in (a, b))
        return TensorHandle(np.einsum("...ik,...kj->...ij", left, right) + sums.data, sums.dtype.scalar)

    InterpreterBuilder.create_dot = dot
