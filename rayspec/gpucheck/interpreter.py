"""Runs Triton's kernels on the CPU. Triton's interpreter is given what it lacks to compute as a GPU does."""

import dataclasses
import os
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_STEP = 16  # the inputs that a tensor core sums before it adds them to the rest
_BINARY = {"shr.u32": np.right_shift, "shl.b32": np.left_shift, "and.b32": np.bitwise_and, "mul.lo.u32": np.multiply}


def use_interpreter() -> None:
    """Call this before triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    plain_cast, plain_binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        """The interpreter patches its language anew for each call of a function, which takes most of its time."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    def widened(value: Any) -> Any:
        """The interpreter holds bfloat16 as bits, and would compute with those as integers."""
        if value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(builder: Any, value: Any, kind: Any) -> Any:
        if kind.scalar != tl.bfloat16:
            return plain_cast(builder, widened(value), kind)
        bits = torch.from_numpy(widened(value).data.astype(np.float32)).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    def binary(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        result = plain_binary(builder, widened(left), widened(right), operation)
        return cast(builder, result, tl.bfloat16) if left.dtype.scalar == tl.bfloat16 else result

    def dot(_: Any, a: Any, b: Any, sums: Any, *_precisions: Any) -> Any:
        # The interpreter's own dot calls OpenBLAS, whose order of summation depends on the shape and on a row's place.
        left, right = (np.ascontiguousarray(widened(each).data, np.float64) for each in (a, b))
        total = sums.data
        for first in range(0, len(right), _STEP):
            total = (total + left[:, first : first + _STEP] @ right[first : first + _STEP]).astype(total.dtype)
        return TensorHandle(total, sums.dtype.scalar)

    def inline_asm(_: Any, code: str, _constraints: str, inputs: list[Any], outputs: list[Any], *_rest: Any) -> Any:
        (words,) = (np.ascontiguousarray(each.data) for each in inputs)
        registers = _run_ptx(code, {f"${len(outputs)}": words.view(np.uint32)})
        return SimpleNamespace(get_result=lambda n: TensorHandle(registers[f"${n}"].view(words.dtype), tl.int16))

    interpreter._patch_lang, builder = patch_once, interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    np.seterr(all="ignore")  # as on a GPU, where masked lanes compute with infinities
    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = cast, binary
    InterpreterBuilder.create_dot, InterpreterBuilder.create_inline_asm = dot, inline_asm


def _run_ptx(code: str, registers: dict[str, Any]) -> dict[str, Any]:
    """Run the instructions with which quantised weights are unpacked."""
    for instruction, result, operands in re.findall(r"(\S+) (\$\d), ([^;]+);", code):
        a, b, *rest = (registers[each] if "$" in each else np.uint32(int(each, 0)) for each in operands.split(", "))
        if instruction in _BINARY:
            registers[result] = _BINARY[instruction](a, b)
        elif instruction == "prmt.b32":  # each selector picks a byte of a, and with its fourth bit, spreads its sign
            picked = [(a >> 8 * (rest[0] >> 4 * n & 3) & 255, rest[0] >> 4 * n & 8) for n in range(4)]
            parts = [(byte // 128 * 255 if spreads else byte) << 8 * n for n, (byte, spreads) in enumerate(picked)]
            registers[result] = np.bitwise_or.reduce(parts)
        elif instruction == "lop3.b32":
            c, table = rest
            terms = [(a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8)]
            registers[result] = np.bitwise_or.reduce([term for n, term in enumerate(terms) if table >> n & 1])
        else:
            raise NotImplementedError(instruction)
    return registers
