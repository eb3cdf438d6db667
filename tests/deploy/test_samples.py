"""Every file in actors/ fits on the devices that it names. The files in clusters/ are tested in tests/deploy."""

import re

import pytest

from rayspec import ConfigError
from rayspec.config.parsing import read_settings
from rayspec.config.settings import build_config
from rayspec.errors import ResourceError
from rayspec.planning.nodes import Node
from rayspec.serve import build_app
from tests.deploy.sizing import GPU_FREE_BYTES, ROOT, cache_tokens, topology_on

NEEDS = re.compile(r"# Needs (?P<devices>(?:(?P<gpus>\d+) GPUs? of|a CPU and) (?P<gb>\d+) GB[a-z ]*)\.\n")


@pytest.mark.parametrize("path", sorted(ROOT.glob("actors/*.yaml")), ids=lambda path: path.name)
def test_an_actor_file_holds_its_full_context_on_the_devices_that_it_names(path):
    needs = NEEDS.match(path.read_text())
    assert needs, "The first line must name the devices, like '# Needs 1 GPU of 24 GB.'"
    assert f"| `{path.name}` | {needs['devices']} |" in (path.parent / "README.md").read_text()

    config = build_config(read_settings(path))
    gpus = int(needs["gpus"] or 0)
    gb = int(needs["gb"])
    topology = topology_on(config, [Node(8, gpus)])
    assert topology.target.device == ("cuda" if gpus else "cpu")
    tokens = cache_tokens(config, topology, GPU_FREE_BYTES[gb] if gpus else gb * 10**9)
    assert tokens >= (config.target.kv_cache_tokens or topology.target.max_positions)


def test_a_context_that_is_too_long_for_the_card_does_not_fit():
    config = build_config(read_settings(ROOT / "actors/one-gpu.yaml"), {"target": {"max_model_len": 16384}})
    with pytest.raises(ResourceError, match="max_model_len"):
        cache_tokens(config, topology_on(config, [Node(8, 1)]), GPU_FREE_BYTES[24])


def test_the_one_gpu_file_needs_no_context_limit_on_the_larger_card():
    config = build_config(read_settings(ROOT / "actors/one-gpu.yaml"), {"target": {"max_model_len": None}})
    assert cache_tokens(config, topology_on(config, [Node(8, 1)]), GPU_FREE_BYTES[48]) >= 40960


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
