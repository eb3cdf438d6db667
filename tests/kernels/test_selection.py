"""Kernels that are not batch-invariant run only if the user asks for them."""

from types import SimpleNamespace

import pytest
import torch
import triton

from rayspec import ResourceError
from rayspec.kernels.selection import cpu_kernels, gpu_kernels


@pytest.fixture(autouse=True)
def without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "'no-such-compiler' cannot be run"),
        ("cc --no-such-flag", "cc failed .*--no-such-flag"),
    ],
)
def test_a_missing_or_failing_compiler_is_an_error_that_gives_both_fixes(monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(ResourceError, match=f"(?s){cause}.*apt install build-essential.*target.kernels=torch"):
        cpu_kernels(1)


def test_torchs_kernels_need_no_compiler_and_come_with_a_warning():
    kernels, (warning,) = cpu_kernels(1, choice="torch")
    assert kernels.name == "torch"
    assert "tokens can differ with the batch" in warning


def test_triton_without_a_compiler_is_an_error_that_gives_both_fixes(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    monkeypatch.setattr(triton.runtime.driver, "_default", None)
    monkeypatch.setattr(triton.backends.backends["nvidia"].driver, "is_active", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="GPU-0"))

    with pytest.raises(ResourceError, match=r"no-such-compiler.*apt install .*python3-dev.*target.kernels=torch"):
        gpu_kernels("auto", cublas=False, max_rows=2560)
