"""Checkpoints and an engine on a real GPU."""

import dataclasses

import pytest
import torch

from rayspec import Engine
from rayspec.models.loading.build import load_decoder
from tests.models.test_decoder import QUANTIZED, TOKENS, WHOLE_GROUPS, expected, plan_for
from tests.support import tiny
from tests.support.families import SHAPES
from tests.support.packing import save_quantized
from tests.support.ranks import logits_of
from tests.support.rig import answer, best_kernels
from tests.workers.test_exactness import PARAMS, PROMPTS

pytestmark = pytest.mark.gpu


def assert_matches_transformers_in_any_chunks(model, tolerance):
    plan = dataclasses.replace(plan_for(model), device="cuda")
    decoder = load_decoder(plan, best_kernels(plan), 8)
    whole, *chunked = (logits_of(decoder, TOKENS, chunk).cpu() for chunk in (len(TOKENS), 7, 1))
    torch.testing.assert_close(whole, expected(model), atol=tolerance, rtol=0)
    assert decoder.spec.fallback or all(torch.equal(whole, each) for each in chunked)


@pytest.mark.parametrize("name", SHAPES)
def test_each_family_matches_transformers(tmp_path, name):
    assert_matches_transformers_in_any_chunks(tiny.save(tiny.model(**SHAPES[name]), tmp_path, torch.float32), 1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.5), (torch.float16, 0.06)])
def test_sixteen_bit_weights_match_transformers(tmp_path, dtype, tolerance):
    assert_matches_transformers_in_any_chunks(tiny.save(tiny.model(), tmp_path, dtype), tolerance)


@pytest.mark.parametrize("name", QUANTIZED)
def test_four_bit_weights_match_transformers(tmp_path, name):
    layout, shape, options = QUANTIZED[name]
    model, _ = save_quantized(tiny.model(**WHOLE_GROUPS | shape), tmp_path, layout, **options)
    assert_matches_transformers_in_any_chunks(model, 0.1)


def test_the_fallback_matches_transformers(tmp_path):
    model = tiny.model(family="granite", logits_scaling=2.0, attention_multiplier=0.1, hidden_act="gelu")
    assert_matches_transformers_in_any_chunks(tiny.save(model, tmp_path, torch.float32), 1e-3)


def test_an_engine_takes_the_gpu_and_speculation_changes_no_answer(cluster, models):
    with Engine(models.target, "none", progress=False) as engine:
        assert engine._connection.handle.topology.target.device == "cuda"
        plain = engine.generate(PROMPTS, PARAMS)
    with Engine(models.target, models.good, speculation={"policy": "constant"}, progress=False) as engine:
        outputs = engine.generate(PROMPTS, PARAMS)
    assert [*map(answer, outputs)] == [*map(answer, plain)]
    assert sum(each.stats.accepted_tokens for each in outputs) > 100
