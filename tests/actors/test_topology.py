import dataclasses

import pytest

from rayspec import ConfigError, ResourceError
from rayspec.actors.cluster import Node
from rayspec.actors.memory import Memory, cache_blocks
from rayspec.actors.topology import plan_topology
from rayspec.config.parsing import parse_overrides
from rayspec.config.settings import build_config
from rayspec.models.description import describe
from rayspec.models.loading import arithmetic_of
from rayspec.models.plan import Drafter, Models
from rayspec.models.spec import Quantization
from tests.support.fake_models import PLAIN


@pytest.fixture
def plan(models):
    pair = Models(describe(models.target).spec, Drafter(describe(models.good).spec, PLAIN), 331)
    return lambda nodes, *settings, embedded=False: plan_topology(
        build_config(parse_overrides(settings)), pair, nodes, embedded
    )


def test_on_cpus_the_drafter_shares_the_targets_cores_and_is_int8(plan):
    topology = plan([Node(8, 0)], "target.tensor_parallel=2")
    assert (topology.rank_bundle, topology.draft_bundle, topology.draft.int8) == ({"CPU": 4}, None, True)


def test_bfloat16_activations_need_such_weights_and_change_the_fingerprint(models):
    def plan_for(spec, activations="bfloat16"):
        config = build_config({"target.activations": activations})
        return plan_topology(config, Models(spec, None, 331), [Node(2, 0)], False).target

    spec = describe(models.target, "bfloat16").spec
    assert arithmetic_of(plan_for(spec), "native") != arithmetic_of(plan_for(spec, "float32"), "native")
    with pytest.raises(ConfigError, match=r"have float16 ones. Remove it, or set target.dtype=bfloat16"):
        plan_for(dataclasses.replace(spec, dtype="float16"))
    with pytest.raises(ConfigError, match=r"have 4-bit ones. Remove it\.$"):
        plan_for(dataclasses.replace(spec, quantization=Quantization("awq", 128)))


def test_a_spare_gpu_goes_to_the_drafter(plan):
    assert plan([Node(8, 4), Node(8, 1)], "target.tensor_parallel=4").draft_bundle == {"CPU": 1, "GPU": 1}
    assert plan([Node(8, 4)], "target.tensor_parallel=4").draft_bundle is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["target.tensor_parallel=2", "draft.placement=dedicated"], "need 3 CPUs, and the cluster has 2 free"),
        (["target.threads=3"], "lower target.threads"),
        (["target.device=cuda"], "need 1 GPUs, and the cluster has 0 free"),
    ],
)
def test_a_shortfall_says_what_is_needed_and_what_exists(plan, settings, message):
    with pytest.raises(ResourceError, match=message):
        plan([Node(2, 0)], *settings)


def test_an_embedded_cluster_lets_a_few_ranks_share_cores_with_a_warning(plan):
    assert "share 2 cores" in plan([Node(2, 0)], "target.tensor_parallel=3", embedded=True).warnings[0]
    with pytest.raises(ResourceError, match="need 8 CPUs"):
        plan([Node(2, 0)], "target.tensor_parallel=8", embedded=True)


def test_the_cache_is_sized_from_the_memory_that_both_models_share(plan):
    topology = plan([Node(2, 0)])
    memory = Memory("node", (512 + 10) << 20)
    placements = [(memory, topology.target, 0), (memory, topology.draft, 0)]
    assert 0.8 < cache_blocks(build_config(), placements[:1]) / (2 * cache_blocks(build_config(), placements)) < 1.2
    with pytest.raises(ResourceError, match=r"Lower target.kv_cache_tokens to \d+"):
        cache_blocks(build_config({"target": {"kv_cache_tokens": 10**6}}), placements)
