"""The Triton back end, in processes of its own: the interpreter must be chosen before triton is imported."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.support.commands import run

ROOT = Path(__file__).parents[2]
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
WITHOUT_RAY = "import sys; sys.modules.update(ray=None, pydantic=None, typer=None); import rayspec.gpucheck.__main__"


def python(*arguments, **options):
    return run(*arguments, program=[sys.executable], seconds=600, cwd=ROOT, **options)


@pytest.mark.timeout(700)
@pytest.mark.parametrize(
    "gpus",
    [
        "",
        pytest.param("0", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]),
    ],
)
@pytest.mark.slow
def test_references_padding_and_speculation_agree(gpus):
    result = python("-c", WITHOUT_RAY, env={"CUDA_VISIBLE_DEVICES": gpus})
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert "ok     dense: speculative equals plain" in result.stdout and "Verifying five" in result.stdout


@pytest.mark.timeout(700)
@pytest.mark.parametrize("architecture", [89, *(pytest.param(each, marks=pytest.mark.slow) for each in (80, 90))])
def test_every_kernel_compiles_within_each_architectures_shared_memory(architecture):
    source = "".join(path.read_text() for path in (ROOT / "rayspec/kernels/gpu").glob("*.py"))
    result, limit = python("-m", "tests.support.compile_kernels", architecture), SHARED_BYTES[architecture]
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = json.loads(result.stdout)
    assert {each["name"] for each in compiled} == set(re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", source))
    assert [each for each in compiled if not each["bytes"] or each["shared"] > limit or each["fused"]] == []


def test_a_kernel_that_fails_its_check_gives_way_to_its_reference():
    code = """
import torch
from rayspec.gpucheck.interpreter import use_interpreter
use_interpreter()
from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.parity import Trial, disagreements
from rayspec.kernels.selection import gpu_kernels
TritonKernels.gated_silu = lambda self, gate_up, out: out.zero_()
trial = Trial(torch.float16, (), context=20, experts=False)
kernels, (warning,) = gpu_kernels(torch.device("cpu"), trial, cublas=False)
print(warning, kernels.graphs, any(disagreements(kernels, trial).values()))
"""
    result = python("-c", code)
    assert re.fullmatch(r"The Triton kernel gated_silu failed .* False False\n", result.stdout), result.stderr
