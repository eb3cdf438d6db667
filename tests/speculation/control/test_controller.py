"""Policies and overlap on a virtual clock."""

from random import Random

import pytest

from rayspec.protocol import PassCost, Shape
from rayspec.speculation.control.costs import CostLearner
from rayspec.tools.simulation.traffic import Arrival
from rayspec.tools.simulation.workers import SimulatedDrafter
from tests.support.cases import grid
from tests.support.simulated import profile, simulate, throughput

CONSTANT = "speculation.policy=constant"


def verified_rows(outcome):
    return [
        (each.requests, each.shapes[0].rows) for each in outcome.sites[0].executor.timeline if each.name == "verify"
    ]


@pytest.mark.parametrize(("concurrency", "acceptance"), grid([1, 4, 16], [0.02, 0.75], quick=[(1, 0.02), (4, 0.75)]))
def test_auto_keeps_up_with_the_best_constant_length(concurrency, acceptance):
    costs = profile(acceptance=acceptance)
    fixed = [throughput(costs, CONSTANT, f"speculation.length={k}", concurrency=concurrency) for k in (0, 1, 2, 3, 5)]
    assert throughput(costs, concurrency=concurrency) > 0.96 * max(fixed)


def test_auto_fills_the_rows_that_a_pass_limited_by_memory_has_to_spare():
    costs = profile(target=(0.1, 0.02), draft=(0.0001, 0.00001), acceptance=0.8)
    rows = [count for _, count in verified_rows(simulate(costs, arrivals=[Arrival(0, 8, 1500)]))]
    assert sum(count <= 2 for count in rows) < 0.1 * len(rows)


def test_auto_backs_off_under_load_and_comes_back():
    crowd = [Arrival(0, 8, 4000), *[Arrival(20, 8, 100)] * 31]
    rows = verified_rows(simulate(profile(), concurrency=None, arrivals=crowd))
    crowded = [count / requests for requests, count in rows if requests > 25]
    assert sum(crowded) / len(crowded) < 1.05
    assert min(sum(count for _, count in part) / 30 for part in (rows[:30], rows[-30:])) > 3


def test_auto_gives_up_on_a_useless_drafter_and_notices_when_it_improves(monkeypatch):
    prefill = SimulatedDrafter.prefill
    good = profile().guesses

    def improving(self, batch, slots, *others):
        self.rates = good if batch.num_tokens[slots[0]] > 800 else self.rates
        return prefill(self, batch, slots, *others)

    monkeypatch.setattr(SimulatedDrafter, "prefill", improving)
    rows = [count for _, count in verified_rows(simulate(profile(acceptance=0.01), arrivals=[Arrival(0, 8, 4000)]))]
    assert sum(rows[300:700]) / 400 < 1.15 and sum(rows[-100:]) / 100 > 3


def test_a_slow_first_step_of_the_drafter_does_not_turn_drafting_off_for_long(monkeypatch):
    prefill = SimulatedDrafter.prefill
    delays = [0.5, 0.03, 0.03]

    def cold(self, *arguments):
        self._clock.now += delays.pop(0) if delays else 0
        return prefill(self, *arguments)

    monkeypatch.setattr(SimulatedDrafter, "prefill", cold)
    costs = profile(target=(0.033, 0.009), draft=(0.005, 0.001))
    rows = [count for _, count in verified_rows(simulate(costs, arrivals=[Arrival(0, 8, 300)]))]
    assert sum(rows[20:70]) / 50 > 2.5


def test_two_batches_hide_one_model_behind_the_other_and_stay_even():
    costs = profile(target=(0.02, 1e-9), draft=(0.02, 1e-9))
    settings = CONSTANT, "speculation.length=1", "speculation.overlap=batches"
    arrivals = [Arrival(0, Random(n).randint(1, 600), Random(n).randint(20, 300)) for n in range(200)]
    (site,) = (outcome := simulate(costs, *settings, concurrency=8, arrivals=arrivals)).sites
    assert site.executor.scheduler.totals.verify_seconds > 0.9 * max(each.finished for each in outcome.timings)
    sizes = [requests for requests, _ in verified_rows(outcome)]
    assert max(sizes) == 4 and sum(sizes) / len(sizes) > 3.7


@pytest.mark.parametrize(("concurrency", "best"), [pytest.param(1, "ahead", marks=pytest.mark.slow), (8, "batches")])
def test_auto_finds_the_best_overlap(concurrency, best):
    costs = profile(target=(0.02, 0.0008), draft=(0.005, 0.0008))
    load = {"concurrency": concurrency, "arrivals": [Arrival(0, 8, 300)] * 22}  # enough to even out the acceptance
    rates = {
        mode: throughput(costs, "draft.placement=dedicated", f"speculation.overlap={mode}", **load)
        for mode in ("auto", "none", best)
    }
    assert rates["auto"] > 0.97 * rates[best] and rates[best] > 1.05 * rates["none"]


def test_drafting_ahead_is_not_charged_for_the_time_that_the_verification_hides():
    costs = profile(target=(0.027, 0.0002), draft=(0.005, 0.00008))
    arrivals = [Arrival(0, 8, 150)] * 64
    settings = "scheduler.max_running=64", "draft.placement=dedicated"
    ahead, serial = (
        throughput(costs, *settings, f"speculation.overlap={mode}", concurrency=64, arrivals=arrivals)
        for mode in ("ahead", "none")
    )
    assert ahead > 1.15 * serial


def test_the_heuristic_grows_by_two_and_shrinks_by_one():
    always, never = (
        profile().model_copy(update={"guesses": profile().guesses.model_copy(update={"acceptance": [x] * 11})})
        for x in (1, 0)
    )
    for costs, lengths in (always, [5, 7, 9, 11, 13, 15]), (never, [5, 4, 3, 2, 1, 1]):
        assert [rows - 1 for _, rows in verified_rows(simulate(costs, "speculation.policy=heuristic"))[:6]] == lengths


def test_a_token_budget_holds_for_the_whole_batch():
    rows = verified_rows(simulate(profile(), CONSTANT, "speculation.token_budget=6", concurrency=4))
    assert max(count - requests for requests, count in rows) == 6


def test_costs_are_learnt_from_a_bad_estimate_despite_noise_and_stalls():
    truth = PassCost(0.09, 0.008, 1e-5, 0)
    learner = CostLearner(PassCost(0.02, 0.03, 1e-5, 0))
    random = Random(0)
    for _ in range(400):
        shapes = [Shape(rows := random.choice([1, 6, 6, 6, 20, 100]), rows, 200)]
        learner.observe(
            shapes, truth.total_seconds(shapes) * random.uniform(0.9, 1.1) * (20 if random.random() < 0.02 else 1)
        )
    assert [learner.cost.seconds(n) for n in (1, 12, 64)] == pytest.approx(
        [truth.seconds(n) for n in (1, 12, 64)], rel=0.1
    )
