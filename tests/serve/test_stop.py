"""How `rayspec serve` ends: on a signal, or when its embedded Ray dies."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.server import serving
from tests.support.waiting import eventually

ENDLESS = 65_000


@pytest.fixture
def server(roomy):
    """A server in its own process group. Afterwards, none of its processes or temporary folders may be left."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with serving("--target", roomy, env={"TMPDIR": folder}, process_group=0) as started:
            assert started.command.family() and list(Path(folder).glob("rayspec-*"))
            yield started
            eventually(lambda: not started.command.family(), 10)
        assert not list(Path(folder).glob("rayspec-*"))


def start_stream(server, tokens):
    chunks = server.client.completions.create(
        model="", prompt="a", max_tokens=tokens, stream=True, extra_body={"ignore_eos": True}
    )
    next(chunks)
    return chunks


def error_that_ends(chunks):
    """Return the body of a stream's error event. A broken connection would have no body."""
    with pytest.raises(openai.APIError) as caught:
        list(chunks)
    return caught.value.body


@pytest.mark.slow
def test_sigterm_to_the_process_group_drains(server):
    """`timeout` signals its command, and then its whole group."""
    chunks = start_stream(server, 2000)
    process = server.command.process
    process.terminate()
    os.killpg(process.pid, signal.SIGTERM)

    eventually(lambda: "INFO Stopping" in server.log())
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert process.wait(60) == 0


@pytest.mark.parametrize("victim", ["raylet", pytest.param("gcs_server", marks=pytest.mark.slow)])
def test_the_death_of_ray_ends_the_streams_and_the_server_with_its_cause(server, victim):
    chunks = start_stream(server, ENDLESS)
    (daemon,) = [process for process in server.command.family() if process.name() == victim]
    daemon.kill()

    assert error_that_ends(chunks)["code"] == "engine_error"
    assert server.command.process.wait(30) == 1
    assert f"error: Ray's {victim} was ended by signal 9" in server.log()


@pytest.mark.slow
def test_sigterm_to_every_process_ends_the_streams_with_an_error(server):
    """By default, systemd signals all of a service's processes."""
    chunks = start_stream(server, ENDLESS)
    for process in sorted(server.command.family(), key=lambda process: process.create_time()):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()

    assert error_that_ends(chunks)["code"] == "engine_error"
    assert server.command.process.wait(30) == 1


@pytest.mark.slow
def test_a_draining_server_refuses_new_requests_and_ctrl_c_ends_its_streams(server):
    chunks = start_stream(server, ENDLESS)
    server.command.process.terminate()
    eventually(lambda: server.request("/health")[0] == 503)
    status, _, text = server.request("/v1/completions", {"prompt": "a"})
    assert (status, json.loads(text)["error"]["code"]) == (503, "shutting_down")

    server.command.process.send_signal(signal.SIGINT)
    assert error_that_ends(chunks)["code"] == "shutting_down"
    assert server.command.process.wait(60) == 130
    assert "Traceback" not in server.log()


@pytest.mark.slow
def test_the_limits_end_a_drain_and_a_shutdown_that_would_never_finish(roomy, tmp_path):
    program = tmp_path / "impatient.py"
    program.write_text(
        "from rayspec.cli.main import main\n"
        "from rayspec.serve.standalone import lifecycle, watchdog\n"
        "lifecycle.DRAIN_SECONDS = 1\n"
        "watchdog._SHUTDOWN_SECONDS = 3\n"
        "main()\n"
    )
    with serving("--target", roomy, program=[sys.executable, program]) as server:
        chunks = start_stream(server, ENDLESS)
        for process in server.command.family():
            if process.pid != server.command.process.pid:
                process.suspend()
        server.command.process.terminate()

        assert error_that_ends(chunks)["code"] == "shutting_down"
        assert server.command.process.wait(30) == 1
        assert "error: The engine did not stop in 3 s" in server.log()
        eventually(lambda: not server.command.family(), 10)
