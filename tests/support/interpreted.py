"""A script that runs one of these checks in Triton's interpreter, which must be chosen before triton is imported."""

import math
import sys
import tempfile
from collections import defaultdict

import torch

from rayspec.gpucheck.interpreter import use_interpreter

use_interpreter()

from triton.runtime.interpreter import InterpreterBuilder  # noqa: E402

from rayspec.gpucheck import kernel_checks  # noqa: E402
from rayspec.gpucheck.models import kernels_on  # noqa: E402
from rayspec.kernels.gpu.launcher import TritonKernels  # noqa: E402
from rayspec.kernels.interface import AttentionParameters, SamplingMetadata  # noqa: E402
from rayspec.kernels.noise import noise_key  # noqa: E402
from rayspec.kernels.parity import disagreements  # noqa: E402
from rayspec.kernels.reference import ReferenceKernels  # noqa: E402
from rayspec.kernels.trial_inputs import Trial  # noqa: E402
from rayspec.models.loading.build import load_decoder  # noqa: E402
from rayspec.models.loading.description import describe  # noqa: E402
from rayspec.models.specs.plan import ModelPlan  # noqa: E402
from tests.support import gguf_files  # noqa: E402
from tests.support.ranks import logits_of  # noqa: E402

CPU = torch.device("cpu")
kernels = kernels_on(CPU)
reference = ReferenceKernels(CPU)


def assert_samples_as_the_reference(logits, settings):
    sampling_metadata = [SamplingMetadata(*each, noise_key(1, row)) for row, each in enumerate(settings)]
    expected = logits.clone()
    assert kernels.sample(logits, sampling_metadata) == reference.sample(expected, sampling_metadata)
    assert torch.equal(logits, expected)


def top_k_with_top_p_reads_a_row_at_most_6_times():
    """Counts every float that any program loads, lists and peaks included."""
    loaded = []
    load = InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *rest):
        loaded.append(int(mask.data.sum()))
        return load(builder, pointers, mask, *rest)

    InterpreterBuilder.create_masked_load = counted
    for top_k in 20, 1000:
        loaded.clear()
        assert_samples_as_the_reference(3 * torch.randn(1, 151_669), [(0.6, top_k, 0.95, -math.inf)])
        print(top_k, sum(loaded) / 151_669)
        assert 3 <= sum(loaded) / 151_669 <= 6


def the_sampler_keeps_what_the_reference_keeps():
    width = 2100
    none = -math.inf
    settings = [(1, 1, 1, none), (1, 3000, 0.5, none), (9, 500, 0.99, -1), (0.01, 0, 0.5, none), (2, 0, 1e-9, none)]
    rows = [
        torch.randn(width),
        torch.randn(width).round() * 0,
        1e4 + torch.randn(width),
        -torch.randn(width).abs().round(),
    ]
    rows.append(torch.full((width,), none).index_fill_(0, torch.tensor([7, 2099]), -3e38))
    for row in rows:
        assert_samples_as_the_reference(row.repeat(len(settings), 1), settings)


def each_kernel_matches_its_reference():
    kernels.max_tree_rows = 512
    trial = Trial(torch.bfloat16, ("plain", "int4 reordered", "fp4", "fp8", "int8"), 3, 1, 16, 50)
    assert not any(disagreements(kernels, trial).values()), disagreements(kernels, trial)
    assert kernel_checks.attention_bits(kernels_on(CPU), (3, 1, 16), 300, 60, AttentionParameters()) is None


def an_int8_cache_matches_its_reference():
    """Heads of 24 are transformed in runs of 8."""
    kernels.max_tree_rows = 512
    trial = Trial(torch.float16, (), 2, 1, 24, 50, quantized_kv=torch.int8, experts=False, recurrent=None)
    problems = disagreements(kernels, trial)
    assert not any(problems.values()), problems
    assert kernel_checks.attention_bits(kernels_on(CPU), (3, 1, 16), 300, 60, AttentionParameters(), torch.int8) is None


def a_gguf_model_of_mixed_types_gives_the_cpus_logits():
    types = iter(["Q6_K", "Q4_K", "Q4_0", "MXFP4", "IQ4_XS"] * 4)
    with tempfile.TemporaryDirectory() as folder:
        model = gguf_files.wide_llama(f"{folder}/model.gguf", lambda name: next(types))
        plan = ModelPlan(describe(model).spec, "cpu", 1, 331, 16)
        found, expected = (logits_of(load_decoder(plan, each, 2), [5, 6, 7], 3) for each in (kernels, reference))
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()


def stripes_take_turns_at_a_long_context():
    """Sixteen KV heads have eight stripes, so they come round again at 2,048 positions."""
    for reach in AttentionParameters(), AttentionParameters(window=300):
        assert kernel_checks.attention_bits(kernels, (16, 16, 16), 2330, 17, reach) is None


def every_tile_gives_the_same_bits():
    kernels.graph_rows = ()
    kernels.has_wgmma = True
    for quant_type in "", "int4":  # the most rows have one program for all spans
        assert kernel_checks.matmul_bits(kernels, torch.bfloat16, quant_type, (1400, 1152), [1, 33, 192, 1536]) is None


def one_tile_serves_every_number_of_rows():
    single = TritonKernels(CPU, one_tile=True)
    handle = defaultdict(set)
    single.max_tree_rows = 8
    launch = single._launch

    def recorded(kernel, grid, *arguments, **options):
        handle[kernel.__name__].add(tuple(size for name, size in options.items() if name.startswith("BLOCK_")))
        launch(kernel, grid, *arguments, **options)

    single._launch = recorded
    assert kernel_checks.matmul_bits(single, torch.bfloat16, "", (72, 1024), [1, 17, 40, 130]) is None
    assert kernel_checks.attention_bits(single, (3, 1, 16), 300, 60, AttentionParameters()) is None
    assert len(handle["matmul"]) == len(handle["attend_split"] | handle["attend_prefill"]) == 1, handle
    problems = disagreements(TritonKernels(CPU, one_tile=True), Trial(torch.bfloat16, ("plain", "int4"), 3, 1, 16, 50))
    assert not any(problems.values()), problems


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
