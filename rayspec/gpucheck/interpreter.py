"""Runs Triton's kernels on the CPU. Triton's interpreter is given what it lacks to compute as a GPU does."""

import dataclasses
import os
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

# A tensor core sums this many inputs before it adds them to the total.
_STEP = 16
_BINARY = {"shr.u32": np.right_shift, "shl.b32": np.left_shift, "and.b32": np.bitwise_and, "mul.lo.u32": np.multiply}


def use_interpreter() -> None:
    """Call this before triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    plain_cast = InterpreterBuilder.cast_impl
    plain_binary = InterpreterBuilder.binary_op

    patch_language = interpreter._patch_lang
    patched = set()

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
        if left.dtype.scalar == tl.bfloat16:
            return cast(builder, result, tl.bfloat16)
        return result

    def dot(_: Any, a: Any, b: Any, sums: Any, *_precisions: Any) -> Any:
        # The interpreter's own dot calls OpenBLAS, whose order of summation depends on the shape and on a row's place.
        left = np.ascontiguousarray(widened(a).data, np.float64)
        right = np.ascontiguousarray(widened(b).data, np.float64)
        total = sums.data
        for first in range(0, len(right), _STEP):
            product = left[:, first : first + _STEP] @ right[first : first + _STEP]
            total = (total + product).astype(total.dtype)
        return TensorHandle(total, sums.dtype.scalar)

    def inline_asm(_: Any, code: str, _constraints: str, inputs: list[Any], outputs: list[Any], *_rest: Any) -> Any:
        (packed,) = inputs
        words = np.ascontiguousarray(packed.data)
        registers = _run_ptx(code, {f"${len(outputs)}": words.view(np.uint32)})
        return SimpleNamespace(get_result=lambda n: TensorHandle(registers[f"${n}"].view(words.dtype), tl.int16))

    interpreter._patch_lang = patch_once
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    np.seterr(all="ignore")  # As on a GPU, masked lanes may compute with infinities.
    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.binary_op = binary
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.create_inline_asm = inline_asm


def _run_ptx(code: str, registers: dict[str, Any]) -> dict[str, Any]:
    """Run the instructions with which quantised weights are unpacked."""
    for instruction, result, operands in re.findall(r"(\S+) (\$\d), ([^;]+);", code):
        values = [_operand(text, registers) for text in operands.split(", ")]
        if instruction in _BINARY:
            registers[result] = _BINARY[instruction](*values)
        elif instruction == "prmt.b32":
            source, _, selectors = values
            registers[result] = _permute_bytes(source, selectors)
        elif instruction == "lop3.b32":
            registers[result] = _logic_of_three(*values)
        else:
            raise NotImplementedError(instruction)
    return registers


def _operand(text: str, registers: dict[str, Any]) -> Any:
    if text.startswith("$"):
        return registers[text]
    return np.uint32(int(text, 0))


def _permute_bytes(source: Any, selectors: Any) -> Any:
    """Fill each byte from a 4-bit selector, whose low bits pick a source byte and whose high bit spreads its sign."""
    result = np.zeros_like(source)
    for index in range(4):
        selector = selectors >> 4 * index
        byte = (source >> 8 * (selector & 3)) & 255
        if selector & 8:
            byte = byte // 128 * 255
        result |= byte << 8 * index
    return result


def _logic_of_three(a: Any, b: Any, c: Any, truth_table: Any) -> Any:
    """Apply a truth table to each bit. Its bit n is the result where the bits of a, b and c spell the number n."""
    terms = []
    for n in range(8):
        if truth_table >> n & 1:
            terms.append((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c))
    return np.bitwise_or.reduce(terms)
