"""Reads MXFP4 matrices, as gpt-oss stores its experts.

`blocks` is uint8 [outputs, groups, 16], with two FP4 codes a byte, the low one first. `scales` is uint8
[outputs, groups], and each entry stands for 2^(entry - 127).
"""

from rayspec.kernels.quantized import FP4_GROUP, Quantized, nibbles
from rayspec.models.weights.formats.stored import StoredMatrix, packed_range, trim_columns


def read_mxfp4(stored: StoredMatrix) -> Quantized:
    num_groups = stored.input_size // FP4_GROUP
    local_groups = packed_range(stored.columns, FP4_GROUP)

    blocks = stored.read("blocks", (stored.output_size, num_groups, FP4_GROUP // 2), stored.rows, local_groups)
    values = trim_columns(nibbles(blocks).flatten(1), stored.columns, FP4_GROUP)
    scales = stored.read("scales", (stored.output_size, num_groups), stored.rows, local_groups)

    # Only this rank's scales were read, so the groups are numbered from the first of those scales.
    groups = stored.group_indices(FP4_GROUP) - local_groups.start
    return Quantized(values, scales, zeros=None, groups=groups, quant_type="fp4", dtype=stored.dtype)
