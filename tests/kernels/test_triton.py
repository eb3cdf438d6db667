"""The Triton back end, in processes of its own: the interpreter must be chosen before triton is imported."""

import sys
from pathlib import Path

import pytest

from tests.support.commands import run

ROOT = Path(__file__).parents[2]
WITHOUT_RAY = "import sys; sys.modules.update(ray=None, pydantic=None, typer=None); import rayspec.gpucheck.__main__"


def python(*arguments, **options):
    return run(*arguments, program=[sys.executable], seconds=900, **{"cwd": ROOT} | options)


@pytest.mark.timeout(1000)
@pytest.mark.parametrize("gpus", ["", pytest.param("0", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_gpucheck_passes_and_writes_its_report(gpus, tmp_path):
    result = python("-c", WITHOUT_RAY, env={"CUDA_VISIBLE_DEVICES": gpus, "PYTHONPATH": str(ROOT)}, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    (report,) = tmp_path.iterdir()
    assert result.stdout == f"{report.read_text()}The report is in {report.name}.\n"
    assert "ok     dense: speculative equals plain" in result.stdout and "Verifying five" in result.stdout


@pytest.mark.parametrize(
    "check",
    [
        "top_k_with_top_p_reads_a_row_at_most_6_times",
        "each_kernel_matches_its_reference",
        pytest.param("an_int8_cache_matches_its_reference", marks=pytest.mark.slow),
        pytest.param("the_sampler_keeps_what_the_reference_keeps", marks=pytest.mark.slow),
        pytest.param("a_gguf_model_of_mixed_types_gives_the_cpus_logits", marks=pytest.mark.slow),
        pytest.param("stripes_take_turns_at_a_long_context", marks=pytest.mark.slow),
        pytest.param("one_tile_serves_every_number_of_rows", marks=pytest.mark.slow),
        pytest.param("every_tile_gives_the_same_bits", marks=pytest.mark.slow),
    ],
)
def test_in_the_interpreter(check):
    result = python("-m", "tests.support.interpreted", check)
    assert result.returncode == 0, result.stderr[-3000:]
