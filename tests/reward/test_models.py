"""Both layouts of process reward model, against transformers."""

import pytest

from rayspec import ModelError
from rayspec.config.settings import build_config
from rayspec.frontend.pairing import read_pair
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import RewardItem
from rayspec.reward.model import ModelReward
from tests.support.mock_gpu import MockGpuKernels
from tests.support.rewards import TinyRewardModel

STEPS = ["def fib(n):", "naïve café, 你好", "", "xyz " * 150, "1, 2, 3"]


def load(models, folder, blocks, kernels=None):
    config = build_config({"target": models.target, "draft": models.good, "reward": {"model": folder}})
    spec = read_pair(config).models.reward
    return ModelReward(
        ModelPlan(spec, "cpu", 2, spec.vocab_size, spec.max_positions), kernels or NativeKernels(2), blocks, "\n\n"
    )


@pytest.mark.parametrize("layout", ["skywork", "qwen"])
def test_rewards_match_transformers_in_any_batch_and_from_any_cache(models, tmp_path, layout):
    oracle = TinyRewardModel(layout, tmp_path)
    items = [RewardItem(str(count), "Why?", STEPS[:count]) for count in range(1, len(STEPS) + 1)]
    reward = load(models, tmp_path, blocks=60)
    together = [each.reward for each in reward.score(items)]
    assert together == pytest.approx([oracle(item.problem, item.steps) for item in items], abs=1e-4)
    assert max(together) - min(together) > 0.05
    growing = []
    for item in items:
        reward.score([RewardItem("one", "Why?", [*item.steps[:-1], "a step that is refused"])])
        growing += reward.score([RewardItem("one", "Why?", item.steps)])
    assert [each.reward for each in growing] == together
    assert reward.score([RewardItem("long", "Why?", STEPS * 2)])[0].reward == 0


def test_after_a_gpus_start_up_the_rewards_are_the_same(models, tmp_path):
    TinyRewardModel("qwen", tmp_path)
    items = [RewardItem("one", "Why?", STEPS)]
    reward = load(models, tmp_path, 1, MockGpuKernels())
    reward.warm_up.check()
    reward.warm_up.resize(60)
    reward.warm_up.capture()
    assert reward.score(items) == load(models, tmp_path, 60).score(items)


def test_a_language_model_is_no_reward_model(models):
    with pytest.raises(ModelError, match="neither a v_head nor a score head"):
        load(models, models.junk, 4)
