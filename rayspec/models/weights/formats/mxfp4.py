"""Reads MXFP4 matrices, as gpt-oss stores its experts.

`blocks` is uint8 [outputs, groups, 16], with two FP4 codes a byte, the low one first. `scales` is uint8
[outputs, groups], and each stands for 2^(scale - 127).
"""

from rayspec.kernels.quantized import FP4_GROUP, Quantized, nibbles
from rayspec.models.weights.formats.stored import Stored, covering, cut


def read_mxfp4(stored: Stored) -> Quantized:
    shape, own = (stored.outputs, stored.inputs // FP4_GROUP), covering(stored.columns, FP4_GROUP)
    pairs = stored.read("blocks", (*shape, FP4_GROUP // 2), stored.rows, own)
    values = cut(nibbles(pairs).flatten(1), stored.columns, FP4_GROUP)
    groups = stored.groups(FP4_GROUP) - own.start
    return Quantized(values, stored.read("scales", shape, stored.rows, own), None, groups, "fp4", stored.dtype)
