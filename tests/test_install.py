"""The pins suit every wheel of torch, and `make setup` takes the right one. `make check-pins` does the full resolve."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.pins import PINS, PYPI_TORCH, ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPENDENCIES = [Requirement(each) for each in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]]


def conflicts(requirements):
    pinned = ((each, PINS.get(canonicalize_name(each.name))) for each in requirements)
    return [f"{each} is required, and {pin} is pinned" for each, pin in pinned if pin and pin not in each.specifier]


def test_the_pins_suit_pypis_wheel_of_torch():
    """After a change of torch's pin, write tests/deploy/pypi-torch.txt again from the new wheel."""
    assert conflicts(PYPI_TORCH) == []


def test_the_recorded_requirements_are_those_of_pypis_wheel():
    torch = importlib.metadata.distribution("torch")
    if sys.platform != "linux" or torch.version != PINS["torch"]:
        pytest.skip("the installed torch is not the pinned Linux wheel from PyPI")
    required = {Requirement(each) for each in torch.requires if "extra ==" not in each}
    assert required == {each for each in PYPI_TORCH if each.name != "torch"}


def test_every_dependency_is_pinned_within_its_range():
    assert {canonicalize_name(each.name) for each in DEPENDENCIES} - set(PINS) == set()
    assert conflicts(DEPENDENCIES) == []


@pytest.fixture
def make_setup(tmp_path):
    """Runs `make setup` with a pip that only logs its arguments, and fails when they contain a word of `failing`."""

    def script(name, body):
        path = tmp_path / ".venv/bin" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def run(*variables, system="Linux", driver=False, failing=()):
        for name in "Makefile", "constraints.txt", "pyproject.toml":
            shutil.copy(ROOT / name, tmp_path)
        script("python", "")
        script("uname", f"echo {system}")
        script("nvidia-smi", "true" if driver else "false")
        script("pip", 'echo "$*" >> log\n' + "".join(f'case "$*" in *{word}*) exit 1;; esac\n' for word in failing))
        (tmp_path / "log").touch()
        env = {"PATH": f"{tmp_path}/.venv/bin:{os.environ['PATH']}"}
        result = subprocess.run(["make", "setup", *variables], cwd=tmp_path, env=env, capture_output=True, text=True)
        return result, [source(line) for line in (tmp_path / "log").read_text().splitlines()]

    return run


def source(arguments):
    """What a call of pip installs."""
    assert "-c constraints.txt" in arguments
    marks = {"--no-index": "local", "/whl/cpu": "cpu index", f"torch==={PINS['torch']}": "pypi", ".[dev]": "project"}
    (name,) = (name for mark, name in marks.items() if mark in arguments)
    return name


@pytest.mark.skipif(Path("/proc/driver/nvidia/version").exists(), reason="this machine has an NVIDIA driver")
def test_linux_without_a_driver_takes_the_cpu_wheel(make_setup):
    result, calls = make_setup(failing=["--no-index"])
    assert (result.returncode, calls) == (0, ["local", "cpu index", "project"])


@pytest.mark.parametrize(
    ("variables", "machine"), [([], {"driver": True}), ([], {"system": "Darwin"}), (["TORCH=pypi"], {})]
)
def test_a_driver_a_mac_or_the_variable_takes_pypis_wheel(make_setup, variables, machine):
    result, calls = make_setup(*variables, **machine)
    assert (result.returncode, calls) == (0, ["pypi", "project"])


def test_a_local_wheel_spares_the_cpu_index(make_setup):
    result, calls = make_setup("TORCH=cpu", driver=True)
    assert (result.returncode, calls) == (0, ["local", "project"])


def test_setup_goes_on_when_the_cpu_index_is_out_of_reach(make_setup):
    result, calls = make_setup("TORCH=cpu", failing=["--no-index", "--index-url"])
    assert (result.returncode, calls) == (0, ["local", "cpu index", "project"])
    assert "No CPU wheel" in result.stdout


def test_an_unknown_wheel_is_refused(make_setup):
    result, calls = make_setup("TORCH=gpu")
    assert (result.returncode, calls) == (2, [])
    assert "Use cpu or pypi" in result.stderr
