import dataclasses

import pytest

from rayspec import ConfigError, ResourceError
from rayspec.config.parsing import parse_overrides
from rayspec.config.settings import build_config
from rayspec.models.loading.build import arithmetic_of
from rayspec.models.loading.description import describe
from rayspec.models.specs.model_spec import Quantization
from rayspec.models.specs.plan import Drafter, Models
from rayspec.planning.draft_placement import count_drafters
from rayspec.planning.kv_sizing import Memory, cache_blocks, with_swap
from rayspec.planning.nodes import Node
from rayspec.planning.topology import plan_topology
from rayspec.protocol import PassCost
from rayspec.scheduler.limits import Limits
from tests.deploy.sizing import topology_on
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
    with pytest.raises(ConfigError, match=r"have integer ones. Remove it\.$"):
        plan_for(dataclasses.replace(spec, quantization=Quantization("awq", 128)))


def test_a_spare_gpu_goes_to_the_drafter(plan):
    assert plan([Node(8, 4), Node(8, 1)], "target.tensor_parallel=4").draft_bundle == {"CPU": 1, "GPU": 1}
    assert plan([Node(8, 4)], "target.tensor_parallel=4").draft_bundle is None


@pytest.mark.parametrize(
    ("spare", "asked", "expected"),
    [
        (0, {}, ("colocated", 0)),
        (4, {}, ("dedicated", 0)),
        (1, {"draft.placement": "pool"}, ("pool", 1)),
        (4, {"draft.replicas": 2}, ("pool", 2)),
        (1, {"speculation.overlap": "batches"}, ("pool", 1)),
    ],
)
def test_the_drafters_placement_follows_the_settings_and_the_spare_gpus(spare, asked, expected):
    settings = {"target": {"model": "qwen3-32b", "tensor_parallel": 4}, "draft": "qwen3-1.7b", "replicas": 4}
    topology = topology_on(build_config(settings, asked), [Node(64, 16 + spare, gpu_type="L40")])
    assert (topology.placement, topology.pool) == expected


def test_the_cost_model_takes_a_pool_only_where_it_keeps_up():
    target = PassCost(0.025, 2e-4, 1e-7, 0)
    draft = PassCost(0.005, 3e-5, 1e-7, 0)
    assert count_drafters(target, draft, 2, [0, 1], 16, 500) == 1
    assert count_drafters(target, draft, 64, [0, 1], 16, 500) == 0
    assert count_drafters(target, PassCost(0.001, 1e-9, 0, 0), 4, [1, 2, 3, 4], 64, 500) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["draft.placement=dedicated", "draft.replicas=1"], "size of a pool"),
        (["draft.replicas=2"], "each replica uses one draft actor"),
        (["draft.model=ngram", "draft.placement=pool"], "is for a draft model"),
        (["draft.placement=pool", "reward.model=target"], "A draft pool does not work with reward"),
        (["routing.head_start=8", "reward.model=target"], "head_start does not work with reward"),
        (["draft.placement=colocated", "draft.accelerator_type=L4"], "uses the target's GPU"),
        (["target.device=cpu", "draft.accelerator_type=L4"], "names a kind of GPU"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(plan, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan([Node(2, 0)], *settings)


def test_a_kind_of_gpu_that_the_cluster_lacks_is_named(plan):
    with pytest.raises(ResourceError, match=r"asks for 1 x L4, and the cluster has 0 free.* kinds \(H100\)"):
        plan([Node(8, 8, gpu_type="H100")], "draft.accelerator_type=L4")


def test_swap_space_stays_within_the_hosts_memory():
    def blocks(free, swap_space="auto"):
        config = build_config({"scheduler.swap_space": swap_space})
        return with_swap(Limits(100, 100), config, PassCost(1, 1, 0, 0), 2**16, free * 2**20).swap_blocks

    assert [blocks(9999), blocks(80), blocks(9999, 1), blocks(9999, 0)] == [100, 20, 1024, 0]
    with pytest.raises(ResourceError, match="swap_space is 1 GiB"):
        blocks(80, 1)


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
