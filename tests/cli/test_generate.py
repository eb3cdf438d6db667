import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rayspec import RayspecError, SamplingParams
from rayspec.models.hub.sources import locate_source
from tests.support.commands import Started, invoke, run
from tests.support.rig import SMALL, Rig
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]


def test_importing_and_help_load_neither_torch_nor_ray():
    code = "import sys, rayspec, rayspec.cli.main; rayspec.SamplingParams(); print({'torch', 'ray'} & set(sys.modules))"
    assert run("-c", code, program=[sys.executable]).stdout.strip() == "set()"
    assert "generate" in run("--help").stdout


def test_the_wheel_holds_one_package_and_generates_on_the_native_kernels_outside_the_checkout(models, tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    assert run("-m", "build", "--wheel", "--no-isolation", source, program=[sys.executable]).returncode == 0
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["rayspec"]

    settings = "--target", models.target, "--draft", models.good, "--max-tokens", 20, "--temperature", 0.8, "--seed", 5
    result = run("generate", "one", "two", "--json", *settings, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert "native kernels" in result.stderr
    chats = [[{"role": "user", "content": prompt}] for prompt in ("one", "two")]
    expected = Rig(models.target).generate(chats, SamplingParams(max_tokens=20, temperature=0.8, seed=5))
    for line, output in zip(map(json.loads, result.stdout.splitlines()), expected, strict=True):
        assert list(line) == ["text", "token_ids", "finish_reason", "seed", "fingerprint", "stats"]
        assert (line["text"], line["token_ids"], line["seed"]) == (output.text, output.token_ids, 5)
        assert {"drafted_tokens", "accepted_tokens", "draft_seconds", "target_seconds"} <= set(line["stats"])


@pytest.mark.parametrize("ending", ["finish", signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_the_embedded_ray_stays_on_loopback_and_leaves_nothing_behind(ending):
    locate_source(SMALL, None).weight_files()  # A command that downloads keeps its connection to the hub.
    tokens, ranks = (60, 2) if ending == "finish" else (5000, 1)
    arguments = "--target", SMALL, "--raw", "--max-tokens", tokens, "--set", f"target.tensor_parallel={ranks}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with Started("generate", "1, 2, 3, 4,", *arguments, **pipes) as command:
        assert command.process.stdout.read(2) == b" 5"
        assert len(command.family()) > 5
        assert command.outside_sockets() == []
        assert os.getpgid(command.process.pid) == os.getpgrp()  # where the terminal sends Ctrl-C
        if ending != "finish":
            command.process.send_signal(ending)
        _, errors = command.process.communicate(timeout=120)
        assert command.process.returncode == {"finish": 0, signal.SIGINT: 130, signal.SIGKILL: -9}[ending]
        assert b"Traceback" not in errors
        assert (b"tokens a second" in errors) == (ending == "finish")
        eventually(lambda: not command.family(), seconds=30 if ending == signal.SIGKILL else 0)


@pytest.fixture(scope="module")
def hub():
    """A stand-in for the hub that has one gated model."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield ours.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target owner/missing", "Check the name"),
        ("--target owner/gated", "Accept its terms"),
        ("--set speculation.lenght=3", "Did you mean speculation.length?"),
        ("--config nowhere.yaml", "Cannot read the config file"),
        ("--temperature -1", "temperature"),
    ],
)
def test_bad_input_gets_a_short_error(hub, arguments, message):
    result = run("generate", "hello", *arguments.split(), env={"HF_ENDPOINT": hub})
    last = result.stderr.splitlines()[-1]
    assert (result.returncode, result.stdout) == (1, "")
    assert last.startswith("error: ") and message in last
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target ./nowhere", "is not a folder"),
        ("--target {model} --set target.tensor_parallel=10", "Use at most 9"),
        ("--target {model} --set target.device=cuda", "need 1 GPUs"),
        ("--target {model} --address 127.0.0.1:{port}", "Cannot join Ray"),
    ],
)
def test_an_engine_that_cannot_start_names_the_cause(models, closed_port, monkeypatch, arguments, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(RayspecError, match=message):
        invoke("generate", "hello", *arguments.format(model=models.target, port=closed_port).split())
