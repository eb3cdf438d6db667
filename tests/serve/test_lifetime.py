"""The engine of a Ray Serve application lives as long as the application, whatever becomes of its HTTP replica."""

import json
import subprocess

import psutil
import pytest
import yaml

from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.commands import Started
from tests.support.head import BIN, free_port, started_head
from tests.support.server import KEY, Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

REQUEST = {"model": "sql", "prompt": "the", "temperature": 0}


@pytest.fixture(scope="module")
def head():
    with started_head() as started:
        yield started


def actors(head):
    """Return the process id of each living actor, by its class."""
    code = """
import json, ray
ray.init()
living = [each for each in ray._private.state.actors().values() if each["State"] == "ALIVE"]
print(json.dumps({each["ActorClassName"]: each["Pid"] for each in living}))
"""
    return json.loads(head.python(code))


def kill_http_replica(head):
    (pid,) = [pid for name, pid in actors(head).items() if name.startswith("ServeReplica")]
    replica = psutil.Process(pid)
    replica.kill()
    eventually(lambda: not replica.is_running())


def post(server, path, body):
    status, _, text = server.request(path, body)
    assert status == 200, text
    return json.loads(text)


def health(server):
    eventually(server.healthy, 240)
    return json.loads(server.request("/health")[2])


def check_that_the_state_outlives_the_replica(head, server, models, tmp_path):
    assert health(server)["weights_version"] == 0
    post(server, "/update_weights_from_disk", {"model_path": tiny.save(tiny.model(1), tmp_path / "new")})
    post(server, "/v1/load_lora_adapter", {"lora_name": "sql", "lora_path": save_adapter(models.target, tmp_path)})
    before = post(server, "/v1/completions", REQUEST)
    kill_http_replica(head)
    assert health(server)["weights_version"] == 1
    after = post(server, "/v1/completions", REQUEST)
    assert after["choices"][0]["text"] == before["choices"][0]["text"]
    assert after["system_fingerprint"] == before["system_fingerprint"]


def check_that_nothing_is_left(head):
    ours = {"Router", "Coordinator", "WorkerActor", "EngineKeeper"}
    eventually(lambda: not ours & set(actors(head)), 120)
    eventually(lambda: head.free_cpus() == 2, 60)


def test_under_serve_run(head, models, tmp_path):
    server = Server(free_port())
    assert head.run("serve", "start", "--http-host", "127.0.0.1", "--http-port", server.port).returncode == 0
    arguments = "run", "rayspec.serve:build_app", f"target={models.target}", f"api_key={KEY}", "enable_controls=true"
    with Started(*arguments, program=[BIN / "serve"], env=head.env, stderr=subprocess.DEVNULL):
        check_that_the_state_outlives_the_replica(head, server, models, tmp_path)
    assert head.run("serve", "shutdown", "--yes", "--address", head.dashboard).returncode == 0
    check_that_nothing_is_left(head)


def test_under_serve_deploy_and_through_a_new_deployment(head, models, tmp_path):
    server = Server(free_port())

    def deploy(*applications):
        config = {"http_options": {"host": "127.0.0.1", "port": server.port}, "applications": list(applications)}
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        result = head.run("serve", "deploy", tmp_path / "serve.yaml", "--address", head.dashboard)
        assert result.returncode == 0, result.stderr

    def application(**others):
        arguments = {"target": models.target, "api_key": KEY, "enable_controls": True} | others
        return {"name": "llm", "import_path": "rayspec.serve:build_app", "args": arguments}

    deploy(application())
    eventually(lambda: "Router" in actors(head), 120)
    kill_http_replica(head)  # This leaves an engine that has only begun to load.
    check_that_the_state_outlives_the_replica(head, server, models, tmp_path)

    deploy(application(served_model_name="second"))  # Its engine needs the cores that the first one has.
    eventually(lambda: server.healthy() and '"second"' in server.request("/v1/models")[2], 240)
    assert health(server)["weights_version"] == 0

    kill_http_replica(head)  # No replica is left that could stop the engine.
    deploy()
    check_that_nothing_is_left(head)
