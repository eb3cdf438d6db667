"""Reads the 4-bit layouts of AWQ and GPTQ.

Both store `scales` [groups, outputs], and `qzeros` [groups, outputs / 8] with eight values an int32, lowest bits first.

- AWQ's `qweight` is [inputs, outputs / 8]. A word's outputs are in the order 0, 2, 4, 6, 1, 3, 5, 7, as in `qzeros`.
- GPTQ's is [inputs / 8, outputs], in plain order. `g_idx` has each input's group.
  Before v2, zeros are stored less one.
"""

from torch import Tensor

from rayspec.kernels.quantized import Quantized, nibbles
from rayspec.models.weights.formats.stored import Stored, covering, cut, nibbles_of

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each output is


def read_awq_or_gptq(stored: Stored) -> Quantized:
    scheme, outputs, inputs, rows, columns = stored.scheme, stored.outputs, stored.inputs, stored.rows, stored.columns
    awq, size = scheme.layout == "awq", scheme.group_size if scheme.group_size > 0 else inputs
    count = -(-inputs // size)

    def packed_outputs(kind: str, height: int, part: range | None) -> Tensor:
        values = nibbles(stored.read(kind, (height, outputs // 8), part, covering(rows, 8)))
        return cut(values.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) if awq else values, rows, 8).T

    if awq:
        values = packed_outputs("qweight", inputs, columns)
    else:
        values = nibbles_of(stored.read("qweight", (inputs // 8, outputs), covering(columns, 8), rows).T, columns)
    scales = stored.read("scales", (count, outputs), None, rows).to(stored.dtype).T
    zeros = packed_outputs("qzeros", count, None) + (scheme.layout == "gptq")
    return Quantized(values, scales, zeros, stored.groups(size, "g_idx"))
