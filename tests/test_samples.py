"""Every YAML file in actors/ and clusters/ is valid, by Ray's own schema where it has one."""

from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import fillout_defaults, validate_config
from ray.runtime_env import RuntimeEnv
from ray.serve.schema import ServeDeploySchema

from rayspec import ConfigError
from rayspec.config import build_config
from rayspec.serve import build_app
from rayspec.settings_text import read_settings

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("actors/*.yaml")), ids=lambda path: path.name)
def test_actor_files(path):
    assert build_config(read_settings(path)).target.model
    assert path.name in (path.parent / "README.md").read_text()


def check_serve(config):
    schema = ServeDeploySchema.model_validate(config)
    assert "host" in config["http_options"]  # the schema's default is every interface
    for application in schema.applications:
        assert application.import_path == "rayspec.serve:build_app"
        build_app(application.args)


def check_pods(cluster):
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        mounted = {mount["name"] for container in pod["containers"] for mount in container["volumeMounts"]}
        assert mounted == {volume["name"] for volume in pod["volumes"]}


def check_service(resource):
    check_serve(yaml.safe_load(resource["spec"]["serveConfigV2"]))
    check_pods(resource["spec"]["rayClusterConfig"])


def check_job(resource):
    check_environment(yaml.safe_load(resource["spec"]["runtimeEnvYAML"]))
    check_pods(resource["spec"]["rayClusterSpec"])


def check_environment(config):
    assert set(config) <= RuntimeEnv.known_fields
    RuntimeEnv(**config)


CHECKS = {
    "launcher.yaml": lambda config: validate_config(fillout_defaults(config)),
    "serve.yaml": check_serve,
    "ray-service.yaml": check_service,
    "ray-job.yaml": check_job,
    "runtime-env.yaml": check_environment,
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("clusters/*.yaml")), ids=lambda path: path.name)
def test_cluster_files(path):
    CHECKS[path.name](yaml.safe_load(path.read_text()))
    assert path.name in (path.parent / "README.md").read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"apikey": "x"}, "Did you mean api_key"),
        ({"engine": "a", "target": "b"}, "either"),
        ({"max_queued": "-1"}, "max_queued"),
    ],
)
def test_wrong_application_arguments_are_refused(args, message):
    with pytest.raises(ConfigError, match=message):
        build_app(args)
