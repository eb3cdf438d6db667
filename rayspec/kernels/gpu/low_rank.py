"""LoRA: out += x @ down @ up, with the factors of each row's adapter, found through `LowRank.table`.

A program has a tile of rows, and takes their adapters in turn. It multiplies the whole tile by each one's factors, and
keeps only that adapter's rows. There is one size of tile, so a row's bits do not depend on the other rows.
"""

import triton
import triton.language as tl

from rayspec.kernels.gpu.rounding import rounded
from rayspec.protocol import MAX_ADAPTER_RANK, MAX_ADAPTERS

ROWS = tl.constexpr(16)  # in a tile
SPANS = tl.constexpr(4)  # `shrink` cuts the inputs into this many, each with its own program
_RANKS = tl.constexpr(16)  # the columns of `down`, or rows of `up`, in one dot
_STRIDE = tl.constexpr(MAX_ADAPTER_RANK)
_NONE_LEFT = tl.constexpr(MAX_ADAPTERS + 1)  # from `_next_adapter`, after a tile's last adapter


@triton.jit
def _next_adapter(own, last):
    return tl.min(tl.where(own > last, own, _NONE_LEFT), 0)


@triton.jit(do_not_specialize=["rows"])
def shrink(x, adapters, table, narrow, rows, inputs, parts, BLOCK_K: tl.constexpr):
    """Compute x @ down for one part and one span of the inputs, into `narrow` [SPANS, parts, rows, _STRIDE]."""
    m, part, span = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.program_id(2)
    own, length = tl.load(adapters + m, m < rows, other=0), tl.cdiv(inputs, SPANS * BLOCK_K) * BLOCK_K
    adapter = _next_adapter(own, 0)
    while adapter < _NONE_LEFT:
        entry, mine = table + (adapter * parts + part) * 3, (own == adapter)[:, None]
        down, rank = tl.load(entry).to(tl.pointer_type(x.dtype.element_ty)), tl.load(entry + 2).to(tl.int32)
        for first in range(0, rank, _RANKS):
            r, total = first + tl.arange(0, _RANKS), tl.zeros((ROWS, _RANKS), tl.float32)
            for start in range(span * length, (span + 1) * length, BLOCK_K):
                k = start + tl.arange(0, BLOCK_K)
                values = tl.load(x + m[:, None] * inputs + k[None, :], mine & (k < inputs)[None, :], other=0.0)
                wanted = (k < inputs)[:, None] & (r < rank)[None, :]
                factor = tl.load(down + k[:, None] * rank + r[None, :], wanted, other=0.0)
                total = tl.dot(values, factor, total, input_precision="ieee")
            tl.store(narrow + ((span * parts + part) * rows + m[:, None]) * _STRIDE + r[None, :], total, mine)
        adapter = _next_adapter(own, adapter)


@triton.jit(do_not_specialize=["rows"])
def expand(narrow, adapters, table, edges, x, out, rows, outputs, parts, BLOCK_N: tl.constexpr):
    """Add up the spans of `narrow`, and add their product with `up` to some columns of one part. x gives the type."""
    m, part = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    n, edge = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.load(edges + part)
    width = tl.load(edges + part + 1) - edge
    own = tl.load(adapters + m, (m < rows) & (tl.program_id(1) * BLOCK_N < width), other=0)
    adapter = _next_adapter(own, 0)
    while adapter < _NONE_LEFT:
        entry, mine = table + (adapter * parts + part) * 3, (own == adapter)[:, None]
        up, rank = tl.load(entry + 1).to(tl.pointer_type(x.dtype.element_ty)), tl.load(entry + 2).to(tl.int32)
        total = tl.zeros((ROWS, BLOCK_N), tl.float32)
        for first in range(0, rank, _RANKS):
            r, values = first + tl.arange(0, _RANKS), tl.zeros((ROWS, _RANKS), tl.float32)
            for span in tl.static_range(SPANS):
                values += tl.load(
                    narrow + ((span * parts + part) * rows + m[:, None]) * _STRIDE + r[None, :], mine, 0.0
                )
            factor = tl.load(up + r[:, None] * width + n[None, :], (r < rank)[:, None] & (n < width)[None, :], 0.0)
            total = tl.dot(rounded(values, x), factor, total, input_precision="ieee")
        places, wanted = out + m[:, None] * outputs + edge + n[None, :], mine & (n < width)[None, :] & (rank > 0)
        tl.store(places, rounded(tl.load(places, wanted, 0.0).to(tl.float32) + total, out), wanted)
        adapter = _next_adapter(own, adapter)
