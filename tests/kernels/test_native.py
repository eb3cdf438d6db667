"""The C kernels against the reference kernels, for each instruction set that this CPU can run."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from scipy import stats

from rayspec.kernels.activation import SILU
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, SamplingMetadata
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_operation_matches_its_reference(native, dtype):
    assert not any((problems := disagreements(native, Trial(dtype))).values()), problems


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


def attend(kernels, qkv, lengths, heads, kv_heads, size, dtype, chunk, reach=WHOLE):
    """Sequences fed `chunk` tokens at a time into shuffled blocks whose unused slots hold NaN."""
    generator = torch.Generator().manual_seed(chunk)
    cache = kernels.kv_cache(1, 8 * len(lengths), kv_heads, size, dtype).layer(0)
    cache.keys.fill_(math.nan)
    cache.values.fill_(math.nan)
    tables = torch.randperm(8 * len(lengths), generator=generator).int()
    angles = torch.outer(torch.arange(128.0), 0.7 ** torch.arange(size // 2))
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    sequence = torch.repeat_interleave(torch.tensor(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])
    result = torch.empty(len(qkv), heads * size)
    for step in range(math.ceil(max(lengths) / chunk)):
        rows = positions // chunk == step
        layout = AttentionMetadata(
            positions[rows].int(),
            0 * positions[rows].int(),
            8 * sequence[rows].int(),
            positions[rows].int() % chunk,
            tables,
        )
        some = qkv[rows]
        out = result[rows]
        kernels.rope_and_store(some, rotations, cache, layout)
        kernels.attention(some, cache, layout, reach, out)
        result[rows] = out
    return result


@pytest.mark.parametrize("window", [1, 19])
def test_a_sliding_window_ignores_chunking_too(native, window):
    qkv = torch.randn(120, 15 * 64)
    whole, *others = (
        attend(native, qkv, [87, 33], 9, 3, 64, torch.float16, n, AttentionParameters(window)) for n in (99, 1, 7)
    )
    assert all(torch.equal(whole, other) for other in others)


@pytest.mark.parametrize("shape", [(9, 3, 64), (4, 4, 24), (10, 1, 6), (2, 2, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_matches_its_reference_and_ignores_chunking(native, shape, dtype):
    lengths = [70, 1, 16, 33]
    qkv = torch.randn(sum(lengths), (shape[0] + 2 * shape[1]) * shape[2])
    whole = attend(native, qkv, lengths, *shape, dtype, chunk=128)
    torch.testing.assert_close(whole, attend(REFERENCE, qkv, lengths, *shape, dtype, chunk=128), atol=2e-5, rtol=1e-4)
    for chunk in 1, 5, 19:
        assert torch.equal(attend(native, qkv, lengths, *shape, dtype, chunk), whole)


def test_half_precision_cache_rounds_and_saturates_like_torch(native):
    values = torch.cat(
        [torch.randn(58) * 10.0 ** torch.linspace(-9, 5, 58), torch.tensor([1e9, -1e9, 0, 2049, 2051, 6e-5])]
    )
    zero = torch.zeros(1, dtype=torch.int32)
    rotations = torch.ones(1, 64)
    caches = [kernels.kv_cache(1, 1, 1, 64, torch.float16).layer(0) for kernels in (native, REFERENCE)]
    for kernels, cache in zip((native, REFERENCE), caches, strict=True):
        kernels.rope_and_store(values.repeat(3)[None], rotations, cache, AttentionMetadata(*[zero] * 5))
    assert torch.equal(caches[0].values, caches[1].values)


@pytest.mark.parametrize("build", [name for name in BUILDS if name != "portable"])
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_bits_depend_on_neither_threads_nor_vector_width(build, threads):
    matrix = torch.randn(500, 300).bfloat16()
    x = torch.randn(30, 300)
    qkv = torch.randn(90, 15 * 64)

    def everything(kernels):
        tensors = [linear(kernels, matrix, x, int8=int8) for int8 in (False, True)]
        tensors.append(attend(kernels, qkv, [60, 30], 9, 3, 64, torch.float16, 64))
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
