"""Reward-guided decoding through the ways in, on real actors."""

import json

import pytest
import ray

from rayspec import Engine, SamplingParams
from rayspec.actors.router.actor import Router
from rayspec.api.service import Service
from rayspec.batch.job import BatchJob
from rayspec.config.settings import build_config
from rayspec.errors import ConfigError
from rayspec.frontend.outputs import join
from tests.support.rewards import TinyRewardModel
from tests.support.rig import Rig, answer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the quick brown fox"}]
STEPS = {"delimiter": "e", "longest_step": 6, "threshold": 0.5}


def test_a_reward_model_guides_and_a_crash_changes_nothing(models, tmp_path):
    oracle = TinyRewardModel("skywork", tmp_path)
    params = SamplingParams(seed=1, max_tokens=400, ignore_eos=True)
    problems = set()

    def plain_reward(problem, steps):
        problems.add(problem)
        return oracle(problem, steps, "e")

    (expected,) = Rig(models.target, models.good, reward=STEPS | {"function": plain_reward}).generate([CHAT], params)
    assert problems == {"the quick brown fox"}
    with Engine(models.target, models.good, reward=STEPS | {"model": tmp_path}, progress=False) as engine:
        (calm,) = engine.chat(CHAT, params)
        assert answer(calm) == answer(expected) and calm.lossy and 0 < calm.stats.drafter_tokens < 400
        (rank,), _ = engine._connection.ask(Router.workers)
        for actor in rank, engine._connection.handle.actor:
            stream = engine.stream(CHAT, params)
            first = next(stream)
            ray.kill(actor, no_restart=False)
            stats = (disturbed := join([first, *stream])).stats
            assert answer(disturbed) == answer(calm) and stats.replays == 1
            assert (stats.steps, stats.drafter_tokens) == (calm.stats.steps, calm.stats.drafter_tokens)

        service = Service(engine._connection.handle)
        call = service.chat(
            {"messages": CHAT, "stream": True, "max_tokens": 30, "ignore_eos": True, "reward_threshold": 0}
        )
        choices = [c["choices"][0] for each in engine._connection.pieces(call.requests) for c in call.chunks(*each)]
        assert all(each["lossy"] for each in choices) and choices[-1]["drafter_tokens"] == 30
        assert service.model_card(models.target)["lossy"]


def test_a_batch_is_labelled_and_is_not_resumed_under_another_reward(models, tmp_path):
    source = tmp_path / "in.jsonl"
    results = tmp_path / "out.jsonl"
    source.write_text('{"prompt": "the", "max_tokens": 20, "ignore_eos": true}')

    def run(threshold):
        reward = {"function": "operator:ne", "threshold": threshold}  # always 1
        config = build_config({"target": models.target, "draft": models.good, "reward": reward})
        BatchJob(str(source), str(results), config, {}, []).run(None)

    run(0.5)
    (choice,) = json.loads(results.read_text())["response"]["body"]["choices"]
    assert (choice["lossy"], choice["drafter_tokens"]) == (True, 20)
    with pytest.raises(ConfigError, match="another model, reward"):
        run(0.6)
