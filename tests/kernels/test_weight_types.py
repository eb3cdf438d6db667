"""Each row of the table of weight types describes what the C kernels store and compute."""

import pytest
import torch

from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.quantized import Quantized
from rayspec.kernels.weight_types import BLOCK_TYPES, QUANT_TYPES, WEIGHT_TYPES, ScaleType

OUTPUTS = 256
INPUTS = 256


def matrix_of_every_code(weight_type):
    """Return a matrix with scales of one and zero points of zero, whose row n has only the nth code."""
    group_size = weight_type.group_sizes[0]
    codes = (torch.arange(OUTPUTS) % 2**weight_type.bits).byte()
    scales = torch.ones(OUTPUTS, INPUTS // group_size)

    zeros = None
    if weight_type.has_zero_points:
        zeros = torch.zeros_like(scales, dtype=torch.uint8)
    if weight_type.scale_type is ScaleType.GROUP_E8M0:
        scales = torch.full_like(scales, 127, dtype=torch.uint8)

    groups = torch.arange(INPUTS) // group_size
    return Quantized(codes[:, None].repeat(1, INPUTS), scales, zeros, groups, weight_type.name, torch.float32)


@pytest.mark.parametrize("name", QUANT_TYPES)
def test_the_c_unpacker_agrees_with_the_torch_unpacker_on_every_code(name):
    weight_type = QUANT_TYPES[name]
    matrix = matrix_of_every_code(weight_type)
    kernels = NativeKernels(1)
    out = torch.empty(1, OUTPUTS)

    kernels.linear(kernels.weight(matrix), torch.eye(1, INPUTS), out)

    expected = weight_type.unpack(matrix.values[:, 0])
    is_number = ~expected.isnan()
    assert torch.equal(out[0, is_number], expected[is_number])


def test_every_row_but_the_block_types_is_reachable_and_takes_the_bytes_that_it_states():
    matrix = torch.randn(2048, 2048)
    plain = NativeKernels(1, packs=False)
    weights = [plain.weight(matrix), plain.weight(matrix.half()), plain.weight(matrix, int8=True)]
    for weight_type in QUANT_TYPES.values():
        weights.append(plain.weight(matrix_of_every_code(weight_type)))
    for activations in "float32", "bfloat16":
        for packs in False, True:
            weights.append(NativeKernels(1, activations=activations, packs=packs).weight(matrix.bfloat16()))

    assert {weight.weight_type.name for weight in weights} == WEIGHT_TYPES.keys() - BLOCK_TYPES.keys()
    for weight in weights:
        num_bits = weight.outputs * weight.inputs * weight.weight_type.bits
        # The planes of a weight have a little padding between them.
        assert weight.data.nbytes == pytest.approx(num_bits / 8, rel=0.02)
