"""The bytes that the planner counts are the bytes that a worker allocates."""

import dataclasses

import pytest
import torch

from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.forward.caches import Caches, allocate_cache
from rayspec.models.specs.kv_cache_spec import KV_CACHE_TYPES, FullAttentionSpec, KVCacheType
from rayspec.models.specs.model_spec import Attention, DeltaNet, LayerSpec, ModelSpec
from rayspec.models.specs.plan import HybridCachePlan, ModelPlan
from rayspec.protocol import BLOCK_SIZE

KERNELS = ReferenceKernels(torch.device("cpu"))
FULL = Attention(heads=9, kv_heads=3, head_size=24)
MIXERS = {
    "full attention": [FULL, FULL],
    "windows": [FULL, dataclasses.replace(FULL, window=9, head_size=64)],
    "shared KV": [FULL, dataclasses.replace(FULL, source=0)],
    "recurrent": [FULL, DeltaNet(heads=6, kv_heads=2, key_size=12, value_size=16)],
}


def plan_of(mixers, dtype="bfloat16", **options):
    spec = ModelSpec(
        source="tiny",
        revision=None,
        dtype=dtype,
        family="llama",
        stack=tuple(LayerSpec(mixer, mlp_size=8) for mixer in mixers),
        hidden_size=72,
        vocab_size=100,
        max_positions=64,
        norm_epsilon=1e-5,
    )
    return ModelPlan(spec, "cpu", threads=1, vocab_size=100, max_positions=64, **options)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", MIXERS)
def test_the_plan_counts_what_each_rank_allocates(name, dtype, ranks):
    plan = plan_of(MIXERS[name], dtype, ranks=ranks, hybrid_cache=HybridCachePlan(least=3, most=3, per_block=1))
    for rank, shard in enumerate(plan.shards):
        caches = Caches(plan.spec, KERNELS, shard, blocks=5, hybrid_blocks=3)
        tensors = caches.by_block() + caches.by_hybrid_block()
        assert sum(tensor.nbytes for tensor in tensors) == plan.cache_bytes(blocks=5, rank=rank)


def test_a_token_of_llama_3_8b_takes_128_kib():
    plan = plan_of([Attention(heads=32, kv_heads=8, head_size=128)] * 32)
    assert plan.kv_bytes_per_token(0) == 128 * 1024


def test_a_draft_head_also_counts_its_targets_hidden_states():
    plan = plan_of([FULL])
    head = dataclasses.replace(plan, spec=dataclasses.replace(plan.spec, target=plan.spec))
    assert head.kv_bytes_per_token(0) - plan.kv_bytes_per_token(0) == 2 * plan.spec.hidden_size


def test_a_quantised_type_is_counted_and_allocated_with_its_scales(monkeypatch):
    cache_type = KVCacheType("int8", scale_dtype="float16")
    monkeypatch.setitem(KV_CACHE_TYPES, "float16", cache_type)
    plan = plan_of([Attention(heads=4, kv_heads=2, head_size=64)])
    assert plan.kv_bytes_per_token(0) == 2 * 2 * (64 + 2)

    tensors = allocate_cache(KERNELS, FullAttentionSpec(2, 64, cache_type), num_layers=1, num_blocks=3)
    assert tensors["keys"].dtype == torch.int8
    assert tensors["key_scales"].shape == (1, 3, 2, BLOCK_SIZE)
    assert sum(tensor.nbytes for tensor in tensors.values()) == plan.cache_bytes(blocks=3, rank=0)
