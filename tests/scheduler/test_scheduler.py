from random import Random
from unittest.mock import Mock

import pytest

from rayspec.errors import RequestError
from rayspec.protocol import EngineRequest, Sampling
from rayspec.scheduler.executors.executor import DRAFT_CHUNKS
from rayspec.scheduler.limits import Limits
from tests.support.fake_models import PLAIN, executor_for, fake_workers, plain_decoding


def request(name, length=20, max_tokens=8, **options):
    return EngineRequest(name, [5] * length, Sampling(0, length), max_tokens, **options)


def finish(executor, workers=None):
    """Each request's stats, in the order that they finish."""
    outputs = (workers or fake_workers(executor, Random(0))).run_all(executor)
    return {output.request_id: output.stats for output in outputs if output.finish_reason}


def test_what_could_not_fit_alone_is_refused_on_arrival():
    with pytest.raises(RequestError, match="fit in 32"):
        executor_for(Limits(blocks=2, max_positions=100), length=0).add(request("a", 30, 3))


def test_lower_priority_values_go_first_then_arrival():
    executor = executor_for(Limits(8, 100, max_running=1), length=0)
    for name, priority in ("a", 0), ("b", -1), ("c", 0):
        executor.add(request(name, priority=priority))
    assert list(finish(executor)) == ["b", "a", "c"]


def news_after_each_step(executor):
    workers = fake_workers(executor, Random(0))
    scheduler = executor.scheduler
    news = []
    steps = []
    while scheduler.requests:
        steps += executor.next_steps()
        executor.complete(pending := steps.pop(0), workers.run(pending))
        news.append(scheduler.has_news)
        scheduler.outputs.take()
    return news


def test_an_answer_is_news_only_until_its_first_token_and_at_its_end():
    executor = executor_for(Limits(8, 100, prompt_chunk=16), length=0)
    executor.add(request("a"))
    assert news_after_each_step(executor) == [True] * 2 + [False] * 6 + [True]


@pytest.mark.parametrize(
    ("options", "is_streamed"), [({}, True), ({"streamed": False}, False), ({"streamed": False, "stop": ["."]}, True)]
)
def test_one_stream_or_stop_string_makes_the_outputs_streamed(options, is_streamed):
    executor = executor_for(Limits(8, 100), length=0)
    executor.add(request("a", streamed=False))
    executor.add(request("b", **options))
    executor.next_steps()
    assert executor.scheduler.outputs.are_streamed == is_streamed


def test_each_step_is_news_while_another_request_waits():
    executor = executor_for(Limits(8, 100, max_running=1), length=0)
    executor.add(request("a"))
    executor.add(request("b"))
    assert all(news_after_each_step(executor)[:8])


def test_only_the_younger_request_is_preempted():
    executor = executor_for(Limits(4, 64, 64, prefix_cache=False), length=4)
    for name in "old", "young":
        executor.add(request(name, 20, 40))
    stats = finish(executor)
    assert stats["old"].preemptions == 0 < stats["young"].preemptions


@pytest.mark.parametrize("taken_after", [10, 16, 20, 30])
def test_prompt_logprobs_are_whole_when_a_request_is_preempted_before_they_are_taken(taken_after):
    executor = executor_for(Limits(4, 64, prompt_chunk=8, prefix_cache=False), length=0)
    workers = fake_workers(executor, Random(0))
    steps = []
    scored = request("young", 20, 30)
    scored.sampling.prompt_logprobs = 0
    executor.add(request("old", 20, 20))
    executor.add(scored)
    for _ in range(taken_after):
        steps += executor.next_steps()
        executor.complete(pending := steps.pop(0), workers.run(pending))
    outputs = executor.scheduler.outputs.take()
    for pending in steps:
        executor.complete(pending, workers.run(pending))
    first, *_, last = (each for each in outputs + workers.run_all(executor) if each.request_id == "young")
    assert len(first.prompt_logprobs) == 19 and last.stats.preemptions == 1


def test_a_preempted_requests_tokens_are_not_held_back():
    executor = executor_for(Limits(8, 200), length=0)
    executor.add(request("old", 64, 60))
    executor.add(young := request("young", 60, 60, cache_salt="apart"))
    workers = fake_workers(executor, Random(0))
    while not executor.scheduler.totals.preemptions:
        for pending in executor.next_steps():
            executor.complete(pending, workers.run(pending))
    taken = {output.request_id: output.token_ids for output in executor.scheduler.outputs.take()}
    assert taken["young"] == plain_decoding(young)[:1]


@pytest.mark.parametrize(("predictor", "tokens"), [("target", 1), ("draft", 3)])
def test_a_transfer_moves_the_kv_of_every_token_but_the_last(predictor, tokens):
    connector = Mock()
    limits = Limits(8, 100, predictor=predictor)
    prefill, decode = (executor_for(limits, connector=connector, length=0) for _ in range(2))
    prefill.add(request("a", 32, prefill_only=True))
    output = [token for each in fake_workers(prefill, Random(0)).run_all(prefill) for token in each.token_ids]
    decode.add(request("a", 32, output=output, kv_source="a"))
    assert len(output) == tokens and decode.next_steps()[0].message.chunks.tolist() == [1]
    assert len(connector.save.call_args.args[-2]) == len(connector.load.call_args.args[-2]) == 2 + (tokens > 1)


def test_drafts_shrink_before_anyone_is_preempted():
    executor = executor_for(Limits(4, 64, 64, prefix_cache=False), length=20)
    for name in "ab":
        executor.add(request(name, 10, 22))
    assert [(each.preemptions, each.accepted_tokens > 0) for each in finish(executor).values()] == [(0, True)] * 2


def test_a_salt_keeps_prefixes_apart():
    executor = executor_for(Limits(16, 100, max_running=1), length=0)
    for name, salt in ("first", ""), ("salted", "x"), ("same", ""):
        executor.add(request(name, 40, cache_salt=salt))
    assert [each.cached_tokens for each in finish(executor).values()] == [0, 0, 32]


def test_a_draft_step_has_one_budget_for_all_the_prompts_that_it_catches_up_on():
    executor = executor_for(Limits(999, 999, 999, prompt_chunk=64, proposer=PLAIN), length=2, overlap="batches")
    executor.add(request("first", 641))
    finish(executor, workers := fake_workers(executor, Random(0)))
    executor.restart_drafter()  # now only the target has the prefix
    workers.drafter = fake_workers(executor, Random(0)).drafter
    for number in range(12):
        executor.add(request(str(number), 641))
    target, drafter = map(workers.run, executor.next_steps())
    assert [each.shapes[0].rows for each in (target.timing, drafter.report.timing)] == [12, DRAFT_CHUNKS * 64 + 2]


def test_requests_with_one_prompt_share_its_prefill_within_a_step():
    executor = executor_for(Limits(64, 100), length=0)
    for name in "abc":
        executor.add(request(name, 40))
    assert executor.next_steps()[0].message.chunks.tolist() == [40, 8, 8]


def test_a_colocated_round_is_one_message_that_holds_only_what_the_worker_lacks():
    executor = executor_for(Limits(64, 200, 200), length=3)
    workers = fake_workers(executor, Random(0))
    sent = []
    steps = []
    executor.add(request("a", 20, 101))
    while steps := steps + executor.next_steps():
        sent.append((len(steps), steps[0].message.update))
        executor.complete(pending := steps.pop(0), workers.run(pending))
    assert [in_flight for in_flight, _ in sent[:26]] == [2] * 26 and len(sent) <= 27  # the prefill, and 25 rounds
    assert [(len(update.added), update.tokens is None) for _, update in sent[:26]] == [(1, False)] + [(0, True)] * 25
    assert sum(len(update.blocks.values) for _, update in sent if update.blocks) == 8


def test_no_step_queues_behind_a_long_one():
    executor = executor_for(Limits(64, 999), length=0)
    executor.add(request("a", 600))
    assert len(executor.next_steps()) == 1


def test_a_colocated_draft_model_that_raises_costs_only_its_drafts():
    executor = executor_for(Limits(64, 100, 100), length=3)
    workers = fake_workers(executor, Random(0))
    workers.drafter.drafter.runner.draft = lambda _: 1 / 0
    executor.add(asked := request("a"))
    assert [token for output in workers.run_all(executor) for token in output.token_ids] == plain_decoding(asked)
