"""Reward-guided decoding against the paper's loop, written out over plain decoding."""

import math
import statistics
from random import Random

import pytest

from rayspec import EngineError, RequestError, SamplingParams
from tests.support import tiny
from tests.support.fake_models import assert_all_free
from tests.support.rewards import arbitrary
from tests.support.rig import Rig, answer

STEPS = {"delimiter": "e", "longest_step": 11}
_random = Random(1)
_stem = [_random.randrange(3, 331) for _ in range(40)]
PROMPTS = [[*_stem[: _random.randrange(40)], _random.randrange(3, 331)] for _ in range(12)]
_SETTINGS = [{"temperature": 0}, {"temperature": 0.9}, {"temperature": 0.7, "repetition_penalty": 1.3}]
PARAMS = [SamplingParams(max_tokens=50, seed=n, **_SETTINGS[n % 3]) for n in range(12)]


def loop(models, prompt, params, function, threshold, draft_positions=512):
    """The tokens, and how many of them the drafter wrote."""
    target = Rig(models.target)
    drafter = Rig(models.good)
    decode = target.encoder.tokenizer.decode
    tokens = []
    drafted = 0
    while len(tokens) < params.max_tokens and tokens[-1:] != [tiny.END]:
        longest = min(STEPS["longest_step"], params.max_tokens - len(tokens))
        asked = params.model_copy(update={"max_tokens": longest, "stop": (STEPS["delimiter"],)})
        step = drafter.generate([prompt + tokens], asked)[0].token_ids
        if function:
            steps = decode([each for each in tokens + step if each != tiny.END]).split(STEPS["delimiter"])
            steps = steps[:-1] if len(steps) > 1 and not steps[-1].strip() else steps
            reward = function(decode(prompt, skip_special_tokens=True), steps)
        else:
            scored = target.one(prompt + tokens + step, max_tokens=0, prompt_logprobs=0).prompt_logprobs[-len(step) :]
            reward = math.exp(statistics.fmean(each.logprob for each in scored))
        if reward >= threshold and len(prompt + tokens) + longest - 1 <= draft_positions:
            tokens = tokens + step
            drafted = drafted + len(step)
        else:
            tokens += target.generate([prompt + tokens], asked)[0].token_ids
    return tokens, drafted


@pytest.mark.parametrize(("reward", "threshold"), [({"model": "target"}, 0.25), ({"function": arbitrary}, 0.5)])
def test_it_is_the_papers_loop_whatever_the_batch_the_cache_and_the_speculation(models, reward, threshold):
    cases = list(zip(PROMPTS, PARAMS, strict=True))
    expected = [loop(models, *case, reward.get("function"), threshold, 70) for case in cases]
    assert 0.15 < sum(drafted for _, drafted in expected) / sum(len(tokens) for tokens, _ in expected) < 0.85
    preemptions = 0
    for limits in (
        {"max_running": 1, "length": 0},
        {"prompt_chunk": 3, "length": 7},
        {"speculation": {"policy": "auto", "lookups": ("ngram",)}},
        {"speculation": {"placement": "dedicated"}, "blocks": 11},
        {"blocks": 7, "prefix_cache": False},
        {"blocks": 9, "prompt_chunk": 8},
        {"blocks": 14},
    ):
        settings = reward | STEPS | {"threshold": threshold}
        rig = Rig(models.target, models.good, reward=settings, draft_positions=70, **limits)
        streams = rig.stream(PROMPTS, PARAMS)
        assert [[t for piece in pieces for t in piece.token_ids] for pieces in streams] == [t for t, _ in expected]
        for pieces in streams:
            assert all(piece.lossy for piece in pieces)
            assert all("e" in rig.encoder.tokenizer.decode(p.token_ids) or len(p.token_ids) == 11 for p in pieces[:-1])
        assert_all_free(rig.executor, rig.workers)
        preemptions += rig.scheduler.totals.preemptions
    assert preemptions


@pytest.mark.parametrize(
    ("reward", "alone"),
    [
        ({"model": "target", "threshold": 0}, "good"),
        ({"model": "target", "threshold": 1e-300}, "good"),
        ({"function": lambda *_: 1, "threshold": 1}, "good"),
        ({"model": "target", "threshold": 1.01}, "target"),
        ({"function": lambda *_: 0.99, "threshold": 1}, "target"),
    ],
)
@pytest.mark.slow
def test_the_extreme_thresholds_give_one_model_alone(models, reward, alone):
    harder = [{"stop": ["th", "ab"]}, {"min_tokens": 20, "stop": " "}, {"max_tokens": 0}, {"frequency_penalty": 1}]
    harder += [{"structured_outputs": {"regex": "([a-f]{3},你好 ){5}"}}]
    params = PARAMS + [SamplingParams(seed=5, **{"max_tokens": 60} | each) for each in harder]
    prompts = PROMPTS + PROMPTS[: len(harder)]
    outputs = Rig(models.target, models.good, reward=reward | STEPS).generate(prompts, params)
    by_model = {
        name: [*map(answer, Rig(getattr(models, name)).generate(prompts, params))] for name in ("good", "target")
    }
    assert [*map(answer, outputs)] == by_model[alone] and by_model["good"] != by_model["target"]


def test_exact_requests_share_the_batch_and_stay_exact(models):
    params = [each.model_copy(update={"reward_threshold": n % 2 * 2}) for n, each in enumerate(PARAMS)]
    outputs = Rig(models.target, models.good, reward={"model": "target"} | STEPS).generate(PROMPTS, params)
    assert [*map(answer, outputs[1::2])] == [*map(answer, Rig(models.target).generate(PROMPTS[1::2], PARAMS[1::2]))]
    assert [each.lossy for each in outputs] == [True, False] * 6


def test_a_kept_step_is_run_once_by_each_model(models):
    rig = Rig(models.target, models.good, reward={"model": "target", "threshold": 1e-300} | STEPS)
    rig.executor.timeline = timeline = []
    rig.one(_stem, max_tokens=100, ignore_eos=True)
    for actor in "target", "drafter":
        assert sum(shape.rows for each in timeline if each.actor == actor for shape in each.shapes) == 139


@pytest.mark.parametrize(
    ("function", "message"), [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: 7, "returned 7")]
)
def test_a_wrong_reward_function_fails_its_request(models, function, message):
    with pytest.raises(EngineError, match=message):
        Rig(models.target, models.good, reward={"function": function}).one("the")


def test_the_log_shows_where_a_reward_function_failed(models, caplog):
    with pytest.raises(EngineError):
        Rig(models.target, models.good, reward={"function": lambda *_: 1 / 0}).one("the")
    assert "lambda *_: 1 / 0" in caplog.text


def test_what_cannot_be_honoured_is_refused(models):
    with pytest.raises(RequestError, match="no logprobs"):
        Rig(models.target, models.good, reward={"model": "target"}).one("the", logprobs=1)
    with pytest.raises(RequestError, match="has no reward"):
        Rig(models.target).one("the", reward_threshold=0.5)
