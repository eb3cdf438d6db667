"""The sandbox's walls, tried against files and a listener that the test has made."""

import socket
import sys
import venv
from pathlib import Path

import psutil
import pytest

from rayspec import ResourceError
from rayspec.tools.evaluation.sandbox import Sandbox
from tests.support.waiting import eventually

SANDBOX = Sandbox(Path(sys.executable), 20, 256 << 20)


@pytest.mark.parametrize(
    ("program", "passes"),
    [
        ("open('note', 'w').write('x'); print('é' * 10**6); assert open('note').read() == 'x'", True),
        ("assert 1 == 2", False),
        ("print('passed'); raise SystemExit", False),
        ("import os; os._exit(0)", False),
        ("input()", False),
        ("hog = [bytearray(1 << 20) for _ in range(1000)]", False),
        (
            "import mmap, time; hog = mmap.mmap(-1, 1 << 29); hog[::4096] = bytes(1 << 17); time.sleep(9)",
            False,
        ),
        ("with open('hog', 'wb') as file: [file.write(bytes(1 << 20)) for _ in range(300)]", False),
    ],
)
def test_only_a_program_that_ends_well_within_the_limits_passes(program, passes):
    assert SANDBOX.passes(program) == passes


def test_an_endless_loop_ends_with_its_children():
    before = set(psutil.pids())
    assert not Sandbox(SANDBOX.python, 1, 99 << 20).passes("import os\nif not os.fork(): os.setsid()\nwhile True: pass")

    def left():
        processes = psutil.process_iter(["cmdline"])
        return [p for p in processes if p.pid not in before and str(99 << 20) in (p.info["cmdline"] or [])]

    eventually(lambda: not left())


def test_it_reaches_no_listener_file_or_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "x")
    assert SANDBOX.passes("import os; assert 'A_SECRET' not in os.environ")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}, 5).close()"
        for program in connect, f"open({str(tmp_path / 'file')!r}, 'w').close()":
            assert not SANDBOX.passes(program)
            exec(program)


def test_it_reads_no_file_of_the_user(tmp_path):
    (tmp_path / "notes").write_text("private")
    program = f"assert open({str(tmp_path / 'notes')!r}).read() == 'private'"
    assert not SANDBOX.passes(program)
    exec(program)


def test_it_reaches_no_unix_socket_of_the_user(tmp_path):
    path = str(tmp_path / "socket")
    program = f"import socket\nwith socket.socket(socket.AF_UNIX) as client: client.connect({path!r})"
    with socket.create_server(path, family=socket.AF_UNIX):
        assert not SANDBOX.passes(program)
        exec(program)


def test_it_imports_from_its_own_python_and_changes_nothing_there(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "link").symlink_to(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "installed.py").touch()
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout" / "editable.py").touch()
    (packages / "editable.pth").write_text(str(tmp_path / "checkout"))

    sandbox = Sandbox(tmp_path / "link" / "bin" / "python", 20, 256 << 20)
    imports = "import installed, editable, ssl, sqlite3"
    assert sandbox.passes(imports)
    assert sandbox.passes(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {imports!r}], check=True)")
    assert not sandbox.passes("import installed; open(installed.__file__, 'w')")


def test_it_imports_from_a_folder_right_under_the_root(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "top.pth").write_text(f"/{tmp_path.parts[1]}")
    (tmp_path / "data").touch()
    sandbox = Sandbox(tmp_path / "env" / "bin" / "python", 20, 256 << 20)
    assert sandbox.passes(f"open({str(tmp_path / 'data')!r}).close()")


def test_without_isolation_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ResourceError, match="unshare command is missing"):
        SANDBOX.identity()
    (tmp_path / "unshare").write_text("#!/bin/sh\necho unshare failed: Operation not permitted >&2; exit 1")
    (tmp_path / "unshare").chmod(0o700)
    with pytest.raises(ResourceError, match=r"cannot be isolated here .*Operation not permitted"):
        SANDBOX.identity()
