"""Converts between dense matrices, the quantised matrices of checkpoints, and the block types."""

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.quantized import Quantized
from rayspec.kernels.weight_types import FP4, GROUP_SIZE, INT4, INT8, MXFP4, Q4_0, Q4_ZERO_POINT, Q8_0, WeightType

_ROUNDED_ELEMENTS = 1 << 18  # A matrix is rounded this many weights at a time, so that the temporaries stay in a cache.


def round_as_asked(matrix: Tensor, quantize: str, least_bits: int = 4) -> Tensor | BlockMatrix:
    """Round a dense matrix as the setting `target.quantize` asks, but to no fewer than `least_bits` bits."""
    if quantize == "none" or least_bits > Q8_0.bits:
        return matrix
    if quantize == "int8" or least_bits > Q4_0.bits:
        return round_to_blocks(matrix, Q8_0)
    return round_to_blocks(matrix, Q4_0)


def round_to_blocks(matrix: Tensor, weight_type: WeightType) -> BlockMatrix:
    """Round a dense matrix to Q4_0 or Q8_0. A last group that is not whole is padded.

    Every operation here is exact or correctly rounded, so the result is the same on any CPU.
    """
    num_outputs, num_inputs = matrix.shape
    padding = -num_inputs % GROUP_SIZE
    num_groups = (num_inputs + padding) // GROUP_SIZE
    codes = matrix.new_empty((num_outputs, num_groups, GROUP_SIZE), dtype=torch.uint8)
    scales = matrix.new_empty((num_outputs, num_groups), dtype=torch.float16)

    rows_at_a_time = max(1, _ROUNDED_ELEMENTS // num_inputs)
    for first_row in range(0, num_outputs, rows_at_a_time):
        rows = slice(first_row, first_row + rows_at_a_time)
        groups = functional.pad(matrix[rows].float(), (0, padding)).unflatten(1, (-1, GROUP_SIZE))
        scales[rows] = _group_scales(groups, weight_type)
        codes[rows] = _round_groups(groups, scales[rows].float(), weight_type)

    order = None
    if padding:
        order = functional.pad(torch.arange(num_inputs, dtype=torch.int32), (0, padding), value=-1)
    return BlockMatrix(
        weight_type=weight_type,
        inputs=num_inputs,
        dtype=matrix.dtype,
        codes=codes.flatten(1),
        scales=scales,
        order=order,
    )


def _group_scales(groups: Tensor, weight_type: WeightType) -> Tensor:
    """Return the scales that give each group's largest magnitude to the type's most negative code.

    That code is one further from zero than the most positive one. So a group with a positive peak has a negative scale.
    """
    lowest = groups.amin(-1)
    highest = groups.amax(-1)
    peaks = torch.where(highest > -lowest, highest, lowest)
    return peaks / -weight_type.zero_code


def _round_groups(groups: Tensor, scales: Tensor, weight_type: WeightType) -> Tensor:
    divisors = torch.where(scales == 0, 1, scales)
    numbers = (groups / divisors[..., None]).round_()
    return numbers.add_(weight_type.zero_code).clamp_(0, weight_type.max_code)


def has_block_type(matrix: Quantized) -> bool:
    """Return whether a checkpoint's matrix has integer codes, up to a factor, and so can multiply int8 activations."""
    return matrix.weight_type in (INT4, INT8, FP4)


def to_blocks(matrix: Quantized) -> BlockMatrix:
    """Return a checkpoint's matrix in the block type that has exactly the same weights."""
    regrouped = matrix.regrouped(smallest_group=GROUP_SIZE)
    codes = regrouped.matrix.values
    zero_points = regrouped.matrix.zeros

    if matrix.weight_type is FP4:
        weight_type = MXFP4
    elif matrix.weight_type is INT8:
        weight_type = Q8_0
        codes = codes ^ Q8_0.zero_code  # Flipping the top bit adds 128, in two's complement.
    elif _is_symmetric(zero_points):
        weight_type = Q4_0
        zero_points = None
    else:
        weight_type = Q4_ZERO_POINT

    return BlockMatrix(
        weight_type=weight_type,
        inputs=matrix.shape[1],
        dtype=matrix.dtype or matrix.scales.dtype,
        codes=codes,
        scales=regrouped.matrix.scales,
        offsets=zero_points,
        order=regrouped.order,
    )


def _is_symmetric(zero_points: Tensor | None) -> bool:
    return zero_points is not None and bool((zero_points == Q4_0.zero_code).all())


def from_blocks(matrix: BlockMatrix) -> Quantized:
    """Return a matrix in a format of checkpoints, for a back end that lacks the block types.

    Q4_0 and MXFP4 keep their 4 bits, and every other type becomes int8. That format has no offsets, so a type with
    offsets is rounded once more, to within 1/128 of each group's largest weight.
    """
    weight_type = matrix.weight_type
    if weight_type.has_minimums or weight_type.has_zero_points:
        rounded = round_to_blocks(matrix.dequantised_columns(), Q8_0)
        return _in_input_order(matrix, _as_int8(rounded), rounded.span_scales(), INT8.name)
    if weight_type is MXFP4:
        return _in_input_order(matrix, matrix.codes, matrix.scales, FP4.name)
    if weight_type is Q4_0:
        scales = matrix.span_scales().to(matrix.dtype)
        zero_points = torch.full_like(scales, Q4_0.zero_code, dtype=torch.uint8)
        return _in_input_order(matrix, matrix.codes, scales, INT4.name, zero_points)
    return _in_input_order(matrix, _as_int8(matrix), matrix.span_scales(), INT8.name)


def _as_int8(matrix: BlockMatrix) -> Tensor:
    return matrix.weight_type.unpack(matrix.codes).to(torch.int8).view(torch.uint8)


def _in_input_order(
    matrix: BlockMatrix, values: Tensor, scales: Tensor, quant_type: str, zero_points: Tensor | None = None
) -> Quantized:
    """Return a matrix with these codes and scales, which are in the order of the columns of `matrix`."""
    columns = matrix.column_of_each_input()
    if matrix.order is not None:
        values = values[:, columns]
    return Quantized(values, scales, zero_points, columns // matrix.span_size, quant_type, matrix.dtype)
