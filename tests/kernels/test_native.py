"""The C kernels against the reference kernels, for each instruction set that this CPU can run."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from scipy import stats

from rayspec.kernels.activation import SILU
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.interface import AttentionParameters, SamplingMetadata
from rayspec.kernels.noise import gumbel, noise_key
from rayspec.kernels.parity import disagreements
from rayspec.kernels.reference import ReferenceKernels
from rayspec.kernels.trial_inputs import Trial
from tests.support.builds import BUILDS, built

CPU = torch.device("cpu")
WHOLE = AttentionParameters()
REFERENCE = ReferenceKernels(CPU)


@pytest.fixture(params=BUILDS)
def native(request):
    torch.manual_seed(0)
    return built(request.param)


@pytest.mark.parametrize(
    "trial",
    [
        Trial(torch.float32),
        Trial(torch.bfloat16),
        # The first tree lies across the end of one of attention's chunks.
        Trial(torch.float32, (), context=259, quantized_kv=torch.int16, experts=False, recurrent=None),
        Trial(torch.float32, (), head_size=64, quantized_kv=torch.int8, experts=False, recurrent=None),
    ],
)
def test_every_operation_matches_its_reference(native, trial):
    assert not any((problems := disagreements(native, trial)).values()), problems


def linear(kernels, matrix, x, bias=None, int8=False):
    out = torch.full((len(x), len(matrix)), math.nan)
    kernels.linear(kernels.weight(matrix, bias, int8=int8), x, out)
    return out


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "float16", "int8"])
def test_linear_matches_its_reference_and_ignores_the_batch(native, storage):
    int8 = storage == "int8"
    matrix = torch.randn(333, 301).to(torch.bfloat16 if int8 else getattr(torch, storage))
    x = torch.randn(41, 301)
    bias = torch.randn(333)
    whole = linear(native, matrix, x, bias, int8)
    torch.testing.assert_close(whole, linear(REFERENCE, matrix, x, bias, int8), atol=4e-3 if int8 else 2e-4, rtol=1e-4)
    for rows in range(1, 27):
        assert torch.equal(linear(native, matrix, x[3 : 3 + rows], bias, int8), whole[3 : 3 + rows])


def test_integer_sums_cannot_overflow(native):
    matrix = torch.ones(3, 20_001).bfloat16()
    x = torch.tensor([[5.0], [-5], [0]]).expand(3, 20_001).contiguous()
    torch.testing.assert_close(linear(native, matrix, x, int8=True), x @ matrix.float().T, atol=0, rtol=1e-4)


@pytest.mark.parametrize("int8", [False, True])
def test_embed_reads_packed_rows_and_zeroes_other_ranks_tokens(native, int8):
    matrix = torch.randn(70, 19).bfloat16()
    tokens = torch.arange(95, 175, dtype=torch.int32)
    ours, theirs = torch.full((2, 80, 19), math.nan)
    native.embed(native.weight(matrix, int8=int8), tokens, 100, ours)
    REFERENCE.embed(REFERENCE.weight(matrix, int8=int8), tokens, 100, theirs)
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(ours[5:75], matrix.float(), atol=0.03 * int8, rtol=0)
    assert not ours[:5].any() and not ours[75:].any()


def summaries(kernels, logits):
    kernels.summarise_into(logits, out := torch.empty(len(logits), 3))
    return out


def rowwise(kernels, x, update, weight):
    residual = x.clone()
    normed = torch.empty_like(x)
    gated = torch.empty(len(x), x.shape[1] // 2)
    kernels.add_and_norm(residual, update, weight, 1e-5, normed)
    kernels.activate(*(x * 30).chunk(2, 1), SILU, gated)
    return residual, normed, gated


@pytest.mark.parametrize("width", [6, 74, 576])
@pytest.mark.parametrize("updated", [False, True])
def test_norm_and_activation_match_their_references(native, width, updated):
    inputs = torch.randn(50, width), torch.randn(50, width) if updated else None, torch.randn(width)
    torch.testing.assert_close(rowwise(native, *inputs), rowwise(REFERENCE, *inputs))


@pytest.mark.parametrize("build", [name for name in BUILDS if name != "portable"])
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_bits_depend_on_neither_threads_nor_vector_width(build, threads):
    matrix = torch.randn(500, 300).bfloat16()
    x = torch.randn(30, 300)

    def everything(kernels):
        tensors = [linear(kernels, matrix, x, int8=int8) for int8 in (False, True)]
        return [each.tolist() for each in (*tensors, *rowwise(kernels, x, x, x[0]), summaries(kernels, x))]

    assert everything(built(build, threads)) == everything(built("native"))


@pytest.mark.parametrize("build", BUILDS)
def test_a_build_has_the_name_that_the_fingerprint_trusts_only_if_it_fuses_multiply_adds(build):
    """The second product is 1 - 2**-26, which is 1 if it is rounded before it is added."""
    kernels = built(build)
    matrix = torch.tensor([[-1, 1 + 2**-13]])
    x = torch.tensor([[1, 1 - 2**-13]])
    is_fused = linear(kernels, matrix, x).item() == -(2**-26)
    assert (kernels.name == "native") == is_fused


@pytest.mark.parametrize(
    "draw",
    [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (0.7, 40, 1, 0),
        (1.3, 0, 0.8, 0),
        (0.9, 0, 1, 0.05),
        (2, 50, 0.9, 0.02),
        (1, 1, 1e-9, 1),
    ],
)
def test_sample_gives_the_reference_tokens_and_noise_bits(native, draw):
    logits = (torch.randn(20, 1003) * 3).round(decimals=1)  # with ties
    logits[:, 7] = -math.inf
    metadata = [
        SamplingMetadata(*draw[:3], math.log(draw[3]) if draw[3] else -math.inf, noise_key(-5, row))
        for row in range(20)
    ]
    ours = logits.clone()
    theirs = logits.clone()
    assert native.sample(ours, metadata) == REFERENCE.sample(theirs, metadata)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("fill", [-math.inf, math.nan])
@pytest.mark.parametrize("temperature", [0, 1])
def test_sample_reports_a_row_with_no_finite_score(native, fill, temperature):
    for kernels in native, REFERENCE:
        assert kernels.sample(torch.full((1, 50), fill), [SamplingMetadata(temperature, 5, 0.9, -math.inf, 1)]) == [-1]


def test_summaries_match_their_reference(native):
    logits = torch.randn(5, 1003) * 4
    logits[:, 3] = -math.inf
    torch.testing.assert_close(summaries(native, logits), summaries(REFERENCE, logits), atol=1e-5, rtol=0)


def test_noise_is_gumbel_and_independent_across_seeds_positions_and_tokens():
    rows = torch.stack([gumbel(noise_key(seed, position), 50_000, CPU) for seed in range(3) for position in range(3)])
    assert stats.kstest(rows.flatten().double(), "gumbel_r").pvalue > 0.001
    rows = torch.cat([rows[:, 1:], rows[:1, :-1]])
    assert (torch.corrcoef(rows) - torch.eye(10)).abs().max() < 0.02


def test_noise_is_frozen():
    """A change here changes the answer to every seeded request."""
    assert gumbel(noise_key(7, 11), 49152, CPU).view(torch.int32).long().sum().item() == 13314014886389


@pytest.mark.parametrize("kept", [0, 20_000])
@pytest.mark.slow
def test_a_damaged_library_in_the_cache_is_built_again(tmp_path, monkeypatch, kept):
    whole = Path(NativeKernels(1)._library._name)
    (folder := tmp_path / "rayspec").mkdir()
    shutil.copy(whole.with_suffix(".sha256"), folder)
    (folder / whole.name).write_bytes(whole.read_bytes()[:kept])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert NativeKernels(1)._library._name == str(folder / whole.name)
    assert (folder / whole.name).stat().st_size == whole.stat().st_size
