"""Seeded random schedules over tiny pools, checked against plain decoding and a fake KV cache."""

from collections import Counter, defaultdict
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from rayspec.kv_cache.sliding_window import window_quota
from rayspec.protocol import BLOCK_SIZE, EngineRequest, Sampling, blocks_for
from rayspec.scheduler.limits import Limits
from rayspec.speculation.control.policies import POLICIES
from rayspec.tools.simulation.workers import DeviceClock
from tests.scheduler.planted_bugs import PLANTED_BUGS
from tests.support.fake_models import (
    END,
    PLAIN,
    VOCABULARY,
    FakeConnector,
    assert_all_free,
    executor_for,
    fake_workers,
    plain_decoding,
)


def random_executor(random, clock, connector, state):
    blocks = random.choice([random.randint(3, 14), random.randint(3, 14), 40])
    limits = Limits(
        blocks=blocks,
        max_positions=min(blocks * BLOCK_SIZE, 110),
        draft_positions=random.choice([0, 40, 110, 110, 110]),
        max_running=random.choice([1, 3, 8, 8]),
        prompt_chunk=random.choice([2, 5, 16, 64]),
        prefix_cache=random.random() < 0.8,
        proposer=PLAIN,
        tries_trees=True,
        max_pause=random.choice([0.5, 2, 10]),
        swap_blocks=random.choice([0, 6, 40, 40]),
        least_swap=random.choice([0, 20]),
    )
    if state == "windows":
        limits = replace(
            limits, blocks=random.choice([14, 20, 40]), max_positions=224, window=random.choice([1, 9, 17, 40])
        )
        hybrid_blocks = window_quota(limits.window) + blocks_for(limits.prompt_chunk) + random.choice([0, 5, 12, 40])
        limits = replace(limits, hybrid_blocks=hybrid_blocks)
    elif state == "recurrent":
        limits = replace(limits, hybrid_blocks=random.choice([1, 3, 5, 20]), state_blocks=1, tries_trees=False)
    overlap = random.choice(["none", "none", "batches", "ahead", "auto"])
    return executor_for(
        limits,
        clock,
        random.choice(["dedicated", "pool"]) if overlap != "none" or random.random() < 0.25 else "colocated",
        connector=connector,
        policy=random.choice(list(POLICIES)),
        overlap=overlap,
        length=random.choice([None, 1, 3, 5, 30 if state else 20]),
        token_budget=random.choice([None, None, 4]),
        lookups=("ngram",) * (random.random() < 0.4),
        tree=random.choice([False, "auto", "auto" if overlap == "ahead" or state == "recurrent" else True]),
    )


def random_requests(random, capacity):
    stems = [[random.randrange(VOCABULARY) for _ in range(70 if capacity <= 110 else 170)] for _ in range(2)]
    requests = []
    head_start = random.choice([0, 2, 10])
    for number in range(random.randint(3, 14)):
        prompt = random.choice(stems)[
            : random.choice([1, 16, 17, 32, 33, 60] if capacity <= 110 else [1, 33, 60, 130, 170])
        ]
        if requests and random.random() < 0.3:  # the next turn of an earlier conversation
            earlier = random.choice(requests)
            prompt = earlier.prompt + plain_decoding(earlier)
        prompt = (prompt + [random.randrange(VOCABULARY) for _ in range(random.choice([0, 0, 5]))])[: capacity - 1]
        sampling = Sampling(random.randrange(2), len(prompt), stop_token_ids=random.choice([[], [END]]))
        sampling.prompt_logprobs = random.choice([None, None, None, 0])
        max_tokens = random.randint(0, min(50, capacity - len(prompt)))
        requests.append(EngineRequest(str(number), prompt, sampling, max_tokens, priority=random.choice([0, 0, 1])))
        requests[-1].head_start = head_start
        requests[-1].predicted = random.choice([None, random.uniform(1, 50)])
    return requests


def record_errors(proposer):
    """Return a list that gets the proposer's exceptions, of which a worker reports only the text."""
    propose = proposer.propose
    errors = []

    def recording_propose(request):
        try:
            return propose(request)
        except Exception as error:
            errors.append(error)
            raise

    proposer.propose = recording_propose
    return errors


def check_window_blocks(scheduler):
    """Between steps, the requests use only the window blocks that were promised, and the promises can be kept."""
    limits = scheduler.limits
    cache = scheduler.kv.cache
    num_promised = np.minimum(cache.num_blocks, window_quota(limits.window)).sum()
    num_used = limits.hybrid_blocks - cache.hybrid_pool.num_free
    assert num_used <= num_promised, "requests keep window blocks behind their windows"
    assert num_promised + blocks_for(limits.prompt_chunk) <= limits.hybrid_blocks, "too many window blocks are promised"


def run_schedule(seed, state=None):
    random = Random(seed)
    clock = DeviceClock()
    connector = FakeConnector()
    executor = connector.executor = random_executor(random, lambda: clock.now, connector, state)
    scheduler = executor.scheduler
    workers = fake_workers(executor, random, accuracy=random.choice([0, 0.7, 1]))
    requests = random_requests(random, scheduler.limits.max_positions)
    connector.target = workers.target.target
    arrivals = list(requests)
    outputs = defaultdict(list)
    seen = Counter()
    queues = {"drafter": [], "target": []}  # each worker runs its steps in order, at any time before it answers
    draft_errors = record_errors(workers.drafter.drafter)

    for _ in range(20_000 if state else 5000):
        roll = random.random()
        busy = [queue for queue in queues.values() if queue]
        assert busy or not scheduler.requests, "requests are left, but no step runs"
        if arrivals and (roll < 0.25 or not busy):
            executor.add(arrivals.pop(0))
        elif not busy:
            break
        elif 0.9 < roll < 0.93:
            clock.now += 0.2
        elif roll > 0.98:
            scheduler.abort(random.choice(requests).id, random.choice([None, "injected"]))
        else:
            if (pending := random.choice(busy).pop(0)).role == "target":
                connector.catch_up(pending)
                assert sum(len(blocks) for blocks, _ in connector.saved.values()) <= scheduler.limits.swap_blocks
                assert len(pending.slots) <= scheduler.limits.max_running
            output = workers.run(pending)
            clock.now = clock.now + random.choice([0.01, 0.03])
            if draft_errors:
                raise draft_errors[0]
            executor.complete(pending, None if pending.role == "drafter" and roll > 0.96 else output)
        for output in scheduler.outputs.take() if random.random() < 0.5 else ():
            outputs[output.request_id].append(output)
        for pending in executor.next_steps():
            queues[pending.role].append(pending)
        if state == "windows":
            check_window_blocks(scheduler)
        seen["paused"] += len(scheduler.table.requests) > scheduler.limits.max_running
        seen["turn"] += bool(scheduler.policy.has_turn.any())
        seen["late"] += executor.controller.drafter_late
        drafting = any(executor.is_running(each).any() for each in queues["drafter"])  # nothing waits for ended ones
        drafting &= not executor.controller.drafter_late
        seen[f"overlap in {executor.controller.settings.overlap}"] += drafting and bool(queues["target"])
        seen["queued"] += len(queues["target"]) > 1 and workers.drafter is workers.target
    else:
        raise AssertionError("the schedule does not end")

    for output in scheduler.outputs.take():
        outputs[output.request_id].append(output)
    for request in requests:
        check_answer(request, outputs[request.id], seen)
    assert_all_free(executor, workers)
    connector.catch_up()
    assert not connector.saved, "host memory leaked"
    totals = scheduler.totals
    seen["swapped in"] = connector.loads
    seen.update({"foreseen": totals.ahead_hits, "unforeseen": totals.ahead_rounds - totals.ahead_hits})
    seen["restored"] += workers.target.target.hybrid_blocks.restored
    seen["moved"] += workers.target.target.moves
    seen[executor.controller.settings.policy] += totals.drafts
    return seen


def check_answer(request, outputs, seen):
    assert [bool(output.finish_reason) for output in outputs] == [False] * (len(outputs) - 1) + [True]
    tokens = [token for output in outputs for token in output.token_ids]
    expected = plain_decoding(request)
    last = outputs[-1]
    if last.finish_reason in ("abort", "error"):
        assert tokens == expected[: len(tokens)]
    else:
        assert tokens == expected
        assert (last.finish_reason == "stop") == bool(set(tokens[-1:]) & set(request.sampling.stop_token_ids))
        if request.sampling.prompt_logprobs is not None:
            assert [each.token_id for each in outputs[0].prompt_logprobs] == request.prompt[1:]
    stats = last.stats
    assert stats.generated_tokens == len(tokens)
    seen.update({last.finish_reason: 1, "preempted": stats.preemptions, "cached": stats.cached_tokens})
    seen.update(accepted=stats.accepted_tokens, rejected=stats.drafted_tokens - stats.accepted_tokens)


@pytest.mark.parametrize("schedules", [150, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_schedule_gives_the_plain_answer_once_and_frees_its_blocks(schedules):
    seen = sum(map(run_schedule, range(schedules)), Counter())
    assert not seen["overlap in none"]
    endings = ["stop", "length", "abort", "error"]
    overlaps = ["overlap in batches", "overlap in ahead", "overlap in auto"]
    for situation in (
        *endings,
        *overlaps,
        *POLICIES,
        "queued",
        "preempted",
        "cached",
        "accepted",
        "rejected",
        "foreseen",
        "unforeseen",
        "moved",
        "paused",
        "turn",
        "swapped in",
        "late",
    ):
        assert seen[situation] > schedules / 10, f"the schedules seldom reach {situation}"


@pytest.mark.parametrize(("state", "own"), [("windows", "moved"), ("recurrent", "restored")])
@pytest.mark.parametrize("schedules", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_so_does_every_schedule_of_a_model_with_pages(schedules, state, own):
    seen = sum((run_schedule(seed, state) for seed in range(schedules)), Counter())
    for situation in own, "queued", "preempted", "cached", "accepted", "rejected", "paused", "swapped in":
        assert seen[situation] > schedules / 10, f"the schedules seldom reach {situation}"


@pytest.mark.parametrize("name", PLANTED_BUGS)
def test_a_planted_bug_is_caught(monkeypatch, name):
    """Only a check of the tests' own counts. Any other exception, or an assertion in the source, is a mere crash."""
    bug = PLANTED_BUGS[name]
    bug.plant(monkeypatch)
    with pytest.raises(AssertionError) as caught:
        for seed in range(600):
            run_schedule(seed, bug.state)
    raising_module = caught.traceback[-1].frame.f_globals["__name__"]
    assert not raising_module.startswith("rayspec."), f"the bug only crashed {raising_module}"
