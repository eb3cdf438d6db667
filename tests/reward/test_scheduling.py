"""Guided requests beside others, on the fake models, whose cache checks every read."""

import dataclasses
from collections import defaultdict
from random import Random

from rayspec.protocol import EngineRequest, Guidance, Sampling, Score
from rayspec.reward.guided import RewardGuided
from rayspec.scheduler.limits import Limits
from tests.support.fake_models import (
    PLAIN,
    VOCABULARY,
    FakeConnector,
    assert_all_free,
    executor_for,
    fake_workers,
    plain_decoding,
)


def decode(tokens):
    return "".join("x" if token % 7 else "\n" for token in tokens)


def test_requests_that_arrive_together_share_their_prompt_and_a_kept_step_is_no_round():
    executor = executor_for(Limits(256, 900, 900, proposer=PLAIN), rule=RewardGuided(decode, True), length=2)
    for name in "abcd":
        executor.add(EngineRequest(name, [5] * 600, Sampling(1, 600), 32, guidance=Guidance(0.1, "\n\n", 8)))
    stats = [each.stats for each in fake_workers(executor, Random(0)).run_all(executor) if each.stats]
    assert sorted(each.cached_tokens for each in stats) == [0, 592, 592, 592]
    assert [each.rounds for each in stats] == [0] * 4


def run_schedule(seed):
    """The drafter is always right, so whoever writes a step, the answer is the plain one."""
    random = Random(seed)
    limits = Limits(random.choice([7, 12, 60]), 110, 110, 8, random.choice([5, 16, 20, 64]), proposer=PLAIN)
    limits = dataclasses.replace(limits, swap_blocks=random.choice([0, 20]))
    connector = FakeConnector()
    rule = RewardGuided(decode, target_scores=(judges := random.random() < 0.7))
    limits = dataclasses.replace(limits, hybrid_blocks=0 if judges else random.choice([0, 3, 9]))  # of recurrent state
    placement = random.choice(["colocated", "dedicated"])
    executor = executor_for(limits, float, placement, rule, connector, length=random.choice([0, 3]))
    workers = fake_workers(executor, random)
    stems = [random.choices(range(VOCABULARY), k=40) for _ in range(3)]
    workers.reward = lambda items: [Score(random.random()) for _ in items]
    connector.executor = executor
    connector.target = workers.target.target
    requests = []
    queues = defaultdict(list)
    answers = defaultdict(list)
    for number in range(10):
        prompt = random.choice(stems)[: random.choice([1, 16, 16, 19, 32, 35])]
        guidance = Guidance(random.choice([0, 0.2, 0.6]), random.choice(["\n", "never"]), random.choice([4, 20]))
        requests.append(EngineRequest(str(number), prompt, Sampling(1, len(prompt)), random.choice([1, 17, 40])))
        requests[-1].guidance = guidance if random.random() < 0.7 else None
    arrivals = list(requests)
    while arrivals or executor.scheduler.requests or any(queues.values()):
        busy = [queue for queue in queues.values() if queue]
        if arrivals and (random.random() < 0.4 or not busy):
            executor.add(arrivals.pop())
        else:
            if (pending := random.choice(busy).pop(0)).role == "target":
                connector.catch_up(pending)
            executor.complete(pending, workers.run(pending))
        for pending in executor.next_steps():
            queues[pending.role if workers.drafter is not workers.target else "target"].append(pending)
    for output in executor.scheduler.outputs.take():
        answers[output.request_id] += output.token_ids
    assert [answers[each.id] for each in requests] == [*map(plain_decoding, requests)]
    assert_all_free(executor, workers)


def test_every_schedule_gives_the_plain_answer_and_frees_its_blocks():
    for seed in range(100):
        run_schedule(seed)


def test_no_block_is_shared_while_its_last_token_waits_for_a_step_to_be_scored():
    limits = Limits(64, 200, 200, prompt_chunk=64, proposer=PLAIN)
    guidance = Guidance(0.1, "never", 64)
    executor = executor_for(limits, rule=RewardGuided(decode, True), length=0)
    workers = fake_workers(executor, Random(0))
    steps = []
    later = EngineRequest("c", [7] * 19, Sampling(1, 19), 4)
    executor.add(EngineRequest("a", [5] * 5, Sampling(1, 5), 70, guidance=guidance))  # its step spends the budget
    executor.add(EngineRequest("b", [7] * 16, Sampling(1, 16), 70, guidance=guidance))
    while (executor.table.num_rule_tokens > 0).sum() < 2:
        steps += executor.next_steps()
        executor.complete(pending := steps.pop(0), workers.run(pending))
    executor.add(later)
    outputs = [each for each in workers.run_all(executor) if each.request_id == "c"]
    assert [token for each in outputs for token in each.token_ids] == plain_decoding(later)


def test_a_request_is_not_given_back_in_the_middle_of_a_reasoning_step():
    executor = executor_for(Limits(4, 64, 10, proposer=PLAIN), rule=RewardGuided(decode, True), length=0)
    workers = fake_workers(executor, Random(0))
    steps = []
    for name in "ab":  # the target writes every step, and the second request is preempted in its first
        guidance = Guidance(2, "never", 40)
        executor.add(EngineRequest(name, [5] * 20, Sampling(1, 20), 40, cache_salt=name, guidance=guidance))
    while not executor.scheduler.totals.preemptions:
        steps += executor.next_steps()
        executor.complete(pending := steps.pop(0), workers.run(pending))
    executor.scheduler.give_back(["b"])
    assert len(executor.scheduler.requests["b"].tokens) > 20 and not executor.scheduler.outputs.take()
