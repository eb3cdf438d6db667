"""The files in clusters/ are valid for Ray and KubeRay, and give their engines the devices and the tokens they need."""

import copy
import re
import shlex
import tomllib

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv
from ray.serve.schema import ServeDeploySchema

from rayspec.config.parsing import parse_overrides, read_settings
from rayspec.config.settings import build_config
from rayspec.planning.nodes import Node
from rayspec.serve import build_app
from tests.deploy.kuberay import RayJob, RayService
from tests.deploy.pins import PINS, PYPI_TORCH, ROOT, versions
from tests.deploy.sizing import GPU_FREE_BYTES, cache_tokens, topology_on

CLUSTERS = ROOT / "clusters"
CLONE_IN_IMAGE = "/home/ray/rayspec"
NODE_START_SECONDS = 900  # to boot a machine and pull an image of over 10 GB


def read(name):
    return yaml.safe_load((CLUSTERS / name).read_text())


def settings_of(command):
    """The settings that a rayspec command's --config and --set give."""
    words = shlex.split(command)
    path = words[words.index("--config") + 1].removeprefix(f"{CLONE_IN_IMAGE}/")
    overrides = [words[index + 1] for index, word in enumerate(words) if word == "--set"]
    return build_config(read_settings(ROOT / path), parse_overrides(overrides))


def check_serve(config):
    schema = ServeDeploySchema.model_validate(config)
    assert "host" in config["http_options"]  # the schema's default is every interface
    (application,) = schema.applications
    assert application.import_path == "rayspec.serve:build_app"
    build_app(application.args)
    return application.args


def check_devices(config, autoscaling):
    """The largest cluster that Ray may make holds the engine, with the ranks on one node. Returns the topology."""
    node_types = autoscaling["available_node_types"]
    head = node_types[autoscaling["head_node_type"]]["resources"]
    assert (head["CPU"], head.get("GPU", 0)) == (0, 0)
    nodes = [
        Node(each["resources"]["CPU"], each["resources"].get("GPU", 0))
        for each in node_types.values()
        for _ in range(each["max_workers"])
    ]
    assert len(nodes) <= autoscaling["max_workers"]
    assert config.target.device == "cuda"
    assert config.timeouts.placement >= NODE_START_SECONDS
    topology = topology_on(config, nodes)
    assert topology.one_node
    assert cache_tokens(config, topology, GPU_FREE_BYTES[24]) >= topology.target.max_positions
    return topology


def check_kuberay(cluster, config):
    assert cluster.ray_version == PINS["ray"]
    assert cluster.auth_options.mode == "token"
    head = cluster.head_group_spec
    workers = cluster.worker_group_specs
    assert ports(head).items() >= {"gcs-server": 6379, "dashboard": 8265}.items()
    for group in head, *workers:
        assert group.container.image == head.container.image
        assert [each.secret_ref.name for each in group.container.env_from] == ["rayspec"]  # it holds HF_TOKEN
    for group in workers:
        assert group.min_replicas <= group.replicas <= group.max_replicas
        assert cluster.enable_in_tree_autoscaling or group.replicas == group.max_replicas
        assert "nvidia.com/gpu" in [each.key for each in group.template.spec.tolerations]

    spec = cluster.model_dump(by_alias=True, exclude_unset=True)
    resource = {"metadata": {"name": "rayspec", "namespace": "default"}, "spec": spec}
    topology = check_devices(config, _derive_autoscaling_config_from_ray_cr(resource))

    # Kubernetes evicts a pod that writes more than its limit, and each pod downloads its whole model.
    limits = {group.group_name: group.container.resources.limits for group in workers}
    for name, plan in ("target", topology.target), ("draft", topology.draft):
        for resource in "ephemeral-storage", "memory":
            assert int(limits[name][resource].removesuffix("Gi")) * 2**30 > 1.2 * plan.weight_bytes() * plan.ranks


def ports(group):
    return {port.name: port.container_port for port in group.container.ports}


@pytest.mark.parametrize("name", ["ray-service.yaml", "ray-service-pool.yaml"])
def test_ray_service(name):
    spec = RayService.model_validate(read(name)).spec
    serve = yaml.safe_load(spec.serve_config_v2)
    check_kuberay(spec.cluster, build_config(check_serve(serve)))
    assert serve["http_options"]["host"] == "0.0.0.0"
    for group in spec.cluster.head_group_spec, *spec.cluster.worker_group_specs:
        assert ports(group)["serve"] == serve["http_options"]["port"]  # for the Service and the readiness probe


def test_ray_job():
    spec = RayJob.model_validate(read("ray-job.yaml")).spec
    check_kuberay(spec.cluster, settings_of(spec.entrypoint))
    assert spec.shutdown_after_job_finishes


def test_launcher():
    written = read("launcher.yaml")
    config = prepare_config(copy.deepcopy(written))
    validate_config(config)
    (command,) = re.findall(r"ray job submit .*", (CLUSTERS / "launcher.yaml").read_text())
    check_devices(settings_of(command), config)

    assert config["auth_mode"] == "token"
    for node_type in config["available_node_types"].values():
        assert node_type["node_config"]["ImageId"]  # Ray's default AMI is too old for CUDA 13
    (token,) = (remote for remote, local in config["file_mounts"].items() if local.endswith("huggingface/token"))
    assert f"--env HF_TOKEN_PATH={token.replace('~', '/home/ray')}" in config["docker"]["run_options"]
    assert ".venv" in config["rsync_exclude"]


def test_serve_file():
    config = read("serve.yaml")
    check_serve(config)
    assert config["http_options"]["host"] == "127.0.0.1"


def test_runtime_environment():
    config = read("runtime-env.yaml")
    assert set(config) <= RuntimeEnv.known_fields
    RuntimeEnv(**config)
    assert "/.venv" in config["excludes"]


def test_the_base_image_has_the_pinned_ray_and_the_cuda_of_the_pinned_torch():
    cuda = "".join(versions(PYPI_TORCH)["cuda-toolkit"].split(".")[:2])
    image = f"rayproject/ray:{PINS['ray']}-py311-cu{cuda}"
    assert re.findall(r"^FROM (.*)", (CLUSTERS / "Dockerfile").read_text(), re.MULTILINE) == [image]
    assert read("launcher.yaml")["docker"]["image"] == image


def test_the_image_takes_what_the_build_reads_and_no_hidden_folder():
    lines = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert lines[0] == "*"
    taken = {line[1:] for line in lines if line.startswith("!")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert taken >= {
        "rayspec",
        "actors",
        "constraints.txt",
        "pyproject.toml",
        project["readme"],
        *project["license-files"],
    }
    assert [name for name in taken if name.startswith(".") or not (ROOT / name).exists()] == []


@pytest.mark.parametrize("path", sorted(CLUSTERS.glob("*.yaml")), ids=lambda path: path.name)
def test_the_readme_lists_each_file(path):
    assert f"| `{path.name}` |" in (CLUSTERS / "README.md").read_text()
