from random import Random

import pytest

from rayspec.errors import RequestError
from rayspec.protocol import Sampling, Submission
from rayspec.scheduling.residency import Limits
from rayspec.scheduling.scheduler import Scheduler
from tests.support.fake_models import FakeWorkers


def submission(name, length=20, max_tokens=8, **options):
    return Submission(name, [5] * length, Sampling(0, length), max_tokens, **options)


def finish(scheduler):
    """The final events, in order."""
    workers, ends, tickets = FakeWorkers(scheduler.limits, Random(0), accuracy=1), [], []
    while tickets := tickets + [(ticket, workers.prefixes(ticket)) for ticket in scheduler.next_jobs()]:
        ticket, prefixes = tickets.pop(0)
        ends += [event for event in scheduler.complete(ticket, workers.run(ticket.job, prefixes)) if event.stats]
    return {event.request_id: event.stats for event in ends}


def test_what_could_not_fit_alone_is_refused_on_arrival():
    with pytest.raises(RequestError, match="fit in 32"):
        Scheduler(Limits(blocks=2, max_positions=100), 0, float).add(submission("a", 30, 3))


def test_lower_priority_values_go_first_then_arrival():
    scheduler = Scheduler(Limits(8, 100, max_running=1), 0, float)
    for name, priority in ("a", 0), ("b", -1), ("c", 0):
        scheduler.add(submission(name, priority=priority))
    assert list(finish(scheduler)) == ["b", "a", "c"]


def test_only_the_younger_request_is_preempted():
    scheduler = Scheduler(Limits(4, 64, 64, prefix_cache=False), 4, float)
    for name in "old", "young":
        scheduler.add(submission(name, 20, 40))
    stats = finish(scheduler)
    assert stats["old"].preemptions == 0 < stats["young"].preemptions


def test_guesses_shrink_before_anyone_is_preempted():
    scheduler = Scheduler(Limits(4, 64, 64, prefix_cache=False), 20, float)
    for name in "ab":
        scheduler.add(submission(name, 10, 22))
    assert [(each.preemptions, each.accepted_tokens > 0) for each in finish(scheduler).values()] == [(0, True)] * 2


def test_a_salt_keeps_prefixes_apart():
    scheduler = Scheduler(Limits(16, 100, max_running=1), 0, float)
    for name, salt in ("first", ""), ("salted", "x"), ("same", ""):
        scheduler.add(submission(name, 40, cache_salt=salt))
    assert [each.cached_tokens for each in finish(scheduler).values()] == [0, 0, 32]
