from types import SimpleNamespace

import numpy as np
import pytest

from rayspec.workers.online_probe import CallerProbes, OnlineProbe
from rayspec.workers.target import Advance


def answer(probe, state, length, stopped=True, caller=""):
    """Give the probe one answer, five tokens a round. Returns its prediction after the first token."""
    batch = SimpleNamespace(rows={0: SimpleNamespace(caller=caller)})
    predictions = []
    counts = [*range(1, length, 5), length]
    for before, count in zip([0, *counts], counts, strict=False):
        columns = 0, 0, count, count - before, stopped and count == length, count == length
        advance = Advance(*(np.array([each]) for each in columns))
        predictions.append(probe.step(batch, advance, lambda _: state[None].copy()))
    return None if predictions[0] is None else predictions[0][0]


@pytest.mark.parametrize("width", [32, 1200])
def test_it_learns_lengths_from_hidden_states_while_serving(width):
    random = np.random.default_rng(0)
    probe = OnlineProbe(width)
    kinds = dict(zip((10, 200), random.standard_normal((2, width), np.float32), strict=True))

    def state(length):
        return kinds[length] + random.standard_normal(width, np.float32) / 2

    predictions = [answer(probe, state(length), length) for length in (10, 200) * 40]
    assert predictions[:16] == [None] * 16
    assert 5 < predictions[-2] < 20 and 100 < predictions[-1] < 400


def test_an_answer_that_is_cut_off_is_not_taken_for_a_short_one():
    probe = OnlineProbe(8)
    state = np.ones(8, np.float32)
    learnt = [answer(probe, state, 100) for _ in range(33)][-1]
    assert [answer(probe, state, 5, stopped=False) for _ in range(32)][-1] == pytest.approx(learnt)


def test_a_state_that_is_not_finite_spoils_nothing():
    probe = OnlineProbe(8)
    answer(probe, np.full(8, np.nan, np.float32), 20)
    assert [answer(probe, np.ones(8, np.float32), 20) for _ in range(32)][-1] == pytest.approx(19, rel=0.2)


def test_a_caller_is_predicted_from_its_own_answers_alone():
    state = np.ones(8, np.float32)
    found = []
    for others_length in 10, 300:
        probes = CallerProbes(OnlineProbe(8))
        for _ in range(20):
            answer(probes, state, others_length, caller="other")
            prediction = answer(probes, state, 50, caller="mine")
        found.append(prediction)
    assert found[0] == found[1] == pytest.approx(49, rel=0.2)
