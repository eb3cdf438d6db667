"""`target.quantize` rounds a 16-bit checkpoint as it loads."""

import pytest
import torch

from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.weight_types import BFLOAT16, Q4_0, Q8_0
from rayspec.models.loading.build import arithmetic_of, load_decoder
from rayspec.models.loading.description import describe
from rayspec.models.specs.plan import ModelPlan
from tests.models.test_decoder import TOKENS
from tests.support import tiny
from tests.support.families import SHAPES
from tests.support.ranks import logits_of

FALLBACK = {"family": "olmo2"}


def plan_of(model, quantize):
    return ModelPlan(describe(model).spec, "cpu", 1, 331, 64, quantize=quantize)


def decoder_of(model, quantize):
    return load_decoder(plan_of(model, quantize), NativeKernels(1, activations="int8", packs=False), 4)


@pytest.mark.parametrize("shape", ["tied", "qwen3_moe", "gpt_oss", "gemma4_edge", "qwen3_5_moe", "fallback"])
def test_fewer_bits_lose_more_and_ignore_chunking(tmp_path, shape):
    model = tiny.save(tiny.model(**SHAPES.get(shape, FALLBACK)), tmp_path)
    assert describe(model).spec.fallback == (shape == "fallback")
    exact = logits_of(decoder_of(model, "none"), TOKENS, 64)

    errors = []
    for quantize in "int8", "int4":
        decoder = decoder_of(model, quantize)
        rounded = logits_of(decoder, TOKENS, 64)
        assert torch.equal(logits_of(decoder, TOKENS, 7), rounded)
        errors.append(((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median())
    assert 0 < errors[0] < 0.2 and 2 * errors[0] < errors[1] < 0.9


def test_the_embedding_keeps_8_bits_and_a_router_all_of_its_own(tmp_path):
    weights = decoder_of(tiny.save(tiny.model(**SHAPES["qwen3_moe"]), tmp_path), "int4").weights
    moe = weights.layers[0].mlp
    assert weights.embed_tokens.weight_type is weights.lm_head.weight_type is Q8_0
    assert moe.experts.down_proj.weight_type is weights.layers[0].mixer.out.weight_type is Q4_0
    assert moe.router.weight_type is BFLOAT16


def test_it_is_in_the_fingerprint_and_in_the_memory_plan(models):
    plans = [plan_of(models.target, quantize) for quantize in ("none", "int8", "int4")]
    assert len({arithmetic_of(plan, "native") for plan in plans}) == 3
    assert plans[0].weight_bytes() > 1.7 * plans[1].weight_bytes() > 2 * plans[2].weight_bytes()
