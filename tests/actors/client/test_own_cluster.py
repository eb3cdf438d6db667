"""Jobs, named engines, Serve's own commands and the examples, on a head that the test starts."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from pyarrow import parquet

from tests.support.commands import Started
from tests.support.head import BIN, free_port, started_head
from tests.support.rig import Rig
from tests.support.server import KEY, Server
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def head():
    with started_head() as started:
        yield started


def test_a_submitted_job_refuses_an_output_that_would_vanish(head, tmp_path):
    shutil.copytree(ROOT / "rayspec", tmp_path / "rayspec", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "examples/requests.jsonl", tmp_path)
    command = "python", "-m", "rayspec", "batch", "requests.jsonl", "results.jsonl"
    refused = head.run("ray", "job", "submit", "--address", head.dashboard, "--working-dir", tmp_path, "--", *command)
    assert refused.returncode == 1 and "would vanish" in refused.stdout


def test_the_batch_job_example(head, models, tmp_path):
    output = tmp_path / "results.jsonl"
    result = head.run("python", ROOT / "examples/batch_job.py", head.dashboard, output, "--target", models.target)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [json.loads(line)["response"]["status_code"] for line in output.read_text().splitlines()] == [200] * 3


@pytest.mark.parametrize(
    ("example", "shown"), [("python_api.py", "tokens a round"), ("raw_actors.py", "draft tokens accepted")]
)
def test_the_python_examples(head, models, example, shown):
    result = head.run("python", ROOT / "examples" / example, models.target, models.good)
    assert result.returncode == 0 and shown in result.stdout, result.stderr


def test_a_named_engine_outlives_its_driver_and_is_served_by_serve_run(head, models):
    head.python(
        "import sys, rayspec; rayspec.Engine(sys.argv[1], sys.argv[2], name='kept')", models.target, models.good
    )
    expected = Rig(models.target).one("the", max_tokens=16)
    port = free_port()
    assert head.run("serve", "start", "--http-host", "127.0.0.1", "--http-port", port).returncode == 0
    arguments = "run", "rayspec.serve:build_app", "engine=kept", "served_model_name=tiny", f"api_key={KEY}"
    with Started(*arguments, program=[BIN / "serve"], env=head.env, stderr=subprocess.DEVNULL):
        server = Server(port)
        eventually(server.healthy, 120)
        assert (
            server.client.completions.create(model="tiny", prompt="the", temperature=0).choices[0].text == expected.text
        )
        assert server.request("/v1/models", key="wrong")[0] == 401
    assert head.run("serve", "shutdown", "--yes", "--address", head.dashboard).returncode == 0

    code = """
import os, sys, pytest, ray
from rayspec import *
from rayspec.actors.router.actor import Router
def worker_ids(engine):
    return ray.get([each.pid.remote() for each in engine._connection.ask(Router.workers)[0]])
with pytest.raises(EngineError, match="Running: kept"):
    Engine.connect("other")
with Engine.connect("kept") as engine:
    with pytest.raises(ConfigError, match="Use Engine.connect"):
        Engine(sys.argv[1], name="kept")
    workers = worker_ids(engine)
    os.kill(engine._connection.ask(Router.pid), 9)
    print(engine.generate("the", SamplingParams(temperature=0, max_tokens=16))[0].token_ids)
    assert worker_ids(engine) == workers
    engine.shutdown()
"""
    assert head.python(code, models.target) == str(expected.token_ids)
    eventually(lambda: head.free_cpus() == 2)


def test_the_replicas_of_a_program_that_is_killed_end_with_it(head, models):
    code = "import os, sys, rayspec; engine = rayspec.Engine(sys.argv[1]); os.kill(os.getpid(), 9)"
    assert head.run("python", "-c", code, models.target).returncode == -9
    eventually(lambda: head.free_cpus() == 2, 60)


def test_serve_deploy_with_the_sample_file_then_frees_everything(head, models, tmp_path):
    config = yaml.safe_load((ROOT / "clusters/serve.yaml").read_text())
    server = Server(free_port())
    config["http_options"]["port"] = server.port
    config["applications"][0]["args"] |= {"target": models.target, "draft": models.good, "speculation.length": 2}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    assert head.run("serve", "deploy", tmp_path / "serve.yaml", "--address", head.dashboard).returncode == 0
    eventually(server.healthy, 180)
    response = server.client.completions.create(
        model=server.client.models.list().data[0].id, prompt="the", temperature=0
    )
    assert response.choices[0].text == Rig(models.target).one("the", max_tokens=16).text
    assert head.free_cpus() == 0
    assert head.run("serve", "shutdown", "--yes", "--address", head.dashboard).returncode == 0
    eventually(lambda: head.free_cpus() == 2, 60)


def test_the_parquet_pipeline_example_as_a_job(head, models, tmp_path):
    command = "python", "parquet_pipeline.py", "questions.parquet", tmp_path / "answers", models.target
    result = head.run(
        "ray", "job", "submit", "--address", head.dashboard, "--working-dir", ROOT / "examples", "--", *command
    )
    assert result.returncode == 0, result.stdout[-3000:]
    rows = parquet.read_table(tmp_path / "answers").to_pylist()
    assert sorted(row["id"] for row in rows) == [*range(8)] and all(
        row["finish_reason"] and not row["error"] for row in rows
    )
    eventually(lambda: head.free_cpus() == 2, 60)
