"""Loads one block of a quantised weight's rows, and turns it into floats in registers. See `packing`."""

import torch
import triton
import triton.language as tl

from rayspec.kernels.gpu.packing import unpacking_code

INT4_BF16, FP4, FP8 = (tl.constexpr(unpacking_code(quant_type)) for quant_type in ("int4", "fp4", "fp8"))
INT4_F16 = tl.constexpr(unpacking_code("int4", torch.float16))


@triton.jit
def _nibbles(words, CODE: tl.constexpr):
    return tl.inline_asm_elementwise(
        CODE, "=&r,=&r,=&r,=&r,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=2
    )


@triton.jit
def _two_parts(a, b):
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def _four_parts(a, b, c, d):
    return tl.reshape(tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 2, 3, 1)), (a.shape[0], 4 * a.shape[1]))


@triton.jit
def _int4(words, scales, row, DTYPE: tl.constexpr):
    a, b, c, d = _nibbles(words, INT4_BF16 if tl.bfloat16 == DTYPE else INT4_F16)
    values = _four_parts(a, b, c, d).to(tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16, bitcast=True).to(DTYPE)
    if tl.float32 == DTYPE:
        scale, zero = tl.load(scales + 2 * row), tl.load(scales + 2 * row + 1)
    else:
        both = tl.load(scales.to(tl.pointer_type(tl.int32)) + row)
        scale, zero = both.to(tl.int16).to(DTYPE, bitcast=True), (both >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return (values - zero[:, None]) * scale[:, None]


@triton.jit
def _scaled(bits, scale, BIAS: tl.constexpr, DTYPE: tl.constexpr):
    """Correct small floats for their exponents' bias, and multiply each row by its float32 scale."""
    WIDE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32  # float16 has too little range
    values = bits.to(tl.bfloat16, bitcast=True).to(WIDE) * tl.full((1, 1), BIAS, tl.float32).to(WIDE)
    return (values * scale.to(WIDE)[:, None]).to(DTYPE)


@triton.jit
def _fp4_group(bits, exponents, DTYPE: tl.constexpr):
    return _scaled(bits, ((exponents & 255) << 23).to(tl.float32, bitcast=True), 2.0**126, DTYPE)


@triton.jit
def _fp4(words, scales, row, DTYPE: tl.constexpr):
    a, b, c, d = _nibbles(words, FP4)
    four = tl.load(scales.to(tl.pointer_type(tl.int32)) + row)
    a, b = _fp4_group(a, four, DTYPE), _fp4_group(b, four >> 8, DTYPE)
    return _four_parts(a, b, _fp4_group(c, four >> 16, DTYPE), _fp4_group(d, four >> 24, DTYPE))


@triton.jit
def _fp8(words, scales, row, DTYPE: tl.constexpr):
    a, b = tl.inline_asm_elementwise(FP8, "=&r,=&r,r", [words], (tl.int16, tl.int16), is_pure=True, pack=2)
    return _scaled(_two_parts(a, b), tl.load(scales + row), 2.0**120, DTYPE)


@triton.jit
def unpacked(weight, scales, row, CODING: tl.constexpr, DTYPE: tl.constexpr, BLOCK_K: tl.constexpr):
    """`row` counts the outputs of all the earlier blocks too."""
    WORDS: tl.constexpr = BLOCK_K // 4 if CODING == "int4" or CODING == "fp4" else BLOCK_K // 2
    words = tl.load(weight + row[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
    if CODING == "int4":
        values = _int4(words, scales, row, DTYPE)
    elif CODING == "fp4":
        values = _fp4(words, scales, row, DTYPE)
    elif CODING == "fp8":
        values = _fp8(words, scales, row, DTYPE)
    else:
        values = (_two_parts(words << 8 >> 8, words >> 8).to(tl.float32) * tl.load(scales + row)[:, None]).to(DTYPE)
    return values
