"""The block types, and int8 activations, on each instruction set that this CPU can run."""

import dataclasses
import math

import gguf
import pytest
import torch

from rayspec.kernels.conversions import from_blocks, round_to_blocks
from rayspec.kernels.parity import disagreements
from rayspec.kernels.reference import ReferenceKernels
from rayspec.kernels.trial_inputs import Trial, TrialInputs
from rayspec.kernels.weight_types import BLOCK_TYPES, GROUP_SIZE, Q4_0, Q8_0
from tests.support.builds import BUILDS, EMULATED_AMX, SLOW_BUILDS, amx_emulator, built

CPU = torch.device("cpu")
EVERY_BUILD = [*BUILDS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_BUILDS)]
CHECKPOINT_FORMATS = ("int4", "int4 reordered", "fp4", "int8")


def random_matrix(name, outputs=70, inputs=1100):
    return TrialInputs(ReferenceKernels(CPU), Trial(torch.float32)).block_matrix(BLOCK_TYPES[name], outputs, inputs)


def activations(rows, inputs):
    """Return rows whose groups differ widely in size. Some groups are zero."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, inputs, generator=generator) * 10 ** torch.randn(rows, inputs, generator=generator)
    x[::3, 64:200] = 0
    return x


def linear(kernels, weight, x):
    out = torch.full((len(x), weight.outputs), math.nan)
    kernels.linear(weight, x, out)
    return out


def fused_multiply_add(a, b, c):
    """In float64 the product is exact, and rounding the sum twice changes about one result in a billion."""
    return (a.double() * b.double() + c.double()).float()


def by_the_documented_arithmetic(matrix, x):
    """Multiply as int8_matmul.h says, one span of columns after another."""
    if matrix.order is not None:
        x = x[:, matrix.order] * (matrix.order >= 0)
    groups = x.unflatten(1, (-1, GROUP_SIZE))
    peaks = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    largest_code = torch.full_like(peaks, 127)
    codes = (groups * (largest_code / peaks)).round().flatten(1)
    activation_scales = (peaks / largest_code)[..., 0]

    numbers = matrix.weight_type.unpack(matrix.codes)
    scales = matrix.span_scales()
    offsets = matrix.span_offsets()
    out = torch.zeros(len(x), len(numbers))
    for span, first in enumerate(range(0, x.shape[1], matrix.span_size)):
        columns = slice(first, first + matrix.span_size)
        term = (codes[:, columns] @ numbers[:, columns].T) * scales[:, span]
        if offsets is not None:
            term = fused_multiply_add(offsets[:, span], codes[:, columns].sum(1, keepdim=True), term)
        out = fused_multiply_add(term, activation_scales[:, first // GROUP_SIZE, None], out)
    return out


@pytest.mark.parametrize("build", EVERY_BUILD)
def test_a_row_has_the_documented_bits_in_any_batch(build):
    kernels = built(build, activations="int8")
    x = activations(45, 1100)
    for name in BLOCK_TYPES:
        matrix = random_matrix(name)
        weight = kernels.weight(matrix)
        expected = by_the_documented_arithmetic(matrix, x)
        for rows in *range(1, 14), 16, 17, 45:
            assert torch.equal(linear(kernels, weight, x[-rows:]), expected[-rows:]), (name, rows)


@pytest.mark.parametrize("build", EVERY_BUILD)
def test_the_largest_codes_do_not_overflow(build):
    kernels = built(build, activations="int8")
    x = torch.tensor([[1.0], [-1.0]]).repeat(8, 256)
    for name, weight_type in BLOCK_TYPES.items():
        matrix = random_matrix(name, outputs=2**weight_type.bits, inputs=256)
        every_code = torch.arange(2**weight_type.bits).byte()[:, None].repeat(1, 256)
        matrix = dataclasses.replace(matrix, codes=every_code)
        assert torch.equal(linear(kernels, kernels.weight(matrix), x), by_the_documented_arithmetic(matrix, x)), name


@pytest.mark.parametrize("build", EVERY_BUILD)
@pytest.mark.parametrize("activation_type", ["int8", "float32"])
def test_matmuls_and_experts_match_their_references(build, activation_type):
    trial = Trial(torch.float32, storages=(*BLOCK_TYPES, *CHECKPOINT_FORMATS), context=40, recurrent=None)
    problems = disagreements(built(build, activations=activation_type), trial)
    assert not any(problems.values()), problems


@pytest.mark.slow
@pytest.mark.skipif(EMULATED_AMX not in SLOW_BUILDS, reason="AMX is real here, or cannot be emulated")
def test_the_emulator_runs_both_kernels_that_use_amx():
    kernels = built(EMULATED_AMX, activations="int8")
    x = activations(20, 256)
    dense = torch.randn(40, 256).bfloat16()
    for matrix, int8 in (dense, True), (round_to_blocks(dense, Q4_0), False):
        before = amx_emulator().count_dot_products()
        found = linear(kernels, kernels.weight(matrix, int8=int8), x)
        assert amx_emulator().count_dot_products() > before
        native = built("native", activations="int8")
        assert torch.equal(found, linear(native, native.weight(matrix, int8=int8), x))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_alone(value):
    kernels = built("native", activations="int8")
    x = activations(3, 1100)
    x[1, 500] = value
    is_finite = linear(kernels, kernels.weight(random_matrix("q4_0")), x).isfinite()
    assert is_finite[0].all() and is_finite[2].all() and not is_finite[1].any()


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_embeddings_are_the_dequantised_rows(name):
    matrix = random_matrix(name)
    tokens = torch.arange(8, 82, dtype=torch.int32)
    for kernels in built("native"), ReferenceKernels(CPU):
        out = torch.full((74, 1100), math.nan)
        kernels.embed(kernels.weight(matrix), tokens, 10, out)
        assert torch.equal(out[2:72], matrix.dequantised())
        assert not out[:2].any() and not out[72:].any()


@pytest.mark.parametrize("storage", CHECKPOINT_FORMATS)
def test_a_checkpoints_matrix_keeps_its_weights_with_int8_activations(storage):
    found = []
    for activation_type in "float32", "int8":
        kernels = built("native", activations=activation_type)
        weight = TrialInputs(kernels, Trial(torch.bfloat16)).weight(storage, outputs=40, inputs=256)
        assert weight.int8_activations == (activation_type == "int8")
        found.append(linear(kernels, weight, torch.eye(weight.inputs)))
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_gpus_formats_hold_each_type_exactly_unless_it_has_offsets(name):
    matrix = random_matrix(name)
    kernels = ReferenceKernels(CPU)
    converted = linear(kernels, kernels.weight(from_blocks(matrix)), torch.eye(1100)).T
    error = (converted - matrix.dequantised()).abs()
    if matrix.offsets is None:
        assert not error.any()
    else:
        assert (error <= matrix.dequantised_columns().abs().amax(1, keepdim=True) / 127).all()


@pytest.mark.parametrize("weight_type", [Q4_0, Q8_0], ids=lambda weight_type: weight_type.name)
def test_rounding_loses_no_more_than_ggmls_does(weight_type):
    matrix = torch.randn(300, 2048, generator=torch.Generator().manual_seed(0)) / 50
    matrix[0] = 0
    ggml_type = gguf.GGMLQuantizationType[weight_type.name.upper()]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), ggml_type), ggml_type))
    ours = round_to_blocks(matrix, weight_type).dequantised()
    assert (ours - matrix).norm() <= 1.005 * (theirs - matrix).norm()
    assert not ours[0].any()
