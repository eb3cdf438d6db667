"""LoRA: out += x @ down @ up, with the factors of each row's adapter, found through `LowRank.table`.

A program has a tile of rows, and takes their adapters in turn. It multiplies the whole tile by each adapter's factors,
and keeps only that adapter's rows. There is one size of tile, so a row's bits do not depend on the other rows.
"""

import triton
import triton.language as tl

from rayspec.kernels.gpu.rounding import rounded
from rayspec.protocol import MAX_ADAPTER_RANK, MAX_ADAPTERS

ROWS = tl.constexpr(16)  # A tile has this many rows.
SPANS = tl.constexpr(4)  # `shrink` cuts the inputs into this many spans, each with its own program.
_RANKS = tl.constexpr(16)  # One dot takes this many columns of `down`, or rows of `up`.
_STRIDE = tl.constexpr(MAX_ADAPTER_RANK)
_NONE_LEFT = tl.constexpr(MAX_ADAPTERS + 1)  # `_next_adapter` returns this after a tile's last adapter.


@triton.jit
def _next_adapter(row_adapters, last):
    """Return the lowest of the rows' adapters that is above the last adapter."""
    return tl.min(tl.where(row_adapters > last, row_adapters, _NONE_LEFT), 0)


@triton.jit(do_not_specialize=["rows"])
def shrink(x, adapters, table, narrow, rows, inputs, parts, BLOCK_K: tl.constexpr):
    """Compute x @ down for one part and one span of the inputs, into `narrow` [SPANS, parts, rows, _STRIDE]."""
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(1)
    span = tl.program_id(2)
    row_adapters = tl.load(adapters + m, m < rows, other=0)
    span_length = tl.cdiv(inputs, SPANS * BLOCK_K) * BLOCK_K

    adapter = _next_adapter(row_adapters, 0)
    while adapter < _NONE_LEFT:
        entry = table + (adapter * parts + part) * 3
        has_adapter = (row_adapters == adapter)[:, None]
        down = tl.load(entry).to(tl.pointer_type(x.dtype.element_ty))
        rank = tl.load(entry + 2).to(tl.int32)
        for first in range(0, rank, _RANKS):
            r = first + tl.arange(0, _RANKS)
            total = tl.zeros((ROWS, _RANKS), tl.float32)
            for start in range(span * span_length, (span + 1) * span_length, BLOCK_K):
                k = start + tl.arange(0, BLOCK_K)
                values = tl.load(x + m[:, None] * inputs + k[None, :], has_adapter & (k < inputs)[None, :], other=0.0)
                wanted = (k < inputs)[:, None] & (r < rank)[None, :]
                factor = tl.load(down + k[:, None] * rank + r[None, :], wanted, other=0.0)
                total = tl.dot(values, factor, total, input_precision="ieee")
            tl.store(narrow + ((span * parts + part) * rows + m[:, None]) * _STRIDE + r[None, :], total, has_adapter)
        adapter = _next_adapter(row_adapters, adapter)


@triton.jit(do_not_specialize=["rows"])
def expand(narrow, adapters, table, part_starts, x, out, rows, outputs, parts, BLOCK_N: tl.constexpr):
    """Add up the spans of `narrow`, and add their product with `up` to some columns of one part. x gives the type."""
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(2)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    part_start = tl.load(part_starts + part)
    width = tl.load(part_starts + part + 1) - part_start
    row_adapters = tl.load(adapters + m, (m < rows) & (tl.program_id(1) * BLOCK_N < width), other=0)

    adapter = _next_adapter(row_adapters, 0)
    while adapter < _NONE_LEFT:
        entry = table + (adapter * parts + part) * 3
        has_adapter = (row_adapters == adapter)[:, None]
        up = tl.load(entry + 1).to(tl.pointer_type(x.dtype.element_ty))
        rank = tl.load(entry + 2).to(tl.int32)
        total = tl.zeros((ROWS, BLOCK_N), tl.float32)
        for first in range(0, rank, _RANKS):
            r = first + tl.arange(0, _RANKS)
            values = tl.zeros((ROWS, _RANKS), tl.float32)
            for span in tl.static_range(SPANS):
                values += tl.load(
                    narrow + ((span * parts + part) * rows + m[:, None]) * _STRIDE + r[None, :], has_adapter, 0.0
                )
            factor = tl.load(up + r[:, None] * width + n[None, :], (r < rank)[:, None] & (n < width)[None, :], 0.0)
            total = tl.dot(rounded(values, x), factor, total, input_precision="ieee")

        places = out + m[:, None] * outputs + part_start + n[None, :]
        wanted = has_adapter & (n < width)[None, :] & (rank > 0)
        tl.store(places, rounded(tl.load(places, wanted, 0.0).to(tl.float32) + total, out), wanted)
        adapter = _next_adapter(row_adapters, adapter)
