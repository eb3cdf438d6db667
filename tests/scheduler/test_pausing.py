"""The head start, turns and swapping, on a clock that each step moves by 30 ms."""

import itertools
from collections import defaultdict
from random import Random

import pytest

from rayspec.scheduler.limits import Limits
from rayspec.tools.simulation.workers import DeviceClock
from tests.scheduler.test_scheduler import request
from tests.support.fake_models import FakeConnector, executor_for, fake_workers, plain_decoding


class Replica:
    def __init__(self, blocks=256, max_running=1, **limits):
        self.clock = DeviceClock()
        self.connector = FakeConnector()
        limits = Limits(blocks, 900, max_running=max_running, prefix_cache=False, **limits)
        self.executor = executor_for(limits, lambda: self.clock.now, connector=self.connector, length=0)
        self.scheduler = self.executor.scheduler
        self.workers = fake_workers(self.executor, Random(0), 1, self.clock)
        self.connector.executor = self.executor
        self.connector.target = self.workers.target.target
        self.requests = {}
        self.tokens = defaultdict(list)
        self.times = defaultdict(list)
        self.ended = {}
        self.rows = 0
        self._steps = []

    def add(self, name, max_tokens, length=20, head_start=8, **options):
        self.requests[name] = request(name, length, max_tokens, head_start=head_start, **options)
        self.executor.add(self.requests[name])

    def run(self, steps=9999):
        for _ in range(steps):
            if not (waiting := self._steps + self.executor.next_steps()):
                break
            pending, *self._steps = waiting
            self.connector.catch_up(pending)
            output = self.workers.run(pending)
            self.rows += sum(shape.rows for shape in output.timing.shapes)
            self.executor.complete(pending, output)
            for output in self.scheduler.outputs.take():
                self.tokens[output.request_id] += output.token_ids
                self.times[output.request_id].append(self.clock.now)
                self.ended |= {output.request_id: output} if output.finish_reason else {}
        return self

    @property
    def longest_pause(self):
        return max(after - before for times in self.times.values() for before, after in itertools.pairwise(times))

    def assert_exact(self):
        assert self.tokens == {name: plain_decoding(each) for name, each in self.requests.items()}


@pytest.mark.parametrize(("head_start", "order"), [(8, ["short", "long"]), (0, ["long", "short"])])
def test_a_requests_first_tokens_go_before_anothers_later_ones(head_start, order):
    (replica := Replica()).add("long", 100, head_start=head_start)
    replica.run(20).add("short", 8, head_start=head_start)
    assert list(replica.run().ended) == order
    assert replica.ended["long"].stats.preemptions == 0  # there was room for both, so its KV stayed
    replica.assert_exact()


def test_a_head_start_does_not_pass_a_higher_priority():
    (replica := Replica()).add("urgent", 100, priority=-1)
    replica.run(20).add("short", 8)
    assert list(replica.run().ended) == ["urgent", "short"]


def test_below_saturation_nothing_is_paused():
    replica = Replica(max_running=3)
    for name in "abc":
        replica.add(name, 100)
        replica.run(20)
    assert replica.run().longest_pause == pytest.approx(0.03)


def test_the_running_predictor_orders_what_follows_the_head_start():
    replica = Replica(max_pause=100)
    lengths = {20: 30, 21: 10, 22: 20}
    replica.workers.target.target.predict = lengths.get
    for prompt in lengths:
        replica.add(str(prompt), 40, prompt, head_start=1, predicted=1)
    assert list(replica.run().ended) == ["21", "22", "20"]


@pytest.mark.parametrize("blocks", [256, 28])
def test_no_stream_is_held_back_for_longer_than_max_pause(blocks):
    replica = Replica(blocks, max_running=2, max_pause=1, swap_blocks=256)
    for number in range(12):
        replica.add(str(number), 120)
    assert 0.8 < replica.run().longest_pause <= 1
    assert bool(replica.connector.loads) == (blocks == 28)
    replica.assert_exact()


def test_nothing_is_paused_for_a_head_start_if_steps_are_too_long_to_keep_the_bound():
    (replica := Replica(max_pause=0.1)).add("long", 100)
    replica.run(20).add("short", 8)
    assert list(replica.run().ended) == ["long", "short"]


@pytest.mark.parametrize(("swap_blocks", "order"), [(20, ["short", "long"]), (10, ["long", "short"])])
def test_a_paused_request_goes_to_host_memory_and_past_the_cap_admission_waits(swap_blocks, order):
    (replica := Replica(12, max_running=4, swap_blocks=swap_blocks, block_bytes=1)).add("long", 60, 100)
    replica.run(20).add("short", 8, 100)
    assert list(replica.run().ended) == order
    assert replica.scheduler.totals.peak_swap_bytes == (8 if swap_blocks == 20 else 0)
    assert replica.rows == 100 + 59 + 100 + 7  # nothing was computed twice
    replica.assert_exact()


@pytest.mark.parametrize(("least_swap", "recomputed"), [(0, False), (999, True)])
def test_preemption_swaps_where_that_beats_recomputing(least_swap, recomputed):
    replica = Replica(6, max_running=2, swap_blocks=6, least_swap=least_swap)
    for name in "old", "young":
        replica.add(name, 60, head_start=0)
    assert replica.run().ended["young"].stats.preemptions
    assert (replica.rows > 2 * (20 + 59)) == recomputed
    replica.assert_exact()


def test_only_requests_that_do_not_run_are_given_back_and_a_paused_one_takes_its_kv():
    (replica := Replica()).add("paused", 100)
    replica.run(20).add("running", 100)
    replica.add("waiting", 100)
    assert replica.run(4).scheduler.admission.capacity_report().began_waiting == ["paused", "waiting"]
    replica.scheduler.give_back(list(replica.requests))
    reasons = {name: each.finish_reason for name, each in replica.run().ended.items()}
    assert reasons == {"paused": "transfer", "waiting": "returned", "running": "length"}
    assert list(replica.connector.sent) == ["paused"]
