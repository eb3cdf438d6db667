import asyncio
from dataclasses import replace
from random import Random

import pytest

from rayspec import Engine
from rayspec.tools.soak import run as soak_run
from rayspec.tools.soak.faults import ADAPTER_SWAPPED, CLIENT_SUSPENDED, WEIGHTS_UPDATED
from rayspec.tools.soak.traffic import Traffic, make_cases, record_answers
from tests.support.adapters import save_adapter
from tests.support.commands import run

pytestmark = pytest.mark.slow


def test_the_command_passes_with_a_pool_a_prefill_replica_an_adapter_and_paused_requests(models, tmp_path):
    settings = "draft.placement=pool", "prefill_replicas=1", "scheduler.max_running=2", "routing.head_start=4"
    options = [
        f"--set={each}" for each in (*settings, f"lora.a={save_adapter(models.target, tmp_path)}", "timeouts.stall=10")
    ]
    result = run("soak", "--target", models.target, "--draft", models.good, "--minutes", 0.2, "--faults", 2, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Fault 2 of 2" in result.stderr
    assert " identical" in result.stdout
    assert "Resident memory of Ray's store" in result.stdout


@pytest.mark.usefixtures("cluster")
def test_updates_and_swaps_change_the_answers_and_one_that_does_not_take_effect_is_found(models, tmp_path, monkeypatch):
    monkeypatch.setattr(soak_run, "_CASES", 6)
    monkeypatch.setattr(soak_run, "_SUSPENSION_SECONDS", 1)
    with Engine(models.target, "none", lora={"a": save_adapter(models.target, tmp_path)}, progress=False) as engine:
        soak = soak_run.Soak(engine, ["a"], tmp_path, seed=0)
        cases = soak._traffic.cases[:3]
        assert [case.params.lora for case in cases] == [None, "a", "rayspec-soak"]
        assert [len(case.expected) for case in cases] == [2, 2, 4]
        assert len({str(each.token_ids) for each in cases[2].expected.values()}) > 1

        soak._kinds = [CLIENT_SUSPENDED, WEIGHTS_UPDATED, ADAPTER_SWAPPED]
        findings = asyncio.run(soak.run(seconds=1, faults=3, clients=4))
        assert set(findings.outcomes) <= {"identical", "hung up"}
        assert findings.stale_after == []

        monkeypatch.setattr(engine, "update_weights", lambda _: 0)
        asyncio.run(soak._measure(WEIGHTS_UPDATED))
        assert findings.stale_after == ["weights updated"]


@pytest.mark.usefixtures("cluster")
def test_an_answer_that_differs_counts_as_altered(models):
    async def briefly(traffic):
        client = asyncio.create_task(traffic.client())
        while traffic.counts.total() < 20:
            await asyncio.sleep(0.05)
        traffic.going = False
        await client

    with Engine(models.target, "none", progress=False) as engine:
        (case,) = make_cases(1, Random(0))
        record_answers(engine, [case])
        ((fingerprint, expected),) = case.expected.items()
        case.expected[fingerprint] = replace(expected, token_ids=[token + 1 for token in expected.token_ids])
        traffic = Traffic(engine, [case], Random(0))
        asyncio.run(asyncio.wait_for(briefly(traffic), 120))
    assert set(traffic.counts) == {"altered"}
