"""Loads one block of a quantised weight's rows, and turns it into floats in registers. See `packing`."""

import torch
import triton
import triton.language as tl

from rayspec.kernels.gpu.packing import unpacking_code

INT4_BF16 = tl.constexpr(unpacking_code("int4", torch.bfloat16))
INT4_F16 = tl.constexpr(unpacking_code("int4", torch.float16))
FP4 = tl.constexpr(unpacking_code("fp4"))
FP8 = tl.constexpr(unpacking_code("fp8"))


@triton.jit
def _nibbles(words, CODE: tl.constexpr):
    """Return four tensors of 16-bit floats' bits, one for each code of a word."""
    return tl.inline_asm_elementwise(
        CODE, "=&r,=&r,=&r,=&r,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=2
    )


@triton.jit
def _two_parts(a, b):
    """Put two matrices side by side."""
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def _four_parts(a, b, c, d):
    """Put four matrices side by side."""
    return tl.reshape(tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 2, 3, 1)), (a.shape[0], 4 * a.shape[1]))


@triton.jit
def _int4(words, scales, row, DTYPE: tl.constexpr):
    a, b, c, d = _nibbles(words, INT4_BF16 if tl.bfloat16 == DTYPE else INT4_F16)
    NARROW: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    values = _four_parts(a, b, c, d).to(NARROW, bitcast=True).to(DTYPE)

    if tl.float32 == DTYPE:
        scale = tl.load(scales + 2 * row)
        zero = tl.load(scales + 2 * row + 1)
    else:
        # One 32-bit load brings both the scale and the zero point.
        both = tl.load(scales.to(tl.pointer_type(tl.int32)) + row)
        scale = both.to(tl.int16).to(DTYPE, bitcast=True)
        zero = (both >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return (values - zero[:, None]) * scale[:, None]


@triton.jit
def _scaled(bits, scale, BIAS: tl.constexpr, DTYPE: tl.constexpr):
    """Correct small floats for their exponents' bias, and multiply each row by its float32 scale."""
    WIDE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32  # float16 has too little range.
    values = bits.to(tl.bfloat16, bitcast=True).to(WIDE) * tl.full((1, 1), BIAS, tl.float32).to(WIDE)
    return (values * scale.to(WIDE)[:, None]).to(DTYPE)


@triton.jit
def _fp4_group(bits, exponents, DTYPE: tl.constexpr):
    return _scaled(bits, ((exponents & 255) << 23).to(tl.float32, bitcast=True), 2.0**126, DTYPE)


@triton.jit
def _fp4(words, scales, row, DTYPE: tl.constexpr):
    a, b, c, d = _nibbles(words, FP4)
    exponents = tl.load(scales.to(tl.pointer_type(tl.int32)) + row)
    a = _fp4_group(a, exponents, DTYPE)
    b = _fp4_group(b, exponents >> 8, DTYPE)
    return _four_parts(a, b, _fp4_group(c, exponents >> 16, DTYPE), _fp4_group(d, exponents >> 24, DTYPE))


@triton.jit
def _fp8(words, scales, row, DTYPE: tl.constexpr):
    a, b = tl.inline_asm_elementwise(FP8, "=&r,=&r,r", [words], (tl.int16, tl.int16), is_pure=True, pack=2)
    return _scaled(_two_parts(a, b), tl.load(scales + row), 2.0**120, DTYPE)


@triton.jit
def unpacked(weight, scales, row, QUANT_TYPE: tl.constexpr, DTYPE: tl.constexpr, BLOCK_K: tl.constexpr):
    """Return one block of some rows as floats. `row` also counts the outputs of all the earlier blocks."""
    WORDS: tl.constexpr = BLOCK_K // 4 if QUANT_TYPE == "int4" or QUANT_TYPE == "fp4" else BLOCK_K // 2
    words = tl.load(weight + row[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
    if QUANT_TYPE == "int4":
        values = _int4(words, scales, row, DTYPE)
    elif QUANT_TYPE == "fp4":
        values = _fp4(words, scales, row, DTYPE)
    elif QUANT_TYPE == "fp8":
        values = _fp8(words, scales, row, DTYPE)
    else:
        low_bytes = words << 8 >> 8
        high_bytes = words >> 8
        codes = _two_parts(low_bytes, high_bytes).to(tl.float32)
        values = (codes * tl.load(scales + row)[:, None]).to(DTYPE)
    return values
