"""Requests with different adapters in one batch, against each one alone."""

import dataclasses

import pytest

from rayspec import SamplingParams
from rayspec.frontend.outputs import join
from tests.support.adapters import factors_file, save_adapter
from tests.support.rig import Rig, answer
from tests.workers.test_gpu_rounds import on_cpu, on_mock_gpu

PROMPT = list(range(3, 60))
PARAMS = SamplingParams(seed=1, temperature=0.7, max_tokens=30, ignore_eos=True, logprobs=1)
MIXED = [1, 0, 2, 1, 3, 3, 0, 2]


@pytest.fixture(scope="module")
def files(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    shapes = Rig(models.target).target.model.adapters.shapes
    options = {1: {}, 2: {"r": 33}, 3: {"target_modules": ["v_proj"]}}
    return {
        n: factors_file(save_adapter(models.target, root / str(n), n, 0.02, **e), shapes) for n, e in options.items()
    }


def run(rig, files, adapters):
    rig.workers.target.target.model.adapters.load_only(files)
    requests = (rig.encoder.make_request(PROMPT, PARAMS) for _ in adapters)
    bound = [dataclasses.replace(e, adapter=n, adapter_digest="a" * n) for e, n in zip(requests, adapters, strict=True)]
    return [*map(join, rig.run(bound))]


@pytest.fixture(scope="module")
def alone(models, files):
    answers = [answer(run(Rig(models.target), files, [adapter])[0]) for adapter in range(4)]
    assert len({str(each) for each in answers}) == 4 and answers[0] == answer(
        Rig(models.target).generate([PROMPT], PARAMS)[0]
    )
    return answers


@pytest.mark.parametrize(
    "options", [{}, {"speculation": {"tree": True}, "length": 9}, {"blocks": 16, "prompt_chunk": 20, "max_running": 5}]
)
def test_an_answer_ignores_its_neighbours_adapters_and_the_base_models_drafter_drafts(models, files, alone, options):
    outputs = run(Rig(models.target, models.good, **options), files, MIXED)
    assert [*map(answer, outputs)] == [alone[adapter] for adapter in MIXED]
    assert sum(each.stats.accepted_tokens for each, adapter in zip(outputs, MIXED, strict=True) if adapter) > 30


def test_a_cached_prefix_serves_only_its_own_adapter(models, files, alone):
    rig = Rig(models.target)
    outputs = [run(rig, files, [adapter])[0] for adapter in MIXED]
    assert [each.stats.cached_tokens for each in outputs] == [0, 0, 0, 48, 0, 48, 48, 48]
    assert [*map(answer, outputs)] == [alone[adapter] for adapter in MIXED]


def test_no_salt_reaches_an_adapters_prefixes(models):
    request = Rig(models.target).encoder.make_request(PROMPT, PARAMS)
    adapted = dataclasses.replace(request, adapter_digest="a")
    assert adapted.cache_key not in {dataclasses.replace(request, cache_salt=e).cache_key for e in ("a", "a:", ":a")}


def test_a_gpus_graphs_serve_adapters_that_come_after_them(models, files):
    alone = [answer(run(on_cpu(models.target), files, [adapter])[0]) for adapter in range(4)]
    rig = on_mock_gpu(models.target, models.good, plan={"adapters_in_graphs": True})
    assert answer(run(rig, {}, [0])[0]) == alone[0]
    assert [*map(answer, run(rig, files, MIXED))] == [alone[adapter] for adapter in MIXED] and max(rig.waits) == 1
