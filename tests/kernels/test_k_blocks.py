"""bfloat16 activations and 12-bit weights, for each instruction set that this CPU can run."""

import numpy as np
import pytest
import torch

from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.parity import disagreements
from rayspec.kernels.trial_inputs import Trial
from tests.kernels.test_native import linear
from tests.support.builds import BUILDS

ACTIVATIONS = ["float32", "bfloat16"]


@pytest.fixture(params=BUILDS)
def flags(request):
    torch.manual_seed(0)
    return BUILDS[request.param]


def bits(tensor):
    return tensor.view(torch.int32)


def in_the_documented_order(matrix, x):
    """Products of bfloat16 numbers are exact in float64, so adding there and rounding is a fused multiply-add."""

    def flushed(values):
        return np.where(abs(values := values.astype(np.float32)) < 2.0**-126, 0, values).astype(np.float64)

    weights, inputs = (flushed(each.bfloat16().float().numpy()) for each in (matrix, x))
    total = np.zeros((len(x), len(matrix)))
    for first in range(0, x.shape[1], 32):
        chains = [np.zeros_like(total), np.zeros_like(total)]
        for k in range(first, min(first + 32, x.shape[1])):
            chains[k % 32 // 16] = flushed(chains[k % 32 // 16] + np.outer(inputs[:, k], weights[:, k]))
        total = flushed(total + flushed(chains[0] + chains[1]))
    return torch.from_numpy(total).float()


def test_every_operation_matches_its_reference_with_bfloat16_activations(flags):
    problems = disagreements(NativeKernels(2, flags, "bfloat16"), Trial(torch.bfloat16))
    assert not any(problems.values()), problems


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_bfloat16_products_have_the_same_bits_on_every_instruction_set_and_in_any_batch(flags, packs, threads):
    matrix = torch.randn(77, 1101).bfloat16()
    x = torch.randn(70, 1101)
    kernels = NativeKernels(threads, flags, "bfloat16", packs)
    expected = in_the_documented_order(matrix, x)
    for rows in *range(1, 27), 32, 33, 49, 67:
        assert torch.equal(linear(kernels, matrix, x[3 : 3 + rows]), expected[3 : 3 + rows])


def test_subnormal_numbers_count_as_zero(flags):
    if flags == BUILDS.get("portable", "none"):
        pytest.skip("without fused multiply-adds, a subnormal product is flushed before it is added")
    matrix = (torch.randn(40, 96) * 2.0**-62).bfloat16()
    x = torch.randn(9, 96) * 2.0**-63
    x[:3] = 2.0**60
    matrix[:3] = 2.0**-130
    x[3, ::2] = 2.0**-128
    found = linear(NativeKernels(1, flags, "bfloat16"), matrix, x)
    assert torch.equal(found, in_the_documented_order(matrix, x)) and found.any() and not found[:3, :3].any()
    assert (torch.tensor(2.0**-100) * 2.0**-30).item() > 0, "the thread's own arithmetic has changed"


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_a_long_prompt_goes_in_k_tiles_and_row_tiles_that_change_no_bit(flags, activations, packs):
    matrix = torch.randn(40, 4100).bfloat16()
    x = torch.randn(600, 4100)
    bias = torch.randn(40)
    kernels = NativeKernels(2, flags, activations, packs)
    whole = linear(kernels, matrix, x, bias)
    for rows in range(1, 15):
        assert torch.equal(whole[-rows:], linear(kernels, matrix, x[-rows:], bias))


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_packing_keeps_every_bit_pattern(flags, activations):
    matrix = torch.randn(2100, 4001).bfloat16()
    matrix.view(torch.int16).view(-1)[torch.randperm(matrix.numel())[:65536]] = torch.arange(-32768, 32768).short()
    kernels = NativeKernels(2, flags, activations, True)
    out = torch.empty(matrix.shape)
    kernels.embed(weight := kernels.weight(matrix), torch.arange(len(matrix)).int(), 0, out)
    assert weight.packing and torch.equal(bits(out) >> 16, matrix.view(torch.int16).int())


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_packing_changes_no_product(flags, activations):
    matrix = torch.randn(333, 301) * 2.0 ** torch.arange(333).div(32, rounding_mode="floor")[:, None]
    matrix.view(-1)[::211] = 0
    matrix.view(-1)[5::499] = 1e9
    matrix[7, 64:100] = -1e-9
    packed = NativeKernels(2, flags, activations, True)
    plain = NativeKernels(2, flags, activations, False)
    x = torch.randn(41, 301)
    matrix = matrix.bfloat16()
    assert packed.weight(matrix).packing and not plain.weight(matrix).packing
    for rows in *range(1, 14), 41:
        assert torch.equal(bits(linear(packed, matrix, x[:rows])), bits(linear(plain, matrix, x[:rows])))


@pytest.mark.parametrize(("zeros", "most"), [(0, 0.76), (0.009, 0.8), (0.5, 1.01)])
def test_a_weight_never_takes_more_memory_for_being_packed(zeros, most):
    matrix = (torch.randn(2048, 2048) * (torch.rand(2048, 2048) >= zeros)).bfloat16()
    weight = NativeKernels(2, packs=True).weight(matrix)
    assert sum(each.nbytes for each in (weight.data, *(weight.packing or ()))) < most * matrix.nbytes


def test_a_nan_stays_one_when_it_is_rounded(flags):
    x = torch.ones(1, 32)
    bits(x)[0, 3] = 0x7FFFFFFF
    assert linear(NativeKernels(1, flags, "bfloat16"), torch.ones(2, 32).bfloat16(), x).isnan().all()
