"""How a cache is divided between blocks and pages, at the sizes of published models."""

import pytest
from transformers import AutoConfig

from rayspec import ConfigError
from rayspec.config.parsing import parse_overrides
from rayspec.config.settings import build_config
from rayspec.models.loading.description import spec_of
from rayspec.models.specs.plan import Models
from rayspec.planning.hybrid_sizing import with_hybrid_blocks
from rayspec.planning.kv_sizing import Memory, cache_blocks
from rayspec.planning.nodes import Node
from rayspec.planning.topology import plan_topology
from rayspec.protocol import BLOCK_SIZE

FREE = 20 << 30  # beside the weights


def planned(family, *settings, **shape):
    """transformers' default configs have the shapes of gpt-oss-120b, Qwen3.5-9B and Gemma 2 2B."""
    spec = spec_of(family, AutoConfig.for_model(family, **shape), "bfloat16")
    config = build_config(parse_overrides(settings))
    plan = plan_topology(config, Models(spec, None, spec.vocab_size), [Node(8, 1)], False).target
    blocks = cache_blocks(config, [(Memory("GPU", FREE, measured=True), plan, 0)])
    return plan, with_hybrid_blocks(config.limits("cuda", blocks, plan.max_positions, 0), plan)


def test_sliding_windows_nearly_double_the_tokens_that_gpt_oss_can_hold():
    plan, limits = planned("gpt_oss")
    assert limits.window == 128 and plan.cache_bytes(limits.blocks, 0) == pytest.approx(0.85 * FREE, rel=0.001)
    assert 1.8 < limits.blocks * BLOCK_SIZE / (0.85 * FREE / plan.kv_bytes_per_token(0)) < 2


def test_a_window_that_is_half_the_context_is_not_kept_apart():
    assert planned("gemma2")[1].hybrid_blocks == 0


def test_recurrent_state_takes_at_most_half_the_memory_and_limits_the_batch():
    plan, limits = planned("qwen3_5_text", "scheduler.max_running=256")
    assert 0.49 < limits.hybrid_blocks * plan.state_bytes(0) / plan.cache_bytes(limits.blocks, 0) <= 0.5
    assert 100 < limits.max_running == limits.hybrid_blocks < 256


def test_a_short_context_leaves_a_full_batch_its_states():
    assert planned("qwen3_5_text", "target.max_model_len=64", "scheduler.max_running=16")[1].hybrid_blocks == 34


@pytest.mark.parametrize("setting", ["speculation.tree=true", "speculation.length=21", "reward.model=target"])
def test_what_recurrent_layers_cannot_take_back_is_refused(setting):
    with pytest.raises(ConfigError, match=f"recurrent layers.*{setting.partition('=')[0]}"):
        planned("qwen3_5_text", setting)
