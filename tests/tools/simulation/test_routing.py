"""What routing and the draft pool deliver, on the simulator's clock."""

from random import Random

import pytest

from rayspec.tools.simulation import report
from rayspec.tools.simulation.traffic import Arrival
from tests.support.simulated import profile, simulate

PLAIN = "draft.model=none", "scheduler.max_running=4"


def figures(costs, *settings, **options):
    return report.row_of("", 1, [simulate(costs, *settings, **options)])


def test_under_overload_a_head_start_speeds_short_requests_with_no_prediction_at_all():
    random = Random(0)
    settings = (*PLAIN, "replicas=2", "prefill_replicas=1", "routing.max_pause=5")
    arrivals = [Arrival(0.35 * n, 8, min(150, int(random.lognormvariate(3.5, 1)) + 1)) for n in range(150)]
    first_come, ahead = (
        figures(profile(), *settings, policy, concurrency=None, arrivals=arrivals)
        for policy in ("routing.policy=round_robin", "routing.head_start=20")
    )
    assert ahead["short_p99"] < 0.35 * first_come["short_p99"] and ahead["long_p99"] < 1.4 * first_come["long_p99"]
    assert ahead["throughput"] > 0.95 * first_come["throughput"] and 4 < ahead["longest_pause"] <= 5


def test_a_replica_that_runs_out_of_work_takes_over_paused_requests():
    arrivals = [Arrival(n, 8, 50 if n % 2 else 200) for n in range(4)]  # in turn, the long ones share a replica
    settings = "draft.model=none", "scheduler.max_running=1", "replicas=2", "routing.policy=round_robin"
    outcome = simulate(profile((0.1, 1e-9)), *settings, "routing.head_start=5", concurrency=None, arrivals=arrivals)
    assert max(each.finished for each in outcome.timings) < 32  # and not 40


def test_moving_kv_takes_time():
    def seconds(context_token):
        costs = profile((0.1, 1e-9))
        costs = costs.model_copy(update={"target": costs.target.model_copy(update={"context_token": context_token})})
        timings = [
            simulate(costs, "draft.model=none", f"prefill_replicas={count}", arrivals=[Arrival(0, 1600, 5)]).timings[0]
            for count in (0, 1)
        ]
        return timings[1].finished - timings[0].finished

    size = 1600 * 1e-5 * 30e9  # it is saved, sent and loaded
    assert seconds(1e-5) - seconds(0) == pytest.approx(size / 2e9 + 2 * size / 10e9, rel=0.01)


def test_one_draft_actor_batches_across_replicas():
    settings = "replicas=3", "draft.placement=pool", "speculation.policy=constant", "speculation.overlap=none"
    outcome = simulate(profile(draft=(0.02, 1e-5)), *settings, concurrency=3, arrivals=[Arrival(0, 8, 200)] * 3)
    totals = [site.executor.scheduler.totals for site in outcome.sites]
    waited = sum(each.seconds for site in outcome.sites for each in site.executor.timeline if each.actor == "drafter")
    assert all(sum(each.accepted_by_position) > 100 for each in totals)
    assert sum(each.draft_seconds for each in totals) < 0.8 * waited


def test_a_replica_with_few_requests_keeps_drafting_beside_a_busy_one():
    settings = "replicas=2", "draft.replicas=1", "routing.policy=round_robin", "scheduler.max_running=64"
    arrivals = [Arrival(0.001 * n, 8, 300 if n % 2 or not n else 1) for n in range(80)]  # one, and forty, are long
    outcome = simulate(profile((0.027, 0.0002), (0.003, 0.00008)), *settings, concurrency=None, arrivals=arrivals)
    light, busy = sorted((site.executor.scheduler.totals for site in outcome.sites), key=lambda t: t.generated_tokens)
    assert light.generated_tokens < 0.1 * busy.generated_tokens
    assert sum(light.accepted_by_position) > 0.55 * light.generated_tokens


def test_a_slow_draft_actor_is_not_waited_for():
    settings = "draft.placement=pool", "speculation.policy=constant", "speculation.overlap=none"
    (timing,) = simulate(profile((0.1, 1e-9), (20, 1e-9)), *settings, arrivals=[Arrival(0, 8, 100)]).timings
    assert timing.finished < 10.5
