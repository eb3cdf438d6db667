"""No temporary folder of the cache outlives its process, however that ends."""

import sys

import pytest

from tests.support.commands import run
from tests.support.waiting import eventually

FILL_THE_CACHE = """
import os, signal
from rayspec.files.cache_folder import cache_folder
(cache_folder() / "kernels.so").write_text("compiled")
print(cache_folder() / "kernels.so", (cache_folder() / "kernels.so").read_text(), flush=True)
"""
KILL_ITSELF = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.mark.parametrize("ending", ["", KILL_ITSELF])
def test_a_cache_folder_that_cannot_be_written_leaves_no_temporary_folder(tmp_path, ending):
    temporary = tmp_path / "a temporary folder"
    temporary.mkdir()
    unwritable = tmp_path / "file"  # Permissions would not stop a test that runs as root.
    unwritable.touch()

    environment = {"XDG_CACHE_HOME": str(unwritable), "TMPDIR": str(temporary)}
    result = run("-c", FILL_THE_CACHE + ending, program=[sys.executable], env=environment)

    assert result.stdout.startswith(str(temporary)), result.stderr
    assert result.stdout.endswith("kernels.so compiled\n")
    eventually(lambda: not any(temporary.iterdir()))


@pytest.mark.slow
def test_a_process_that_is_killed_as_it_compiles_leaves_no_temporary_files(tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\ntouch "$TMPDIR/unfinished.s"\nkill -9 "$COMPILING_PROCESS"\n')
    compiler.chmod(0o755)
    program = (
        "import os; os.environ['COMPILING_PROCESS'] = str(os.getpid());"
        "from rayspec.kernels.cpu.build import load_library; load_library()"
    )

    environment = {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(temporary), "CC": str(compiler)}
    result = run("-c", program, program=[sys.executable], env=environment)

    assert result.returncode == -9
    eventually(lambda: [each.suffix for each in (tmp_path / "rayspec").iterdir()] == [".lock"])
    assert not any(temporary.iterdir())
