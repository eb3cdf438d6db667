import itertools

import pytest

from rayspec.frontend.outputs import Output
from rayspec.protocol import Stats
from rayspec.serve.metrics import Metrics


@pytest.mark.parametrize(("streamed", "gaps"), [(True, 1), (False, 4)])
def test_the_pieces_of_a_whole_answer_do_not_count_as_pauses(monkeypatch, streamed, gaps):
    metrics = Metrics("m", "p:")
    monkeypatch.setattr("rayspec.serve.metrics.time.perf_counter", itertools.count().__next__)
    with metrics.observing_call(1, streamed) as observe:
        for tokens in [1], [2, 3, 4, 5]:
            observe(0, Output("", tokens, None, 0, None, []))
    lines = metrics.render(None).decode().splitlines()
    assert f'p:inter_token_latency_seconds_count{{model_name="m"}} {gaps}.0' in lines
    assert 'p:inter_token_latency_seconds_sum{model_name="m"} 1.0' in lines


def test_an_answer_that_a_pause_aborts_is_counted_but_has_no_latency():
    metrics = Metrics("m", "p:")
    with metrics.observing_call(1, False) as observe:
        observe(0, Output("", [], "abort", 0, Stats(), []))
    lines = metrics.render(None).decode().splitlines()
    assert 'p:request_success_total{finished_reason="abort",model_name="m"} 1.0' in lines
    assert 'p:time_to_first_token_seconds_count{model_name="m"} 0.0' in lines
