"""What a client sees while `rayspec serve` starts."""

import contextlib
import json
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from rayspec.errors import ResourceError
from rayspec.serve.placeholder import Placeholder
from tests.support.commands import Started
from tests.support.head import free_port
from tests.support.server import Server, serving
from tests.support.waiting import eventually


def test_a_request_that_comes_too_early_is_told_to_try_again():
    with contextlib.closing(Placeholder("127.0.0.1", port := free_port())):
        status, headers, text = Server(port).request("/v1/completions", {"prompt": "a" * (1 << 20)})
    assert (status, headers["retry-after"], json.loads(text)["error"]["code"]) == (503, "2", "starting")


def test_no_connection_is_lost_when_the_port_passes_to_the_next_listener():
    placeholder = Placeholder("127.0.0.1", port := free_port())
    assert placeholder.keep_connections()
    with socket.create_server(("127.0.0.1", port), reuse_port=True) as successor, contextlib.ExitStack() as stack:
        placeholder.shutdown()  # so that connections queue up
        early = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 10)) for _ in range(20)]
        placeholder.close()
        for connection in early:
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.0 503"
        successor.settimeout(10)
        with socket.create_connection(("127.0.0.1", port), 10) as late, successor.accept()[0] as accepted:
            assert accepted.getpeername() == late.getsockname()


def test_a_port_is_not_shared_with_another_server_that_allows_it():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other, pytest.raises(ResourceError, match="--port"):
        Placeholder("127.0.0.1", other.getsockname()[1])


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
