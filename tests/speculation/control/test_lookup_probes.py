"""Lookup under `auto`, on a text that repeats, when what was learnt of it is wrong."""

from random import Random

import numpy as np
import pytest

from rayspec.protocol import AcceptanceStats, EngineRequest, PassCost, Sampling
from rayspec.scheduler.executors import build_executor
from rayspec.scheduler.limits import Limits
from rayspec.speculation.control.lookup_probes import LookupProbes
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.tools.simulation.workers import DeviceClock, SimulatedTarget
from rayspec.workers.target import Sampled
from rayspec.workers.worker import Worker

FREE_ROWS = (0.02, 0.001, 0, 0)
COSTLY_ROWS = (0.0001, 0.02, 0, 0)


class Target(SimulatedTarget):
    def run(self, batch, work):
        super().run(batch, work)
        return Sampled(self.token_at(work.rows.positions))


class Decoding:
    def __init__(self, believed, **settings):
        clock = DeviceClock()
        speculation = Speculation("auto", lookups=("ngram",), **settings)
        self.executor = build_executor(Limits(999, 9999), speculation, (PassCost(*believed), None), lambda: clock.now)
        self.executor.add(EngineRequest("a", [n % 7 for n in range(256)], Sampling(0, 256), 9000))
        self.worker = Worker(64, 9999, clock)
        self.steps = []
        self.worker.target = Target(None, clock)

    def rows_a_round(self, rounds, true, token_at=lambda position: position % 7):
        self.worker.target.cost = PassCost(*true)
        self.worker.target.token_at = token_at
        rows = 0
        for _ in range(rounds):
            self.steps += self.executor.next_steps()
            output = self.worker.step(self.steps[0].message)
            self.executor.complete(self.steps.pop(0), output)
            rows += output.timing.shapes[0].logit_rows
        return rows / rounds

    @property
    def reason(self):
        return self.executor.controller.off_reason


def test_it_recovers_from_a_start_on_an_overloaded_machine(monkeypatch):
    def stuck_runs():
        stuck = 0
        for seed in range(20):
            random = Random(seed)
            decoding = Decoding((0.004, 0.001, 0, 0))
            for slowness in (random.choice([1, 1, 3, 10, 100]) for _ in range(12)):
                decoding.rows_a_round(1, (0.02 * slowness, 0.001 * slowness, 0, 0))
            decoding.rows_a_round(120, FREE_ROWS)
            stuck += decoding.rows_a_round(20, FREE_ROWS) < 5
        return stuck

    assert stuck_runs() == 0
    monkeypatch.setattr(LookupProbes, "take", lambda _: False)
    assert stuck_runs() > 2


def test_it_recovers_from_a_spell_of_wrong_matches():
    decoding = Decoding(costs := (0.02, 0.02, 0, 0))
    rates = decoding.executor.controller.rates
    rates.observe(AcceptanceStats(np.full(rates.chances.shape, 300), 0 * rates.chances, 0, 0))
    assert decoding.rows_a_round(5, (0.02, 0.012, 0, 0)) == 1 and decoding.reason in ("acceptance", "cost")
    decoding.rows_a_round(150, costs)
    assert decoding.rows_a_round(20, costs) > 1.9


def test_probes_cost_little_where_rows_really_are_costly():
    decoding = Decoding(COSTLY_ROWS)
    decoding.rows_a_round(600, COSTLY_ROWS)
    assert 1 < decoding.rows_a_round(1000, COSTLY_ROWS) < 1.02 and decoding.reason == "cost"


@pytest.mark.parametrize(("settings", "reason"), [({}, "no_match"), ({"length": 0}, "disabled")])
def test_other_reasons_for_no_drafts(settings, reason):
    decoding = Decoding(FREE_ROWS, **settings)
    decoding.rows_a_round(3, FREE_ROWS, token_at=lambda position: position)
    assert decoding.rows_a_round(30, FREE_ROWS, token_at=lambda position: position) == 1 and decoding.reason == reason
