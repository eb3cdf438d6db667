"""Reads the 4-bit layouts of AWQ and GPTQ.

Both store `scales` [groups, outputs], and `qzeros` [groups, outputs / 8] with eight values an int32, lowest bits first.

- AWQ's `qweight` is [inputs, outputs / 8]. A word's outputs are in the order 0, 2, 4, 6, 1, 3, 5, 7, as in `qzeros`.
- GPTQ's `qweight` is [inputs / 8, outputs], in plain order. `g_idx` has each input's group. Before GPTQ v2, each
  zero point is stored less one.
"""

import math

from torch import Tensor

from rayspec.kernels.quantized import Quantized, nibbles
from rayspec.models.weights.formats.stored import INT4_PER_WORD, StoredMatrix, packed_range, trim_columns, unpack_int4

_AWQ_REVERSE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Entry i is the place of output i in its word.


def read_awq_or_gptq(stored: StoredMatrix) -> Quantized:
    layout = stored.quantization.layout
    group_size = stored.quantization.group_size
    if group_size <= 0:
        group_size = stored.input_size
    num_groups = math.ceil(stored.input_size / group_size)

    if layout == "awq":
        values = _read_packed_along_outputs(stored, "qweight", stored.input_size, stored.columns)
    else:
        values = _read_gptq_values(stored)

    scales = stored.read("scales", (num_groups, stored.output_size), None, stored.rows).to(stored.dtype).T
    zeros = _read_packed_along_outputs(stored, "qzeros", num_groups, None)
    if layout == "gptq":
        zeros = zeros + 1

    return Quantized(values, scales, zeros=zeros, groups=stored.group_indices(group_size, "g_idx"))


def _read_gptq_values(stored: StoredMatrix) -> Tensor:
    """Read GPTQ's `qweight`, which is packed along the inputs. Returns uint8 [rows, columns]."""
    shape = (stored.input_size // INT4_PER_WORD, stored.output_size)
    words = stored.read("qweight", shape, packed_range(stored.columns, INT4_PER_WORD), stored.rows)
    return unpack_int4(words.T, stored.columns)


def _read_packed_along_outputs(stored: StoredMatrix, suffix: str, length: int, part: range | None) -> Tensor:
    """Read `part` of the first dimension of a tensor [length, outputs / 8]. Returns uint8 [rows, len(part)]."""
    shape = (length, stored.output_size // INT4_PER_WORD)
    words = stored.read(suffix, shape, part, packed_range(stored.rows, INT4_PER_WORD))

    values = nibbles(words)
    if stored.quantization.layout == "awq":
        by_word = values.unflatten(1, (-1, INT4_PER_WORD))
        values = by_word[..., _AWQ_REVERSE_ORDER].flatten(1)
    return trim_columns(values, stored.rows, INT4_PER_WORD).T
