import pytest

from rayspec.protocol import EngineRequest, Sampling
from rayspec.router.online_predictor import OnlinePredictor


def request(caller, prompt, length=0):
    return EngineRequest("", prompt, Sampling(0, len(prompt)), 1000, output=[1] * length, caller=caller)


def test_a_prediction_shows_nothing_of_another_callers_prompts():
    predictor = OnlinePredictor()
    for _ in range(20):
        predictor.observe(request("a", [5, 6], length=900), cut=False)
        predictor.observe(request("a", [7, 8], length=3), cut=False)
    assert predictor.predict(request("a", [5, 6])) > 2 * predictor.predict(request("a", [7, 8]))
    assert [predictor.predict(request("b", prompt)) for prompt in ([5, 6], [7, 8])] == pytest.approx([128, 128])


def test_the_callers_that_were_heard_of_longest_ago_are_forgotten():
    predictor = OnlinePredictor()
    prompt = [*range(256)]
    for caller in range(1100):
        predictor.observe(request(str(caller), prompt, length=3), cut=False)
    assert predictor.predict(request("0", prompt)) == pytest.approx(128)
    assert predictor.predict(request("1099", prompt)) < 64
