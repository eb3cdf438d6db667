import asyncio
from dataclasses import replace
from random import Random

import pytest

from rayspec import Engine
from rayspec.tools.soak.traffic import Traffic, undisturbed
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


@pytest.mark.usefixtures("cluster")
def test_the_requests_are_dealt_out_over_the_base_model_and_the_adapters(models, tmp_path):
    with Engine(models.target, "none", lora={"a": save_adapter(models.target, tmp_path)}, progress=False) as engine:
        cases = undisturbed(engine, 4, Random(0), ["a"])
    assert [case.params.lora for case in cases] == [None, "a", None, "a"]
    assert cases[0].expected.fingerprint != cases[1].expected.fingerprint


@pytest.mark.usefixtures("cluster")
def test_an_answer_that_differs_counts_as_altered(models):
    async def briefly(traffic):
        client = asyncio.create_task(traffic.client())
        while traffic.counts.total() < 20:
            await asyncio.sleep(0.05)
        traffic.going = False
        await client

    with Engine(models.target, "none", progress=False) as engine:
        (case,) = undisturbed(engine, 1, Random(0))
        case.expected = replace(case.expected, token_ids=[token + 1 for token in case.expected.token_ids])
        traffic = Traffic(engine, [case], Random(0))
        asyncio.run(asyncio.wait_for(briefly(traffic), 120))
    assert set(traffic.counts) == {"altered"}
