"""What a client sees while `rayspec serve` starts."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import Started, run
from tests.support.head import free_port, started_head
from tests.support.server import serving
from tests.support.waiting import eventually


@pytest.mark.slow
def test_weights_that_cannot_be_loaded_end_the_server_with_their_cause(roomy, tmp_path):
    for file in Path(roomy).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes()[: -100 if file.suffix == ".safetensors" else None])
    with Started("serve", "--port", free_port(), "--target", tmp_path, stderr=subprocess.PIPE, text=True) as command:
        eventually(lambda: len(command.family()) > 1, 60)
        _, errors = command.process.communicate(timeout=120)
        assert command.process.returncode == 1 and "model.safetensors" in errors and "Traceback" not in errors
        eventually(lambda: not command.family(), 10)


@pytest.mark.slow
def test_ctrl_c_ends_the_server_without_a_traceback(roomy):
    with serving("--target", roomy) as server:
        command = server.command
        eventually(lambda: command.family() and "Serving on" in server.log(), 120)
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(60) == 130
        eventually(lambda: not command.family(), 10)
        assert "Traceback" not in server.log()


def test_the_command_does_not_import_ray_serve():
    modules = "rayspec.cli.main, rayspec.serve.standalone.lifecycle, rayspec.serve.app"
    result = run("-c", f"import sys, {modules}; print('ray.serve' in sys.modules)", program=[sys.executable])
    assert result.stdout == "False\n", result.stderr


@pytest.mark.slow
def test_with_an_address_it_serves_on_that_cluster_and_frees_it_at_the_end(roomy):
    with started_head() as head, serving("--target", roomy, "--address", head.address, env=head.env) as server:
        assert set(server.start_statuses) == {(503, "starting"), (200, "ok")}
        assert server.request("/v1/completions", {"prompt": "a"})[0] == 200
        assert head.free_cpus() == 0
        server.command.process.terminate()
        assert server.command.process.wait(60) == 0
        eventually(lambda: head.free_cpus() == 2, 60)


@pytest.mark.slow
def test_sigterm_during_the_start_leaves_nothing_behind(roomy):
    with Started("serve", "--port", free_port(), "--target", roomy, stderr=subprocess.PIPE, text=True) as command:
        eventually(lambda: any(process.name().startswith("ray::Worker") for process in command.family()), 120)
        command.process.terminate()
        _, errors = command.process.communicate(timeout=60)
        assert "Traceback" not in errors
        eventually(lambda: not command.family(), 10)
